"""Multi-head attention. Activations are [packs, rows, length, width]."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ceg_jax.nn.compute import Compute
from ceg_jax.nn.cpu_hints import computed_once
from ceg_jax.nn.dense import Affine, Dense
from ceg_jax.nn.dropout import Noise, Seed, noise
from ceg_jax.nn.kernels.attention import MASKED, fused_attention
from ceg_jax.nn.products import product


@struct.dataclass
class KeyValues:
    keys: Array  # [packs, rows, heads, length, head width]
    values: Array

    def write(self, new: "KeyValues", slot: Array) -> "KeyValues":
        written = jax.tree.map(lambda old, part: jax.lax.dynamic_update_slice_in_dim(old, part, slot, 3), self, new)
        return jax.tree.map(computed_once, written)  # a second write, for a second reader, would copy the cache


class Attention(nn.Module):
    width: int
    heads: int
    dropout: float
    compute: Compute

    def setup(self) -> None:
        self.query, self.key, self.value, self.output = (Dense(self.width, self.compute) for _ in range(4))

    def project(self, x: Array) -> KeyValues:
        # The keys' bias moves all of a query's scores alike, so the softmax never sees it.
        return KeyValues(self._by_head(self.key(x).product, x), self._by_head(self.value(x).summed(), x))

    def __call__(self, x: Array, attended: KeyValues, mask: Array, seed: Seed) -> Affine:
        """`mask` is [packs, rows, queries, keys]. Where it has one row, all the pack's rows share their keys."""
        queries = self._by_head(self.query(x).summed(), mask)
        dropout = noise(self, seed, self.dropout)
        mixed = attend(queries, attended, mask, dropout, self.compute)
        return self.output(mixed.swapaxes(2, 3).reshape(x.shape))

    def _by_head(self, vectors: Array, like: Array) -> Array:
        return vectors.reshape(*like.shape[:3], self.heads, -1).swapaxes(2, 3)


def attend(queries: Array, attended: KeyValues, mask: Array, dropout: Noise, compute: Compute) -> Array:
    """A mask of floats is added to the logits."""
    is_bias = jnp.issubdtype(mask.dtype, jnp.floating)
    if compute.fused and not is_bias:  # the compiler cancels these transposes against the caller's
        groups = (jax.lax.collapse(x.swapaxes(2, 3), 0, 2) for x in (queries, attended.keys, attended.values))
        mixed = fused_attention(*groups, jax.lax.collapse(mask, 0, 2), dropout)
        return mixed.reshape(*mask.shape[:2], *mixed.shape[1:]).swapaxes(2, 3)
    scores = product("prhqd,prhkd->prhqk", queries, attended.keys, compute, "float32")
    scores, mask = scores / math.sqrt(queries.shape[-1]), mask[:, :, None]
    weights = jax.nn.softmax(scores + mask if is_bias else jnp.where(mask, scores, MASKED))
    return product("prhqk,prhkd->prhqd", dropout.drop(weights).astype(queries.dtype), attended.values, compute)
