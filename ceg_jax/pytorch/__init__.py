"""The authors' checkpoints and the PyTorch twin: the only package that imports torch."""
