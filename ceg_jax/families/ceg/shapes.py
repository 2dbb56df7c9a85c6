"""Choosing the few array shapes that a run compiles for, from the lengths in its data."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ceg_jax.batching.batches import STEPS_PER_SHAPE
from ceg_jax.batching.packing import round_up

MIN_ROW_LENGTH = 96
USUAL = 0.995  # steps beyond this quantile, on any axis, are outliers
MAX_USUAL_SHAPES = 3


class Demand(NamedTuple):
    """What the fullest pack of each step holds. All are [steps]."""

    event_tokens: np.ndarray
    event_labels: np.ndarray
    context_tokens: np.ndarray
    ending_tokens: np.ndarray
    longest_event: np.ndarray


class Shape(NamedTuple):
    """The size of one pack, on every ragged axis."""

    event_rows: int
    event_labels: int
    context_tokens: int
    ending_tokens: int
    text_rows: int
    row_length: int

    def holds(self, other: "Shape") -> bool:
        pairs = zip(self, other, strict=True)
        return self.row_length == other.row_length and all(mine >= theirs for mine, theirs in pairs)

    @property
    def work(self) -> int:
        """Each slot meets a stack of layers, and each label the vocabulary."""
        rows = self.event_rows + self.text_rows
        return rows * self.row_length + self.event_labels + self.context_tokens + self.ending_tokens


def choose_shapes(demand: Demand, rows_of: Callable[[int, int], tuple[int, int]], trials: int) -> list[Shape]:
    """Up to three shapes for the usual steps, smallest first, then one for the outliers.

    Only packing a step tells its rows: `rows_of(step, row_length)` gives those of its events and of their texts. That
    is tried on the first `trials` steps, which are a fair sample, and on as many of the largest.
    """
    other_axes = np.stack(
        [round_up(demand.event_labels, 32), round_up(demand.context_tokens, 16), round_up(demand.ending_tokens, 16)], 1
    )

    def needs(steps: np.ndarray, row_length: int) -> np.ndarray:
        """[steps, Shape's axes]"""
        rows = np.array([rows_of(step, row_length) for step in steps])
        return np.column_stack([rows[:, 0], other_axes[steps], rows[:, 1], np.full(len(steps), row_length)])

    shapes = []
    if count := min(MAX_USUAL_SHAPES, len(other_axes) // STEPS_PER_SHAPE):
        row_length = row_length_for(np.quantile(demand.longest_event, USUAL, method="higher"))
        sample = needs(np.flatnonzero(demand.longest_event <= row_length)[:trials], row_length)
        cost = sample[:, 0] if sample[:, 0].any() else sample[:, 2]
        for ceiling in _cheapest_ceilings(cost[cost <= np.quantile(cost, USUAL, method="higher")], count):
            # The other axes are cheap, so they are given room for nearly every step of this size.
            size = np.quantile(sample[cost <= ceiling], 0.99, axis=0, method="higher")
            size[0] = sample[cost <= ceiling, 0].max()
            shapes.append(Shape(*size.tolist()))

    largest = np.union1d(*(np.argsort(-size)[:trials] for size in (demand.event_tokens, demand.event_labels)))
    size = needs(largest, row_length_for(demand.longest_event.max())).max(axis=0)
    size[1:4] = other_axes.max(axis=0)
    return list(dict.fromkeys([*shapes, Shape(*size.tolist())]))


def row_length_for(longest: int) -> int:
    return int(round_up(max(MIN_ROW_LENGTH, longest), 32))


def _cheapest_ceilings(costs: np.ndarray, count: int) -> tuple[int, ...]:
    """The `count` sizes that waste least when each cost is rounded up to one of them."""
    candidates = np.unique(np.quantile(costs, np.linspace(0, 1, 41), method="higher")).tolist()
    below = {ceiling: int((costs <= ceiling).sum()) for ceiling in candidates}

    def total(ceilings: tuple[int, ...]) -> int:
        return int(np.dot(ceilings, np.diff([0, *(below[ceiling] for ceiling in ceilings)])))

    lower = itertools.combinations(candidates[:-1], min(count, len(candidates)) - 1)
    return min(((*ceilings, candidates[-1]) for ceilings in lower), key=total)
