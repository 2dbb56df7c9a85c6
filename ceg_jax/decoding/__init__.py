"""One search, over any family's step function."""
