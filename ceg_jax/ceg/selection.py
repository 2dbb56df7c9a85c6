"""Which events the ending sees: all but those dropped at random, or the best by a learnt score.

An event's score is added to the logits with which the ending attends to it, so the ending's loss trains it.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from ceg_jax.batching.packing import NOTHING
from ceg_jax.nn.bart import States
from ceg_jax.nn.ops import take_each

# Of the stories in training. An event that is never read could never show its use, and rise.
SHARE_THAT_READS_ALL = 0.5


def without_some(events: States, key: Array, rate: float) -> States:
    return _hiding(events, _drawn_for_each(events.layout.segment_ids, key, rate))


def best(events: States, scorer: Array, keep: int, key: Array | None) -> States:
    """Scores each event, and hides all but each story's best. There is a key in training."""
    layout = events.layout
    of_events = jax.vmap(_scores_and_ranks, (0, None))(events, scorer)
    scores, ranks = (take_each(array, layout.segment_ids) for array in of_events)
    hidden = ranks >= min(keep, layout.segment_ids[0].size)
    if key is not None:
        hidden &= ~_drawn_for_each(layout.stories, key, SHARE_THAT_READS_ALL)
    return _hiding(with_bias(events, scores), hidden)


def with_bias(states: States, bias: Array) -> States:
    return States(states.vectors, dataclasses.replace(states.layout, bias=bias))


def _scores_and_ranks(pack: States, scorer: Array) -> tuple[Array, Array]:
    """Returns scores and ranks by event. The best of a story has rank 0, and a tie goes to the earlier event."""
    events, most = pack.layout.segment_ids.ravel(), pack.layout.segment_ids.size
    stories = jnp.maximum(jax.ops.segment_max(pack.layout.stories.ravel(), events, most), NOTHING)
    means = _group_means(pack.vectors.reshape(most, -1).astype(jnp.float32), events)
    # A story's events are much alike. Unless that is taken out, it drowns what tells them apart.
    own = means - _group_means(means, stories)[stories]
    spread = _group_means(jnp.mean(own**2, axis=-1, keepdims=True), stories)[stories]
    scores = jnp.sum(own * jax.lax.rsqrt(spread + 1e-6) * scorer, axis=-1) * (stories != NOTHING)
    order = jnp.lexsort((-jax.lax.stop_gradient(scores), stories))
    ranks = jnp.arange(most) - jnp.searchsorted(stories[order], stories[order])
    return scores, jnp.zeros_like(ranks).at[order].set(ranks)


def _group_means(rows: Array, groups: Array) -> Array:
    """Returns a row for each possible group. Rows of the group NOTHING are left out."""
    totals, sizes = (jax.ops.segment_sum(array, groups, len(rows)) for array in (rows, jnp.ones((len(rows), 1))))
    return totals / jnp.maximum(sizes, 1)


def _drawn_for_each(numbers: Array, key: Array, chance: float) -> Array:
    """Returns one draw for all of a pack's slots that have the same number."""
    return take_each(jax.random.bernoulli(key, chance, (len(numbers), numbers[0].size)), numbers)


def _hiding(events: States, hidden: Array) -> States:
    """A slot that belongs to no story is seen by no ending."""
    stories = jnp.where(hidden, NOTHING, events.layout.stories)
    return States(events.vectors, dataclasses.replace(events.layout, stories=stories))
