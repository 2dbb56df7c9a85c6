"""The GPT-2 baseline."""
