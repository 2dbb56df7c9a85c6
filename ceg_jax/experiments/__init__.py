"""Many runs: sweeps, and the paper's tables."""
