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
    salt: tuple[int, ...] = struct.field(pytree_node=False, default=(0, 0))  # a constant, so it needs no kernel

    def drop(self, x: Array) -> Array:
        return x if self.seed is None else _drop(self, x)

    def keeps(self, index: Array) -> Array:
        """Is true with probability 1 - rate. A sequence of random start and stride goes through MurmurHash3's mixer."""
        assert self.seed is not None
        stride, start = (self.seed[n] ^ np.uint32(salt) for n, salt in enumerate(self.salt))
        bits = index.astype(jnp.uint32) * (stride | np.uint32(1)) + start
        bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35)
        return bits >= np.uint32(round(self.rate * 2**32))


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
    return Dropout(seed, rate, tuple(salt.tolist()))


def dropped(x: Array, key: Array | None, rate: float, place: str) -> Array:
    """Applies dropout outside a Flax module. Each use under one key has its own `place`."""
    if key is None or not rate:
        return x
    return Dropout(jax.random.bits(jax.random.fold_in(key, zlib.crc32(place.encode())), (2,), jnp.uint32), rate).drop(x)


# The backward pass hashes again, which is cheaper than storing the mask.
@functools.partial(jax.checkpoint, prevent_cse=False)
def _drop(dropout: Dropout, x: Array) -> Array:
    index = jnp.arange(math.prod(x.shape), dtype=jnp.uint32).reshape(x.shape)
    return jnp.where(dropout.keeps(index), x / (1 - dropout.rate), 0)
