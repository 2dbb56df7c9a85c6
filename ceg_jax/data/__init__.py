"""From users' files to packed arrays."""
