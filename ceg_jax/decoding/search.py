"""Beam search over a step function. Greedy is one beam; it follows transformers with early_stopping=False.

Shapes: P packs, N items in a pack (an item is one sequence to be written), K beams, T the most new tokens.

Beams never reorder the cache. Each step writes K new slots, and a beam's *lineage* says which slot of each earlier
step is its own. `ancestors` turns it into an attention mask, and `recurrent` reorders a state by it.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from ceg_jax.decoding import rules

# Most events end early and a few run long. So the search goes on with only this share of the items, the unfinished.
NARROWINGS = (3, 12)
MIN_ITEMS_TO_NARROW = 24
EARLY_STEPS = 16  # it narrows by then at the latest, so that the cache of all the items can be short

# (cache, tokens [P, N, K], lineage [P, N, K, T], step) -> (logits [P, N, K, vocabulary], states [P, N, K, ...], cache)
# Every array of the cache starts with [P, N].
StepFunction = Callable[[Any, Array, Array, Array], tuple[Array, Array, Any]]


@dataclass(frozen=True)
class Strategy:
    max_new_tokens: int
    beams: int = 1
    length_penalty: float = 1.0
    no_repeat_ngram: int = 0
    top_p: float | None = None  # set to sample, with one beam
    temperature: float = 1.0
    _: KW_ONLY
    end: int  # the token that closes a sequence
    banned: tuple[int, ...] = ()
    min_new_tokens: int = 0  # before `end`


@struct.dataclass
class Items:
    prompts: Array  # [P, N, longest], aligned right and padded with -1
    limits: Array  # [P, N], each item's most new tokens; 0 for padding
    seeds: Array  # [P, N, 2] uint32, for sampling


@struct.dataclass
class Found:
    tokens: Array  # [P, N, T]
    lengths: Array  # [P, N], with the closing token if there is one
    states: Array  # [P, N, T, ...], the step function's states at the steps that chose these tokens


class _Beams(struct.PyTreeNode):
    items: Items
    cache: Any
    states: Array  # [P, N, T, K, ...]
    last: Array  # [P, N, K]
    tokens: Array  # [P, N, K, T]
    lineage: Array  # [P, N, K, T]
    scores: Array  # [P, N, K], summed log-probabilities
    finished_scores: Array  # [P, N, K], with the length penalty, best first
    best_tokens: Array  # [P, N, T]
    best_lineage: Array  # [P, N, T]
    best_lengths: Array  # [P, N]
    done: Array  # [P, N]


def search(
    step_function: StepFunction,
    cache: Any,
    items: Items,
    strategy: Strategy,
    with_room: Callable[[Any, int], Any] = lambda cache, _: cache,
) -> Found:
    """Continues every prompt. The cache holds all of a prompt but its last token, which is fed first.

    `with_room` grows a cache so that it holds a given number of steps.
    """
    steps, widths = strategy.max_new_tokens, _widths(items.limits.shape[1])

    def run(step: Array, beams: _Beams, width: int, until: int) -> tuple[Array, _Beams]:
        return jax.lax.while_loop(
            lambda carry: (_unfinished(carry[1]) > width) & (carry[0] < until),
            lambda carry: (carry[0] + 1, _advance(step_function, strategy, *carry)),
            (step, beams.replace(cache=with_room(beams.cache, until))),
        )

    def finish(step: Array, beams: _Beams, widths: Sequence[int]) -> Found:
        step, beams = run(step, beams, widths[0] if widths else 0, steps)
        if not widths:
            return _best(beams)
        chosen = jnp.argsort(beams.done, axis=1)[:, : widths[0]]
        return _overwrite(_best(beams), finish(step, _take(beams, chosen, axes=1), widths[1:]), chosen)

    early = min(EARLY_STEPS, steps)
    beams = _start(step_function, with_room(cache, early), items, strategy)
    if not widths:
        return finish(jnp.int32(0), beams, widths)
    step, beams = run(jnp.int32(0), beams, widths[0], early)

    def finish_part(part: Array, found: Found) -> Found:
        """There is one part, unless the early steps left too many unfinished."""
        chosen = jax.lax.dynamic_slice_in_dim(jnp.argsort(beams.done, axis=1), part * widths[0], widths[0], axis=1)
        return _overwrite(found, finish(step, _take(beams, chosen, axes=1), widths[1:]), chosen)

    found: Found = jax.lax.fori_loop(0, -(-_unfinished(beams) // widths[0]), finish_part, _best(beams))
    return found


def search_trips(lengths: np.ndarray) -> list[int]:
    """Returns the turns of each of the search's loops in order, given what it writes: [packs, items].

    They are exact unless the early steps leave several parts, for which they are a rough guess.
    """
    longest_first, widths = -np.sort(-lengths, axis=1), _widths(lengths.shape[1])
    ends = [int(longest_first[:, width].max()) for width in [*widths, 0]]  # a loop ends when so few are unfinished
    if not widths:
        return ends
    early = min(ends[0], EARLY_STEPS)
    parts = -(-int((lengths > early).sum(axis=1).max()) // widths[0])
    return [early, parts, *np.diff([early, *ends[1:]]).tolist()]


def ancestors(lineage: Array, step: Array) -> Array:
    """Marks which of the slots written so far each beam sees, as [P, N, K, T x K]."""
    beams, steps = lineage.shape[2:]
    own = (lineage[..., None] == jnp.arange(beams)) & (jnp.arange(steps) <= step)[:, None]
    return own.reshape(*lineage.shape[:3], -1)


def recurrent(advance: Callable[[Any, Array], tuple[Array, Any]]) -> StepFunction:
    """Wraps (state, tokens [rows]) -> (logits [rows, vocabulary], state). Its cache is the state, [P, N, K, ...]."""

    def step_function(cache: Any, tokens: Array, lineage: Array, step: Array) -> tuple[Array, Array, Any]:
        if tokens.shape[2] > 1:
            cache = _take(cache, lineage[..., jnp.maximum(step - 1, 0)], axes=2)
        results = advance(*jax.tree.map(lambda array: jax.lax.collapse(array, 0, 3), (cache, tokens)))
        logits, cache = jax.tree.map(lambda array: array.reshape(*tokens.shape, *array.shape[1:]), results)
        return logits.astype(jnp.float32), tokens, cache

    return step_function


def _widths(items: int) -> list[int]:
    return [items // share for share in NARROWINGS if items >= MIN_ITEMS_TO_NARROW]


def _unfinished(beams: _Beams) -> Array:
    return (~beams.done).sum(axis=1).max()


def _start(step_function: StepFunction, cache: Any, items: Items, strategy: Strategy) -> _Beams:
    packs, count = items.limits.shape
    shape, steps = (packs, count, strategy.beams), strategy.max_new_tokens
    last, tokens = (
        jnp.broadcast_to(jnp.maximum(items.prompts[..., -1:], 0), shape),
        jnp.zeros((*shape, steps), jnp.int32),
    )
    _, states, _ = jax.eval_shape(step_function, cache, last, tokens, jnp.int32(0))
    return _Beams(
        items=items,
        cache=cache,
        states=jnp.zeros((packs, count, steps, *states.shape[2:]), states.dtype),
        last=last,
        tokens=tokens,
        lineage=tokens,
        scores=jnp.full(shape, -jnp.inf).at[..., 0].set(0),  # the beams start equal, so only one is expanded
        finished_scores=jnp.full(shape, -jnp.inf),
        best_tokens=tokens[:, :, 0],
        best_lineage=tokens[:, :, 0],
        best_lengths=tokens[:, :, 0, 0],
        done=items.limits == 0,
    )


def _advance(step_function: StepFunction, strategy: Strategy, step: Array, beams: _Beams) -> _Beams:
    width = strategy.beams
    lineage = beams.lineage.at[..., step].set(jnp.arange(width))
    logits, states, cache = step_function(beams.cache, beams.last, lineage, step)

    # Candidates are [P, N, 2K], best first: at most K of them close, so K are left to go on.
    scores, parents, chosen = _candidates(logits, beams, step, strategy)
    tokens, lineage = _take((beams.tokens, lineage), parents, axes=2)
    tokens = tokens.at[..., step].set(chosen)
    ends = (chosen == strategy.end) | (step + 1 >= beams.items.limits[..., None])
    penalty = (step + 1.0) ** strategy.length_penalty

    finishing = jnp.where(ends & ~beams.done[..., None], scores / penalty, -jnp.inf)[..., :width]
    winner_tokens, winner_lineage = _take((tokens, lineage), finishing.argmax(axis=-1, keepdims=True), axes=2)
    better = finishing.max(axis=-1) > beams.finished_scores[..., 0]
    finished_scores, _ = jax.lax.top_k(jnp.concatenate([beams.finished_scores, finishing], axis=-1), width)

    scores, going_on = jax.lax.top_k(jnp.where(ends, -jnp.inf, scores), width)
    last, tokens, lineage = _take((chosen, tokens, lineage), going_on, axes=2)
    can_improve = scores[..., 0] / penalty > finished_scores[..., -1]
    return beams.replace(
        cache=cache,
        states=jax.lax.dynamic_update_index_in_dim(beams.states, states, step, axis=2),
        last=last,
        tokens=tokens,
        lineage=lineage,
        scores=scores,
        finished_scores=finished_scores,
        best_tokens=jnp.where(better[..., None], winner_tokens[:, :, 0], beams.best_tokens),
        best_lineage=jnp.where(better[..., None], winner_lineage[:, :, 0], beams.best_lineage),
        best_lengths=jnp.where(better, step + 1, beams.best_lengths),
        done=beams.done | ~can_improve,
    )


def _candidates(logits: Array, beams: _Beams, step: Array, strategy: Strategy) -> tuple[Array, Array, Array]:
    """Returns each candidate's score, parent beam and token."""
    allowed, tokens = logits, jnp.arange(logits.shape[-1])
    if strategy.banned or strategy.min_new_tokens:
        too_soon = (tokens == strategy.end) & (step < strategy.min_new_tokens)
        allowed = jnp.where(jnp.isin(tokens, jnp.array(strategy.banned, int)) | too_soon, -jnp.inf, logits)
    if strategy.no_repeat_ngram:
        prompts = jnp.repeat(beams.items.prompts[:, :, None], strategy.beams, axis=2)
        history = jnp.concatenate([prompts, beams.tokens], axis=-1)
        allowed = rules.block_repeats(allowed, history, prompts.shape[-1] + step, strategy.no_repeat_ngram)

    if strategy.beams == 1:  # nothing to rank, so no need for the softmax
        if strategy.top_p is None:
            chosen = allowed[:, :, 0].argmax(axis=-1, keepdims=True)
        else:
            chosen = rules.sample(allowed, beams.items.seeds[:, :, None], step, strategy.top_p, strategy.temperature)
        return jnp.zeros(chosen.shape), jnp.zeros_like(chosen), chosen

    per_beam = min(2 * strategy.beams, logits.shape[-1])
    top_logits, top_tokens = jax.lax.top_k(allowed, per_beam)
    scores = beams.scores[..., None] + (top_logits - jax.nn.logsumexp(logits, axis=-1, keepdims=True))
    scores, order = jax.lax.top_k(scores.reshape(*scores.shape[:2], -1), 2 * strategy.beams)
    return scores, order // per_beam, jnp.take_along_axis(top_tokens.reshape(*order.shape[:2], -1), order, axis=-1)


def _best(beams: _Beams) -> Found:
    states = _take(beams.states, beams.best_lineage[..., None], axes=3)[:, :, :, 0]
    return Found(beams.best_tokens, beams.best_lengths, states)


def _overwrite(found: Found, narrowed: Found, chosen: Array) -> Found:
    put = jax.vmap(lambda whole, part, places: whole.at[places].set(part))
    return jax.tree.map(lambda whole, part: put(whole, part, chosen), found, narrowed)


def _take(tree: Any, indices: Array, axes: int) -> Any:
    """Indexes the axis after the first `axes`, which the indices share with every array."""

    def take(array: Array, chosen: Array) -> Array:
        return array[chosen]

    for _ in range(axes):
        take = jax.vmap(take)
    return jax.tree.map(lambda array: take(array, indices), tree)
