"""The T-CVAE baseline (Wang and Wan, 2019)."""
