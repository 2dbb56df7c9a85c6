"""One run of any family: its config, training and test, and the Python API."""
