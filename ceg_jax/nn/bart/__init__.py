"""BART's encoder and decoder."""
