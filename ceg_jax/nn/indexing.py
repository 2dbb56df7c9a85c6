"""Choosing rows of arrays."""

import jax
from jax import Array


def take_each(tables: Array, indices: Array) -> Array:
    """Both start with the same axis, such as the packs': each table gives its own rows."""
    return jax.vmap(lambda table, chosen: table[chosen])(tables, indices)
