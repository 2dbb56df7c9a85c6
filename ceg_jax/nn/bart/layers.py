"""BART's layers. Activations are [packs, rows, length, width]."""

import flax.linen as nn
from jax import Array

from ceg_jax.nn.attention import Attention, KeyValues
from ceg_jax.nn.bart.config import StackConfig
from ceg_jax.nn.compute import Compute
from ceg_jax.nn.dropout import Seed
from ceg_jax.nn.feed_forward import FeedForward
from ceg_jax.nn.layer_norm import LayerNorm


def _attention(config: StackConfig, heads: int) -> Attention:
    return Attention(config.bart.d_model, heads, config.bart.attention_dropout, config.compute)


def _feed_forward(config: StackConfig, hidden: int) -> FeedForward:
    return FeedForward(hidden, config.bart.activation_function, config.bart.activation_dropout, config.compute)


def _norm(config: StackConfig) -> LayerNorm:
    return LayerNorm(config.bart.d_model, config.compute, config.bart.dropout)


class _Layer(nn.Module):
    config: StackConfig

    @property
    def compute(self) -> Compute:
        return self.config.compute


class EncoderLayer(_Layer):
    def setup(self) -> None:
        self.self_attention = _attention(self.config, self.config.bart.encoder_attention_heads)
        self.feed_forward = _feed_forward(self.config, self.config.bart.encoder_ffn_dim)
        self.self_attention_norm, self.feed_forward_norm = _norm(self.config), _norm(self.config)

    def __call__(self, x: Array, mask: Array, seed: Seed) -> tuple[Array, KeyValues]:
        own = self.self_attention.project(x)
        x = self.self_attention_norm.of_sum(x, self.self_attention(x, own, mask, seed), seed)
        return self.feed_forward_norm.of_sum(x, self.feed_forward(x, seed), seed), own


class DecoderLayer(_Layer):
    def setup(self) -> None:
        self.self_attention = _attention(self.config, self.config.bart.decoder_attention_heads)
        self.cross_attention = _attention(self.config, self.config.bart.decoder_attention_heads)
        self.feed_forward = _feed_forward(self.config, self.config.bart.decoder_ffn_dim)
        self.self_attention_norm, self.cross_attention_norm = _norm(self.config), _norm(self.config)
        self.feed_forward_norm = _norm(self.config)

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
