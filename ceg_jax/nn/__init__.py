"""Layers, the stacks of BART and GPT-2, losses and pretrained weights."""
