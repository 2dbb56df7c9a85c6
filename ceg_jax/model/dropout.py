"""Dropout whose random bits cost a few integer operations."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


class Dropout(nn.Module):
    """Flax's Dropout spends some hundred operations on each element's bits; here they are a keyed hash of its index."""

    rate: float

    def __call__(self, x: Array, train: bool) -> Array:
        if not train or self.rate == 0:
            return x
        return _drop(x, jax.random.key_data(self.make_rng("dropout")), self.rate)


def _drop_unsaved(x: Array, key: Array, rate: float) -> Array:
    return jnp.where(keep_mask(key, x.shape, rate), x / (1 - rate), 0)


# The backward pass hashes again, which is cheaper than storing the mask.
_drop = jax.checkpoint(_drop_unsaved, static_argnums=2, prevent_cse=False)


def keep_mask(key: Array, shape: tuple[int, ...], rate: float) -> Array:
    """True with probability 1 - rate. `key` is two uint32."""
    index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    bits = _mix(_mix(index + key[0]) ^ key[1])
    return bits >= jnp.uint32(round(rate * 2**32))


def _mix(bits: Array) -> Array:
    """The finaliser of MurmurHash3: each input bit flips each output bit half the time."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
