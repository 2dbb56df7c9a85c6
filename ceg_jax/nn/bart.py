"""BART's encoder and decoder, over packed sequences. Activations are [packs, rows, length, width]."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ceg_jax.batching.packing import Layout
from ceg_jax.nn.dropout import Seed, draw_seeds, dropout_of
from ceg_jax.nn.layers import INITIAL_WEIGHTS, Attention, FeedForward, KeyValues, LayerNorm, Memory, Unprojected
from ceg_jax.nn.ops import MASKED
from ceg_jax.nn.stack import apply_layer, apply_layers
from ceg_jax.settings import Compute

POSITION_OFFSET = 2  # BART never reads the first two rows of its position tables


@dataclass(frozen=True)
class BartConfig:
    """The fields of BART's config.json that shape the network, under their own names. The defaults are BART-base."""

    vocab_size: int = 50265
    d_model: int = 768
    encoder_layers: int = 6
    decoder_layers: int = 6
    encoder_attention_heads: int = 12
    decoder_attention_heads: int = 12
    encoder_ffn_dim: int = 3072
    decoder_ffn_dim: int = 3072
    max_position_embeddings: int = 1024
    activation_function: str = "gelu"
    scale_embedding: bool = False
    dropout: float = 0.1
    attention_dropout: float = 0.1
    activation_dropout: float = 0.1

    def with_dropout(self, rate: float | None) -> Self:
        return self if rate is None else replace(self, dropout=rate, attention_dropout=rate, activation_dropout=rate)


@dataclass(frozen=True)
class StackConfig:
    bart: BartConfig
    compute: Compute = field(default=Compute(), kw_only=True)

    def with_fused(self, fused: bool) -> Self:
        return replace(self, compute=replace(self.compute, fused=fused))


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
        x, own = self.self_attention.project_own(x)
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

    def hold(self, memory: Array) -> Unprojected:
        return self.cross_attention.unprojected(memory)

    def __call__(
        self,
        x: Array,
        mask: Array,
        memory: Memory,
        memory_mask: Array,
        cache: KeyValues | None,
        slot: Array | None,
        seed: Seed,
    ) -> tuple[Array, KeyValues]:
        """Also returns the keys and values that self-attention read: x's own, written into `cache` if there is one."""
        x, own = self.self_attention.project_own(x)
        if cache is not None and slot is not None:
            own = cache.write(own, slot)
        x = self.self_attention_norm.of_sum(x, self.self_attention(x, own, mask, seed), seed)
        x = self.cross_attention_norm.of_sum(x, self.cross_attention(x, memory, memory_mask, seed), seed)
        return self.feed_forward_norm.of_sum(x, self.feed_forward(x, seed), seed), own


@struct.dataclass
class States:
    vectors: Array  # [packs, rows, length, width]
    layout: Layout


def concatenate(*parts: States) -> States:
    """Lays each pack's rows, of all the parts, end to end in one row."""

    def one_row(*arrays: Array) -> Array:
        return jnp.concatenate([array.reshape(len(array), 1, -1, *array.shape[3:]) for array in arrays], axis=2)

    return jax.tree.map(one_row, *parts)


def same_segment(layout: Layout) -> Array:
    """Returns a mask of [packs, rows, length, length]."""
    return layout.segment_ids[..., :, None] == layout.segment_ids[..., None, :]


def causal(layout: Layout) -> Array:
    return same_segment(layout) & (layout.positions[..., :, None] >= layout.positions[..., None, :])


def same_story(stories: Array, memory: Layout, hidden: Array | None = None) -> Array:
    """Returns a mask of [packs, 1, queries, the memory's slots]. It holds logits to add, if the memory has a bias."""
    visible = stories.reshape(len(stories), 1, -1, 1) == memory.stories.reshape(len(stories), 1, 1, -1)
    if hidden is not None:
        visible &= ~hidden
    return visible if memory.bias is None else jnp.where(visible, memory.bias.reshape(len(stories), 1, 1, -1), MASKED)


class Entry(nn.Module):
    """What a stack does to its input vectors: adds their positions, then normalises."""

    config: StackConfig

    def setup(self) -> None:
        bart = self.config.bart
        self.positions = self.param("positions", INITIAL_WEIGHTS, (bart.max_position_embeddings + 2, bart.d_model))
        self.norm = LayerNorm(bart.d_model, self.config.compute)

    def __call__(self, vectors: Array, positions: Array, seed: Seed) -> Array:
        placed = vectors + jnp.take(self.positions, positions + POSITION_OFFSET, axis=0, mode="clip")
        return dropout_of(self, seed, self.config.bart.dropout).drop(self.norm(placed))


class Encoder(nn.Module):
    config: StackConfig

    def setup(self) -> None:
        self.entry = Entry(self.config)
        self.layers = [EncoderLayer(self.config) for _ in range(self.config.bart.encoder_layers)]

    def __call__(self, inputs: States, train: bool = False) -> States:
        *seeds, entry_seed = draw_seeds(self, len(self.layers) + 1, train)
        x, mask = self.entry(inputs.vectors, inputs.layout.positions, entry_seed), same_segment(inputs.layout)
        x, _ = apply_layers(self.layers, x, [(mask, seed) for seed in seeds])
        return States(x, inputs.layout)


class Decoder(nn.Module):
    config: StackConfig

    def setup(self) -> None:
        self.entry = Entry(self.config)
        self.layers = [DecoderLayer(self.config) for _ in range(self.config.bart.decoder_layers)]

    def __call__(self, inputs: States, memory: States, train: bool = False) -> States:
        layout = inputs.layout
        memory_mask = same_story(layout.stories, memory.layout)
        x, _ = self.run(inputs.vectors, layout.positions, causal(layout), self.read(memory), memory_mask, train=train)
        return States(x, layout)

    def read(self, memory: States) -> list[KeyValues]:
        """Projects the memory to each layer's keys and values, once for all of a story's events and beams."""
        vectors = concatenate(memory).vectors
        return [apply_layer(layer, "read", vectors) for layer in self.layers]

    def hold(self, memory: States) -> list[Unprojected]:
        """Stands in for `read` where the queries are few and there is no dropout."""
        vectors = concatenate(memory).vectors
        return [layer.hold(vectors) for layer in self.layers]

    def run(
        self,
        vectors: Array,
        positions: Array,
        mask: Array,
        memory: Sequence[Memory],
        memory_mask: Array,
        cache: list[KeyValues] | None = None,
        slot: Array | None = None,
        train: bool = False,
    ) -> tuple[Array, list[KeyValues]]:
        """Runs the stack under the caller's masks. Returns its last states and each layer's keys and values."""
        *seeds, entry_seed = draw_seeds(self, len(self.layers) + 1, train)
        caches: Sequence[KeyValues | None] = cache or [None] * len(memory)
        rest = zip(memory, caches, seeds, strict=True)
        inputs = [(mask, attended, memory_mask, own, slot, seed) for attended, own, seed in rest]
        return apply_layers(self.layers, self.entry(vectors, positions, entry_seed), inputs)
