"""CEG in JAX."""
