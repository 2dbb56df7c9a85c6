"""A decoder as the search's step function, with a key/value cache."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ceg_jax.data.packing import Tokens
from ceg_jax.decoding.search import Found, Items, Strategy, search
from ceg_jax.model.attention import KeyValues
from ceg_jax.model.ceg import Params, embed
from ceg_jax.model.config import ModelConfig
from ceg_jax.model.loss import logits_of
from ceg_jax.model.stacks import Decoder, States, causal, same_story

OUTPUT_MATRIX = {"inference_decoder": "embedding", "generation_decoder": "generation_output"}


@struct.dataclass
class Prompts:
    """What to continue. The *stem* of a prompt is all of it but the last token, which the search feeds itself."""

    items: Items
    stems: Tokens  # packed
    starts: Array  # [packs, items], where each stem starts in its pack's rows
    stories: Array  # [packs, items]


class _Cache(struct.PyTreeNode):
    layers: list[KeyValues]  # each item's stem, then `beams` slots for each step
    stem_lengths: Array
    stories: Array


def continue_prompts(
    params: Params,
    config: ModelConfig,
    decoder: str,
    memory: States,
    prompts: Prompts,
    strategy: Strategy,
    skip_a_position: bool = False,
) -> tuple[Found, Array]:
    """Searches with the named decoder. Also returns its states over the packed stems."""
    apply = functools.partial(Decoder(config).apply, {"params": params[decoder]})
    run = functools.partial(apply, method=Decoder.run)
    read = apply(memory, method=Decoder.read)

    stems = prompts.stems.layout
    vectors = embed(params["embedding"], prompts.stems.ids, config)
    stem_states, written = run(vectors, stems.positions, causal(stems), read, same_story(stems.stories, memory.layout))

    stem_slots = prompts.items.prompts.shape[-1] - 1
    unpack = functools.partial(_unpack, prompts.starts, stem_slots, strategy.max_new_tokens * strategy.beams)
    cache = _Cache(jax.tree.map(unpack, written), (prompts.items.prompts >= 0).sum(axis=-1) - 1, prompts.stories)

    output_matrix = params[OUTPUT_MATRIX[decoder]].astype(config.compute.dtype)  # once, not at every token

    def step(cache: _Cache, tokens: Array, lineage: Array, index: Array) -> tuple[Array, Array, _Cache]:
        position = cache.stem_lengths + index + (skip_a_position & (index > 0))
        states, layers = run(
            embed(params["embedding"], tokens, config),
            jnp.broadcast_to(position[..., None], tokens.shape),
            _visible(cache.stem_lengths, stem_slots, lineage, index),
            read,
            same_story(jnp.broadcast_to(cache.stories[..., None], tokens.shape), memory.layout),
            cache.layers,
            stem_slots + index * strategy.beams,
        )
        return logits_of(states, output_matrix, config.compute), states, cache.replace(layers=layers)

    return search(step, cache, prompts.items, strategy), stem_states


def _unpack(starts: Array, stem_slots: int, free_slots: int, packed: Array) -> Array:
    """[packs, rows, heads, length, width] to [packs, items, heads, stem_slots + free_slots, width]"""
    packs, _, heads, _, width = packed.shape
    slots = packed.swapaxes(2, 3).reshape(packs, -1, heads, width)
    stems = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))(
        slots, starts[..., None] + jnp.arange(stem_slots)
    )
    return jnp.pad(stems.swapaxes(2, 3), [(0, 0), (0, 0), (0, 0), (0, free_slots), (0, 0)])


def _visible(stem_lengths: Array, stem_slots: int, lineage: Array, index: Array) -> Array:
    """[packs, items, beams, the cache's slots]: a beam sees its stem and its own ancestors."""
    packs, items, beams, steps = lineage.shape
    stem = jnp.broadcast_to(jnp.arange(stem_slots) < stem_lengths[..., None, None], (packs, items, beams, stem_slots))
    ancestors = (lineage[..., None] == jnp.arange(beams)) & (jnp.arange(steps) <= index)[:, None]
    return jnp.concatenate([stem, ancestors.reshape(packs, items, beams, -1)], axis=-1)
