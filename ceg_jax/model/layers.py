"""BART's layers. Activations are [packs, rows, length, width]."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ceg_jax.model.config import Compute, ModelConfig
from ceg_jax.model.cpu_hints import for_each_token, recomputed
from ceg_jax.model.dropout import Dropout
from ceg_jax.model.layer_norm import LayerNorm
from ceg_jax.model.products import product

MASKED = -1e30  # finite, so that a row of padding gives no NaN
INITIAL_WEIGHTS = nn.initializers.normal(0.02)


def gelu(x: Array) -> Array:
    """The exact GELU, not the tanh approximation that is JAX's default."""
    return 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2)))


class Dense(nn.Module):
    features: int
    compute: Compute

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", INITIAL_WEIGHTS, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        y = product("ti,io->to", x.reshape(-1, x.shape[-1]), kernel, self.compute)
        return (y + for_each_token(bias, len(y))).astype(y.dtype).reshape(*x.shape[:-1], -1)


@struct.dataclass
class KeyValues:
    keys: Array  # [packs, rows, heads, length, head width]
    values: Array

    def write(self, new: "KeyValues", slot: Array) -> "KeyValues":
        return jax.tree.map(lambda old, part: jax.lax.dynamic_update_slice_in_dim(old, part, slot, axis=3), self, new)


class Attention(nn.Module):
    config: ModelConfig
    heads: int

    def setup(self) -> None:
        width, compute = self.config.bart.d_model, self.config.compute
        self.query, self.key, self.value, self.output = (Dense(width, compute) for _ in range(4))
        self.dropout = Dropout(self.config.bart.attention_dropout)

    def project(self, x: Array) -> KeyValues:
        return KeyValues(self._split_heads(self.key(x)), self._split_heads(self.value(x)))

    def __call__(self, x: Array, attended: KeyValues, mask: Array, train: bool) -> Array:
        """`mask` is [packs, rows, queries, keys]. Where it has one row, all the pack's rows share their keys."""
        compute = self.config.compute
        queries = self._split_heads(self.query(x).reshape(*mask.shape[:3], -1))
        scores = product("prhqd,prhkd->prhqk", queries, attended.keys, compute, "float32")
        weights = jax.nn.softmax(jnp.where(mask[:, :, None], scores / math.sqrt(queries.shape[-1]), MASKED))
        weights = self.dropout(weights, train).astype(x.dtype)
        mixed = product("prhqk,prhkd->prhqd", weights, attended.values, compute)
        return self.output(mixed.swapaxes(2, 3).reshape(x.shape))

    def _split_heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:3], self.heads, -1).swapaxes(2, 3)


class FeedForward(nn.Module):
    config: ModelConfig
    hidden: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        bart, compute = self.config.bart, self.config.compute
        activation = {"gelu": gelu, "relu": jax.nn.relu}[bart.activation_function]

        def narrow(_: nn.Module, hidden: Array) -> Array:
            hidden = Dropout(bart.activation_dropout)(activation(hidden.astype(jnp.float32)), train)
            return Dense(bart.d_model, compute, name="down")(hidden.astype(x.dtype))

        return recomputed(narrow)(self, Dense(self.hidden, compute, name="up")(x))


class EncoderLayer(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        bart, compute = self.config.bart, self.config.compute
        self.self_attention = Attention(self.config, bart.encoder_attention_heads)
        self.feed_forward = FeedForward(self.config, bart.encoder_ffn_dim)
        self.self_attention_norm, self.feed_forward_norm = LayerNorm(compute), LayerNorm(compute)
        self.dropout = Dropout(bart.dropout)

    def __call__(self, train: bool, x: Array, mask: Array) -> Array:
        attended = self.self_attention(x, self.self_attention.project(x), mask, train)
        x = self.self_attention_norm(x + self.dropout(attended, train))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x, train), train))


class DecoderLayer(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        bart, compute = self.config.bart, self.config.compute
        self.self_attention = Attention(self.config, bart.decoder_attention_heads)
        self.cross_attention = Attention(self.config, bart.decoder_attention_heads)
        self.feed_forward = FeedForward(self.config, bart.decoder_ffn_dim)
        self.self_attention_norm, self.cross_attention_norm = LayerNorm(compute), LayerNorm(compute)
        self.feed_forward_norm = LayerNorm(compute)
        self.dropout = Dropout(bart.dropout)

    def __call__(
        self,
        train: bool,
        x: Array,
        mask: Array,
        memory: KeyValues,
        memory_mask: Array,
        cache: KeyValues | None,
        slot: Array | None,
    ) -> tuple[Array, KeyValues]:
        """Also returns the keys and values that self-attention read: x's own, written into `cache` if there is one."""
        own = self.self_attention.project(x)
        if cache is not None and slot is not None:
            own = cache.write(own, slot)
        x = self.self_attention_norm(x + self.dropout(self.self_attention(x, own, mask, train), train))
        x = self.cross_attention_norm(x + self.dropout(self.cross_attention(x, memory, memory_mask, train), train))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x, train), train)), own
