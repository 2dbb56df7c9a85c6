"""The network, its weights and its saved form."""
