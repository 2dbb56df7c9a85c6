"""Writing events, and then the ending."""
