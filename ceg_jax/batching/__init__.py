"""Tokens, ragged arrays, packing and batches."""
