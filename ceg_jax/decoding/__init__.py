"""One search, for events and for endings."""
