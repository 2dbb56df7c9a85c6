"""The compiled calls of decoding. Between them the host repacks, since only then are the events' lengths known."""

import functools
from typing import cast

import jax.numpy as jnp
from flax import struct
from jax import Array

from ceg_jax.batching.packing import Tokens
from ceg_jax.decoding.search import Items, Strategy
from ceg_jax.decoding.writer import Written
from ceg_jax.families.ceg.config import ModelConfig
from ceg_jax.families.ceg.decoding.continuation import Primed, Prompts, continue_prompts, prime
from ceg_jax.families.ceg.model import CEG, embed
from ceg_jax.nn.bart.stacks import Decoder, Encoder, States, same_story
from ceg_jax.nn.indexing import take_each
from ceg_jax.nn.loss import logits_of, token_nats
from ceg_jax.nn.tensors import Params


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
    """Apart from the search, which is three times its size, and need not compile again for each number of rows."""
    primed, states = prime(params, config, "inference_decoder", context, prompts)
    return primed, _if_remembered(states, config)


def write_events(
    params: Params, primed: Primed, items: Items, *, config: ModelConfig, strategy: Strategy, release: bool
) -> tuple[Written, Array | None]:
    found = continue_prompts(params, config, "inference_decoder", primed, items, strategy, release)
    return Written(found.tokens, found.lengths), _if_remembered(found.states, config)


def _if_remembered(states: Array, config: ModelConfig) -> Array | None:
    """[packs, slots, width]. Where no ending reads them, the compiler skips most of the stems' last layer."""
    return None if config.teacher or config.reads_text else states.reshape(len(states), -1, states.shape[-1])


def repack_states(_: Params, states: tuple[Array, Array], slots: Tokens) -> States:
    """`slots.ids` index the states of `read_prompts`, followed by those of `write_events`."""
    return States(take_each(jnp.concatenate(states, axis=1), slots.ids), slots.layout)


def remember_states(params: Params, context: States, events: States, *, config: ModelConfig) -> States:
    return cast(States, CEG(config).apply({"params": params}, context, events, method=CEG.memory))


def remember_texts(params: Params, context: States, texts: Tokens, *, config: ModelConfig) -> States:
    return remember_states(
        params, context, States(embed(params["embedding"], texts.ids, config), texts.layout), config=config
    )


def write_endings(
    params: Params, memory: States, prompts: Prompts, *, config: ModelConfig, strategy: Strategy
) -> Written:
    primed, _ = prime(params, config.with_fused(False), "generation_decoder", memory, prompts)
    found = continue_prompts(params, config, "generation_decoder", primed, prompts.items, strategy)
    return Written(found.tokens, found.lengths)


def score_endings(
    params: Params, memory: States, candidates: Candidates, *, config: ModelConfig, first_event: int
) -> Array:
    """Each candidate's log-probability, [packs, rows]. The memory's events start at slot `first_event`."""
    apply = functools.partial(Decoder(config).apply, {"params": params["generation_decoder"]})
    shape = candidates.ids.shape
    stories, hidden = (
        jnp.broadcast_to(array[..., None], shape) for array in (candidates.stories, candidates.hidden_events)
    )
    sequences = memory.layout.sequences.reshape(shape[0], 1, 1, -1)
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
