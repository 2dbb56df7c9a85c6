"""The stages and experiments, composed from the packages below."""
