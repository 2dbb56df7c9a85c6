"""The compiled programs of decoding. The host repacks between them, once it knows the events' lengths."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ceg_jax.batching.packing import Layout, Tokens
from ceg_jax.batching.prefixes import PrefixTrees
from ceg_jax.ceg.config import ModelConfig
from ceg_jax.ceg.model import CEG, embed
from ceg_jax.decoding.search import Found, Items, Strategy, ancestors, search
from ceg_jax.decoding.writer import Written
from ceg_jax.nn.bart import Decoder, Encoder, States, same_story
from ceg_jax.nn.layers import KeyValues, Memory
from ceg_jax.nn.loss import logits_of, token_nats
from ceg_jax.nn.ops import take_each
from ceg_jax.storage.tensors import Params

OUTPUT_MATRIX = {"inference_decoder": "embedding", "generation_decoder": "generation_output"}
MOST_UNPROJECTED = 4  # a story's beams or samples; more of them repay the projection of its memory within 16 steps


@struct.dataclass
class Prompts:
    """What to continue. The *stem* of a prompt is all of it but the last token, which the search feeds itself."""

    items: Items
    stems: PrefixTrees
    slots: Array  # [packs, items, the longest stem], where each token of a stem lies in its pack's rows
    stories: Array  # [packs, items]


@struct.dataclass
class Primed:
    """A decoder that has read its memory and the stems. No shape here depends on how the stems were packed."""

    memory: list[Memory]
    memory_layout: Layout
    stems: list[KeyValues]  # [packs, items, heads, the longest stem, head width]
    stories: Array


class _Cache(struct.PyTreeNode):
    layers: list[KeyValues]  # each item's stem, then `beams` slots for each step
    stem_lengths: Array
    stories: Array

    @property
    def slots(self) -> int:
        return self.layers[0].keys.shape[3]


def prime(
    params: Params, config: ModelConfig, decoder: str, memory: States, prompts: Prompts, projected: bool = True
) -> tuple[Primed, Array]:
    """Runs the named decoder once over the stems. Also returns its states over the packed stems."""
    apply: Any = functools.partial(Decoder(config).apply, {"params": params[decoder]})
    read, stems = apply(memory, method=Decoder.read if projected else Decoder.hold), prompts.stems
    vectors, columns = embed(params["embedding"], stems.ids, config), jnp.arange(stems.ids.shape[-1])
    is_prefix = (columns <= columns[:, None]) & (columns[:, None] <= stems.last_reader[..., None, :])
    states, written = apply(
        vectors, stems.positions, is_prefix, read, same_story(stems.stories, memory.layout), method=Decoder.run
    )
    unpack = functools.partial(_unpack, prompts.slots[..., : prompts.items.prompts.shape[-1] - 1])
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
    stem_slots = items.prompts.shape[-1] - 1

    def with_room(cache: _Cache, steps: int) -> _Cache:
        padding = [(0, 0)] * 3 + [(0, stem_slots + steps * strategy.beams - cache.slots), (0, 0)]
        return cache.replace(layers=jax.tree.map(lambda array: jnp.pad(array, padding), cache.layers))

    def step(cache: _Cache, tokens: Array, lineage: Array, index: Array) -> tuple[Array, Array, _Cache]:
        position = cache.stem_lengths + index + (skip_a_position & (index > 0))
        states, layers = run(
            embed(params["embedding"], tokens, config),
            jnp.broadcast_to(position[..., None], tokens.shape),
            _visible(cache.stem_lengths, stem_slots, lineage, index)[..., : cache.slots],
            primed.memory,
            same_story(jnp.broadcast_to(cache.stories[..., None], tokens.shape), primed.memory_layout),
            cache.layers,
            stem_slots + index * strategy.beams,
        )
        return logits_of(states, output_matrix, config.compute), states, cache.replace(layers=layers)

    cache = _Cache(primed.stems, (items.prompts >= 0).sum(axis=-1) - 1, primed.stories)
    return search(step, cache, items, strategy, with_room)


def _unpack(slots: Array, packed: Array) -> Array:
    """Maps [packs, rows, heads, length, width] to [packs, items, heads, the longest stem, width]."""
    packs, _, heads, _, width = packed.shape
    return take_each(packed.swapaxes(2, 3).reshape(packs, -1, heads, width), slots).swapaxes(2, 3)


def _visible(stem_lengths: Array, stem_slots: int, lineage: Array, index: Array) -> Array:
    """Returns a mask of [packs, items, beams, the cache's slots]: a beam sees its stem and its own ancestors."""
    stem = jnp.broadcast_to(jnp.arange(stem_slots) < stem_lengths[..., None, None], (*lineage.shape[:3], stem_slots))
    return jnp.concatenate([stem, ancestors(lineage, index)], axis=-1)


@struct.dataclass
class Candidates:
    """Endings to be scored, one to a row."""

    ids: Array  # [packs, rows, length]
    targets: Array  # [packs, rows, length]
    stories: Array  # [packs, rows]
    hidden_events: Array  # [packs, rows]: the number, in its pack, of an event that this row may not see


def encode_context(params: Params, context: Tokens, *, config: ModelConfig) -> States:
    vectors = embed(params["embedding"], context.ids, config)
    return cast(States, Encoder(config).apply({"params": params["encoder"]}, States(vectors, context.layout)))


def read_prompts(
    params: Params, context: States, prompts: Prompts, *, config: ModelConfig
) -> tuple[Primed, Array | None]:
    """This is a program of its own, so that the far larger search does not compile again for each number of rows."""
    primed, states = prime(params, config, "inference_decoder", context, prompts)
    return primed, _if_remembered(states, config)


def write_events(
    params: Params, primed: Primed, items: Items, *, config: ModelConfig, strategy: Strategy, release: bool
) -> tuple[Written, Array | None]:
    found = continue_prompts(params, config, "inference_decoder", primed, items, strategy, release)
    return Written(found.tokens, found.lengths), _if_remembered(found.states, config)


def _if_remembered(states: Array, config: ModelConfig) -> Array | None:
    """Returns [packs, slots, width]. Where no ending reads them, the compiler skips most of the stems' last layer."""
    return None if config.teacher or config.reads_text else states.reshape(len(states), -1, states.shape[-1])


def repack_states(_: Params, states: tuple[Array, Array], slots: Tokens) -> States:
    """`slots.ids` index the states of `read_prompts`, followed by those of `write_events`."""
    return States(take_each(jnp.concatenate(states, axis=1), slots.ids), slots.layout)


def remember(params: Params, context: States, events: States | Tokens, *, config: ModelConfig) -> States:
    """`events` is the inference decoder's states, or for memory `text` the events' tokens."""
    if isinstance(events, Tokens):
        events = States(embed(params["embedding"], events.ids, config), events.layout)
    return cast(States, CEG(config).apply({"params": params}, context, events, method=CEG.memory))


def by_story(_: Params, memory: States, *, stories: int, slots: int) -> States:
    """Makes a pack of each story, so that its ending reads no other story's slots but as padding."""
    order = jnp.argsort(memory.layout.stories != jnp.arange(stories)[:, None])[..., :slots]
    return jax.tree.map(lambda array: jax.lax.collapse(take_each(array[:, 0], order), 0, 2)[:, None], memory)


def write_endings(
    params: Params, memory: States, prompts: Prompts, *, config: ModelConfig, strategy: Strategy
) -> Written:
    projected = prompts.stories.shape[1] * strategy.beams > MOST_UNPROJECTED
    primed, _ = prime(params, config.with_fused(False), "generation_decoder", memory, prompts, projected)
    found = continue_prompts(params, config, "generation_decoder", primed, prompts.items, strategy)
    return Written(found.tokens, found.lengths)


def ending_log_probs(
    params: Params, memory: States, candidates: Candidates, *, config: ModelConfig, first_event: int
) -> Array:
    """Returns each candidate's log-probability, [packs, rows]. The memory's events start at slot `first_event`."""
    apply = functools.partial(Decoder(config).apply, {"params": params["generation_decoder"]})
    shape = candidates.ids.shape
    stories, hidden = (
        jnp.broadcast_to(array[..., None], shape) for array in (candidates.stories, candidates.hidden_events)
    )
    sequences = memory.layout.segment_ids.reshape(shape[0], 1, 1, -1)
    is_hidden = (hidden.reshape(shape[0], 1, -1, 1) == sequences) & (jnp.arange(sequences.shape[-1]) >= first_event)
    states, _ = apply(
        embed(params["embedding"], candidates.ids, config),
        jnp.broadcast_to(jnp.arange(shape[2]), shape),
        jnp.broadcast_to(jnp.tri(shape[2], dtype=bool), (*shape, shape[2])),
        apply(memory, method=Decoder.read),
        same_story(stories, memory.layout, is_hidden),
        method=Decoder.run,
    )
    return -token_nats(logits_of(states, params["generation_output"], config.compute), candidates.targets).sum(axis=-1)
