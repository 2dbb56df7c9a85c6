"""Many runs, or none: sweeps, plans, checks of a machine, and parity."""
