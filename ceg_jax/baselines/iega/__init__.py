"""The IE+GA baseline (Guan et al., 2019)."""
