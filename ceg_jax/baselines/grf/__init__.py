"""The GRF baseline (Ji et al., 2020)."""
