"""Which events the ending sees: all but those dropped at random, or the best by a learnt score.

An event's score is added to the logits with which the ending attends to it, so the ending's loss trains it.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from ceg_jax.batching.packing import NOTHING, Layout
from ceg_jax.nn.bart.stacks import States
from ceg_jax.nn.indexing import take_each

# Of the stories in training. An event that is never read could never show its use, and rise.
SHARE_THAT_READS_ALL = 0.5


def without_some(events: States, key: Array, rate: float) -> States:
    return _hiding(events, _drawn_for_each(events.layout.sequences, key, rate))


def best(events: States, scorer: Array, keep: int, key: Array | None) -> States:
    """Scores each event by its mean state, and hides all but each story's best. There is a key in training."""
    layout = events.layout
    of_slots = jnp.sum(events.vectors.astype(jnp.float32) * scorer, axis=-1)
    scores, ranks = (take_each(array, layout.sequences) for array in jax.vmap(_scores_and_ranks)(of_slots, layout))
    hidden = ranks >= min(keep, layout.sequences[0].size)
    if key is not None:
        hidden &= ~_drawn_for_each(layout.stories, key, SHARE_THAT_READS_ALL)
    return _hiding(with_bias(events, scores), hidden)


def with_bias(states: States, bias: Array) -> States:
    return States(states.vectors, dataclasses.replace(states.layout, bias=bias))


def _scores_and_ranks(of_slots: Array, layout: Layout) -> tuple[Array, Array]:
    """For one pack, by the event's number. The best of a story has rank 0, and a tie goes to the earlier event."""
    events, most = layout.sequences.ravel(), layout.sequences.size
    totals, lengths = (jax.ops.segment_sum(array.ravel(), events, most) for array in (of_slots, jnp.ones(most)))
    scores, stories = totals / jnp.maximum(lengths, 1), jax.ops.segment_max(layout.stories.ravel(), events, most)
    order = jnp.lexsort((-jax.lax.stop_gradient(scores), stories))
    ranks = jnp.arange(most) - jnp.searchsorted(stories[order], stories[order])
    return scores, jnp.zeros_like(ranks).at[order].set(ranks)


def _drawn_for_each(numbers: Array, key: Array, chance: float) -> Array:
    """One draw for all of a pack's slots that have the same number."""
    return take_each(jax.random.bernoulli(key, chance, (len(numbers), numbers[0].size)), numbers)


def _hiding(events: States, hidden: Array) -> States:
    """A slot that belongs to no story is seen by no ending."""
    stories = jnp.where(hidden, NOTHING, events.layout.stories)
    return States(events.vectors, dataclasses.replace(events.layout, stories=stories))
