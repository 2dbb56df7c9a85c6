"""A family is all that differs between two models. `base.py` is the interface, and each folder is one family."""
