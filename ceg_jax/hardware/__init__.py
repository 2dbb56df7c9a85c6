"""What needs no run: plans of its cost, checks of a machine, and descriptions of devices."""
