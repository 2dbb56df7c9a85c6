"""Work that is not a run: planning one, and checking a machine."""
