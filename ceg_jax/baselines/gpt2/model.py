"""GPT-2's stack. Activations are [packs, rows, length, width]."""

from collections.abc import Sequence
from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ceg_jax.nn.dropout import Seed, draw_seeds, dropout_of
from ceg_jax.nn.layers import INITIAL_WEIGHTS, Attention, FeedForward, KeyValues, LayerNorm, residual
from ceg_jax.nn.stack import apply_layers
from ceg_jax.settings import Compute


@dataclass(frozen=True)
class Gpt2Config:
    """The fields of GPT-2's config.json that shape the network, under their own names. The defaults are GPT-2 small."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1

    @property
    def hidden(self) -> int:
        return self.n_inner or 4 * self.n_embd


class Layer(nn.Module):
    sizes: Gpt2Config
    compute: Compute

    def setup(self) -> None:
        sizes, compute = self.sizes, self.compute
        self.attention = Attention(sizes.n_embd, sizes.n_head, sizes.attn_pdrop, compute)
        self.feed_forward = FeedForward(sizes.hidden, "gelu_new", 0.0, compute)
        self.attention_norm, self.feed_forward_norm = (LayerNorm(sizes.n_embd, compute) for _ in range(2))

    def __call__(
        self, x: Array, mask: Array, cache: KeyValues | None, slot: Array | None, seed: Seed
    ) -> tuple[Array, KeyValues]:
        """Also returns the keys and values that attention read: x's own, written into `cache` if there is one."""
        first, second = (
            dropout_of(norm, seed, self.sizes.resid_pdrop) for norm in (self.attention_norm, self.feed_forward_norm)
        )
        normed = self.attention_norm(x)
        own = self.attention.project(normed)
        if cache is not None and slot is not None:
            own = cache.write(own, slot)
        x = residual(x, self.attention(normed, own, mask, seed), first)
        return residual(x, self.feed_forward(self.feed_forward_norm(x), seed), second), own


class Gpt2(nn.Module):
    """Its output matrix is `embedding`."""

    sizes: Gpt2Config
    compute: Compute

    def setup(self) -> None:
        sizes = self.sizes
        self.embedding = self.param("embedding", INITIAL_WEIGHTS, (sizes.vocab_size, sizes.n_embd))
        self.positions = self.param("positions", INITIAL_WEIGHTS, (sizes.n_positions, sizes.n_embd))
        self.layers = [Layer(sizes, self.compute) for _ in range(sizes.n_layer)]
        self.norm = LayerNorm(sizes.n_embd, self.compute)

    def __call__(
        self,
        ids: Array,
        positions: Array,
        mask: Array,
        cache: list[KeyValues] | None = None,
        slot: Array | None = None,
        train: bool = False,
    ) -> tuple[Array, list[KeyValues]]:
        """Returns the last states, and each layer's keys and values."""
        *seeds, entry_seed = draw_seeds(self, len(self.layers) + 1, train)
        x = jnp.take(self.embedding, ids, axis=0, mode="clip") + jnp.take(self.positions, positions, 0, mode="clip")
        x = dropout_of(self, entry_seed, self.sizes.embd_pdrop).drop(x)
        caches: Sequence[KeyValues | None] = cache or [None] * len(seeds)
        inputs = [(mask, own, slot, seed) for own, seed in zip(caches, seeds, strict=True)]
        x, written = apply_layers(self.layers, x, inputs)
        return self.norm(x), written
