"""BART's layers. Activations are [packs, rows, length, width]."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from ceg_jax.model.attention import Attention, KeyValues
from ceg_jax.model.config import ModelConfig
from ceg_jax.model.cpu_hints import recomputed
from ceg_jax.model.dense import Affine, Dense
from ceg_jax.model.dropout import Noise, Seed, noise
from ceg_jax.model.layer_norm import LayerNorm


def gelu(x: Array) -> Array:
    """The exact GELU, not the tanh approximation that is JAX's default."""
    return 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2)))


# The backward pass needs only `hidden`, and none of the float32 steps.
@functools.partial(jax.checkpoint, static_argnums=0)
def _activate(name: str, hidden: Array, dropout: Noise) -> Array:
    return dropout.drop({"gelu": gelu, "relu": jax.nn.relu}[name](hidden.astype(jnp.float32))).astype(hidden.dtype)


class FeedForward(nn.Module):
    config: ModelConfig
    hidden: int

    @nn.compact
    def __call__(self, x: Array, seed: Seed) -> Affine:
        bart, compute = self.config.bart, self.config.compute
        dropout = noise(self, seed, bart.activation_dropout)

        def narrow(_: nn.Module, hidden: Array) -> Affine:
            return Dense(bart.d_model, compute, name="down")(_activate(bart.activation_function, hidden, dropout))

        return recomputed(narrow)(self, Dense(self.hidden, compute, name="up")(x).summed())


class EncoderLayer(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        self.self_attention = Attention(self.config, self.config.bart.encoder_attention_heads)
        self.feed_forward = FeedForward(self.config, self.config.bart.encoder_ffn_dim)
        self.self_attention_norm, self.feed_forward_norm = LayerNorm(self.config), LayerNorm(self.config)

    def __call__(self, x: Array, mask: Array, seed: Seed) -> tuple[Array, KeyValues]:
        own = self.self_attention.project(x)
        x = self.self_attention_norm.of_sum(x, self.self_attention(x, own, mask, seed), seed)
        return self.feed_forward_norm.of_sum(x, self.feed_forward(x, seed), seed), own


class DecoderLayer(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        self.self_attention = Attention(self.config, self.config.bart.decoder_attention_heads)
        self.cross_attention = Attention(self.config, self.config.bart.decoder_attention_heads)
        self.feed_forward = FeedForward(self.config, self.config.bart.decoder_ffn_dim)
        self.self_attention_norm, self.cross_attention_norm = LayerNorm(self.config), LayerNorm(self.config)
        self.feed_forward_norm = LayerNorm(self.config)

    def read(self, memory: Array) -> KeyValues:
        return self.cross_attention.project(memory)

    def __call__(
        self,
        x: Array,
        mask: Array,
        memory: KeyValues,
        memory_mask: Array,
        cache: KeyValues | None,
        slot: Array | None,
        seed: Seed,
    ) -> tuple[Array, KeyValues]:
        """Also returns the keys and values that self-attention read: x's own, written into `cache` if there is one."""
        own = self.self_attention.project(x)
        if cache is not None and slot is not None:
            own = cache.write(own, slot)
        x = self.self_attention_norm.of_sum(x, self.self_attention(x, own, mask, seed), seed)
        x = self.cross_attention_norm.of_sum(x, self.cross_attention(x, memory, memory_mask, seed), seed)
        return self.feed_forward_norm.of_sum(x, self.feed_forward(x, seed), seed), own
