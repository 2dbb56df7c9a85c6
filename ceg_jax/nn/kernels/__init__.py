"""Fused kernels for training on NVIDIA GPUs, in Pallas. Beside each call stands its plain equivalent."""
