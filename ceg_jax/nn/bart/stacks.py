"""BART's encoder and decoder, over packed sequences."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ceg_jax.batching.packing import Layout
from ceg_jax.nn.attention import KeyValues
from ceg_jax.nn.bart.config import StackConfig
from ceg_jax.nn.bart.layers import DecoderLayer, EncoderLayer
from ceg_jax.nn.calls import through, through_all
from ceg_jax.nn.dense import INITIAL_WEIGHTS
from ceg_jax.nn.dropout import Seed, draw_seeds, noise
from ceg_jax.nn.kernels.attention import MASKED
from ceg_jax.nn.layer_norm import LayerNorm

POSITION_OFFSET = 2  # BART never reads the first two rows of its position tables


@struct.dataclass
class States:
    vectors: Array  # [packs, rows, length, width]
    layout: Layout


def concatenate(*parts: States) -> States:
    """Lays each pack's rows, of all the parts, end to end in one row."""

    def one_row(*arrays: Array) -> Array:
        return jnp.concatenate([array.reshape(len(array), 1, -1, *array.shape[3:]) for array in arrays], axis=2)

    return jax.tree.map(one_row, *parts)


def same_sequence(layout: Layout) -> Array:
    """[packs, rows, length, length]"""
    return layout.sequences[..., :, None] == layout.sequences[..., None, :]


def causal(layout: Layout) -> Array:
    return same_sequence(layout) & (layout.positions[..., :, None] >= layout.positions[..., None, :])


def same_story(stories: Array, memory: Layout, hidden: Array | None = None) -> Array:
    """[packs, 1, queries, the memory's slots]. It holds logits to add, if the memory has a bias."""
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
        return noise(self, seed, self.config.bart.dropout).drop(self.norm(placed))


class Encoder(nn.Module):
    config: StackConfig

    def setup(self) -> None:
        self.entry = Entry(self.config)
        self.layers = [EncoderLayer(self.config) for _ in range(self.config.bart.encoder_layers)]

    def __call__(self, inputs: States, train: bool = False) -> States:
        *seeds, entry_seed = draw_seeds(self, len(self.layers) + 1, train)
        x, mask = self.entry(inputs.vectors, inputs.layout.positions, entry_seed), same_sequence(inputs.layout)
        x, _ = through_all(self.layers, x, [(mask, seed) for seed in seeds])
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
        """Each layer's keys and values of the memory: once for a story, however many events and beams attend."""
        vectors = concatenate(memory).vectors
        return [through(layer, "read", vectors) for layer in self.layers]

    def run(
        self,
        vectors: Array,
        positions: Array,
        mask: Array,
        memory: list[KeyValues],
        memory_mask: Array,
        cache: list[KeyValues] | None = None,
        slot: Array | None = None,
        train: bool = False,
    ) -> tuple[Array, list[KeyValues]]:
        """The stack under masks of the caller's choice. Returns its last states and each layer's keys and values."""
        *seeds, entry_seed = draw_seeds(self, len(self.layers) + 1, train)
        caches: Sequence[KeyValues | None] = cache or [None] * len(memory)
        rest = zip(memory, caches, seeds, strict=True)
        inputs = [(mask, attended, memory_mask, own, slot, seed) for attended, own, seed in rest]
        return through_all(self.layers, self.entry(vectors, positions, entry_seed), inputs)
