"""A decoder as the search's step function, with a key/value cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ceg_jax.batching.packing import Layout, Tokens
from ceg_jax.decoding.search import Found, Items, Strategy, ancestors, search
from ceg_jax.families.ceg.config import ModelConfig
from ceg_jax.families.ceg.model import embed
from ceg_jax.nn.attention import KeyValues
from ceg_jax.nn.bart.stacks import Decoder, States, causal, same_story
from ceg_jax.nn.loss import logits_of
from ceg_jax.nn.tensors import Params

OUTPUT_MATRIX = {"inference_decoder": "embedding", "generation_decoder": "generation_output"}


@struct.dataclass
class Prompts:
    """What to continue. The *stem* of a prompt is all of it but the last token, which the search feeds itself."""

    items: Items
    stems: Tokens  # packed
    starts: Array  # [packs, items], where each stem starts in its pack's rows
    stories: Array  # [packs, items]


@struct.dataclass
class Primed:
    """A decoder that has read its memory and the stems. No shape here depends on how the stems were packed."""

    memory: list[KeyValues]
    memory_layout: Layout
    stems: list[KeyValues]  # [packs, items, heads, the longest stem, head width]
    stories: Array


class _Cache(struct.PyTreeNode):
    layers: list[KeyValues]  # each item's stem, then `beams` slots for each step
    stem_lengths: Array
    stories: Array


def prime(params: Params, config: ModelConfig, decoder: str, memory: States, prompts: Prompts) -> tuple[Primed, Array]:
    """One pass of the named decoder. Also returns its states over the packed stems."""
    apply: Any = functools.partial(Decoder(config).apply, {"params": params[decoder]})
    read, stems = apply(memory, method=Decoder.read), prompts.stems.layout
    vectors = embed(params["embedding"], prompts.stems.ids, config)
    states, written = apply(
        vectors, stems.positions, causal(stems), read, same_story(stems.stories, memory.layout), method=Decoder.run
    )
    unpack = functools.partial(_unpack, prompts.starts, prompts.items.prompts.shape[-1] - 1)
    return Primed(read, memory.layout, jax.tree.map(unpack, written), prompts.stories), states


def continue_prompts(
    params: Params,
    config: ModelConfig,
    decoder: str,
    primed: Primed,
    items: Items,
    strategy: Strategy,
    skip_a_position: bool = False,
) -> Found:
    # One query would leave the fused attention's tiles nearly empty.
    run = functools.partial(Decoder(config.with_fused(False)).apply, {"params": params[decoder]}, method=Decoder.run)
    output_matrix = params[OUTPUT_MATRIX[decoder]].astype(config.compute.dtype)  # once, not at every token
    stem_slots, free_slots = items.prompts.shape[-1] - 1, strategy.max_new_tokens * strategy.beams
    layers = jax.tree.map(lambda stems: jnp.pad(stems, [(0, 0)] * 3 + [(0, free_slots), (0, 0)]), primed.stems)

    def step(cache: _Cache, tokens: Array, lineage: Array, index: Array) -> tuple[Array, Array, _Cache]:
        position = cache.stem_lengths + index + (skip_a_position & (index > 0))
        states, layers = run(
            embed(params["embedding"], tokens, config),
            jnp.broadcast_to(position[..., None], tokens.shape),
            _visible(cache.stem_lengths, stem_slots, lineage, index),
            primed.memory,
            same_story(jnp.broadcast_to(cache.stories[..., None], tokens.shape), primed.memory_layout),
            cache.layers,
            stem_slots + index * strategy.beams,
        )
        return logits_of(states, output_matrix, config.compute), states, cache.replace(layers=layers)

    return search(step, _Cache(layers, (items.prompts >= 0).sum(axis=-1) - 1, primed.stories), items, strategy)


def _unpack(starts: Array, stem_slots: int, packed: Array) -> Array:
    """[packs, rows, heads, length, width] to [packs, items, heads, stem_slots, width]"""
    packs, _, heads, _, width = packed.shape
    slots = packed.swapaxes(2, 3).reshape(packs, -1, heads, width)
    take = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))
    return take(slots, starts[..., None] + jnp.arange(stem_slots)).swapaxes(2, 3)


def _visible(stem_lengths: Array, stem_slots: int, lineage: Array, index: Array) -> Array:
    """[packs, items, beams, the cache's slots]: a beam sees its stem and its own ancestors."""
    stem = jnp.broadcast_to(jnp.arange(stem_slots) < stem_lengths[..., None, None], (*lineage.shape[:3], stem_slots))
    return jnp.concatenate([stem, ancestors(lineage, index)], axis=-1)
