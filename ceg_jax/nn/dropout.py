"""Dropout whose random bits cost a few integer operations."""

import functools
import math
import zlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

Seed = Array | None  # two random uint32; without one, dropout is off


@struct.dataclass
class Dropout:
    """The mask of one use of dropout. Flax spends some hundred operations on each element; this hashes its index."""

    seed: Seed = None
    rate: float = struct.field(pytree_node=False, default=0.0)

    def drop(self, x: Array) -> Array:
        return x if self.seed is None else _drop(x, self.seed, self.rate)


def draw_seeds(module: nn.Module, count: int, train: bool) -> list[Seed]:
    """Draws from the module's `dropout` key.

    The barrier lets layers share their compiled kernels, whatever their number.
    """
    if not train:
        return [None] * count
    return jax.lax.optimization_barrier(list(jax.random.bits(module.make_rng("dropout"), (count, 2), jnp.uint32)))


def dropout_of(module: nn.Module, seed: Seed, rate: float) -> Dropout:
    """Modules that are given the same seed get unrelated masks, by their place in the tree."""
    if seed is None or rate == 0:
        return Dropout()
    salt = np.random.SeedSequence(zlib.crc32("/".join(module.path).encode())).generate_state(2)
    return Dropout(seed ^ salt, rate)


def dropped(x: Array, key: Array | None, rate: float, place: str) -> Array:
    """Applies dropout outside a Flax module. Each use under one key has its own `place`."""
    if key is None or not rate:
        return x
    return Dropout(jax.random.bits(jax.random.fold_in(key, zlib.crc32(place.encode())), (2,), jnp.uint32), rate).drop(x)


def kept(index: Array, seed: tuple[Array, Array], rate: float) -> Array:
    """Is true with probability 1 - rate. It puts a sequence of random start and stride through MurmurHash3's mixer."""
    bits = index.astype(jnp.uint32) * (seed[0] | np.uint32(1)) + seed[1]
    bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return bits >= np.uint32(round(rate * 2**32))


# The backward pass hashes again, which is cheaper than storing the mask.
@functools.partial(jax.checkpoint, static_argnums=2, prevent_cse=False)
def _drop(x: Array, seed: Array, rate: float) -> Array:
    index = jnp.arange(math.prod(x.shape), dtype=jnp.uint32).reshape(x.shape)
    return jnp.where(kept(index, (seed[0], seed[1]), rate), x / (1 - rate), 0)
