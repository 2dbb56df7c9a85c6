"""Choosing the few array shapes that a run compiles for, from the lengths in its data."""

import itertools
from typing import NamedTuple

import numpy as np

from ceg_jax.data.packing import round_up

MIN_ROW_LENGTH = 96
EXPECTED_FILL = 0.985  # of a row; a step that packs worse moves up a shape
USUAL = 0.995  # steps beyond this quantile, on any axis, are outliers
STEPS_PER_SHAPE = 32  # a shape must earn its compilation
MAX_USUAL_SHAPES = 3


class Demand(NamedTuple):
    """What the fullest pack of each step holds. All are [steps]."""

    event_tokens: np.ndarray
    event_labels: np.ndarray
    context_tokens: np.ndarray
    ending_tokens: np.ndarray
    longest_event: np.ndarray
    events: np.ndarray


class Shape(NamedTuple):
    """The size of one pack, on every ragged axis."""

    event_rows: int
    event_labels: int
    context_tokens: int
    ending_tokens: int
    text_rows: int
    row_length: int

    def holds(self, other: "Shape") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


def choose_shapes(demand: Demand, with_text: bool) -> list[Shape]:
    """Up to three shapes for the usual steps, smallest first, then one that holds every outlier."""
    row_length = row_length_for(np.quantile(demand.longest_event, USUAL, method="higher"))
    needs = _needs(demand, row_length, EXPECTED_FILL, with_text)
    usual = needs[(needs <= np.quantile(needs, USUAL, axis=0, method="higher")).all(axis=1)]
    count = min(MAX_USUAL_SHAPES, len(needs) // STEPS_PER_SHAPE)

    shapes = []
    if count:
        cost = usual[:, 0] if usual[:, 0].any() else usual[:, 2]
        for ceiling in _cheapest_ceilings(cost, count):
            # The other axes are cheap, so they are given room for nearly every step of this size.
            size = np.quantile(usual[cost <= ceiling], 0.99, axis=0, method="higher")
            size[0] = usual[cost <= ceiling, 0].max()
            shapes.append(Shape(*size.tolist()))

    longest_row = max(row_length, row_length_for(demand.longest_event.max()))
    largest = _needs(demand, longest_row, EXPECTED_FILL - 0.02, with_text).max(axis=0)
    return list(dict.fromkeys([*shapes, Shape(*largest.tolist())]))


def row_length_for(longest: int) -> int:
    return int(round_up(max(MIN_ROW_LENGTH, longest), 32))


def _needs(demand: Demand, row_length: int, fill: float, with_text: bool) -> np.ndarray:
    """[steps, Shape's axes]"""
    text_tokens = (demand.event_labels - demand.events // 2) * with_text
    return np.stack(
        [
            np.ceil(demand.event_tokens / (row_length * fill)),
            round_up(demand.event_labels, 32),
            round_up(demand.context_tokens, 16),
            round_up(demand.ending_tokens, 16),
            np.ceil(text_tokens / (row_length * fill)),
            np.maximum(row_length, round_up(demand.longest_event, 32)),
        ],
        axis=1,
    ).astype(np.int64)


def _cheapest_ceilings(costs: np.ndarray, count: int) -> tuple[int, ...]:
    """The `count` sizes that waste least when each cost is rounded up to one of them."""
    candidates = np.unique(np.quantile(costs, np.linspace(0, 1, 41), method="higher")).tolist()
    below = {ceiling: int((costs <= ceiling).sum()) for ceiling in candidates}

    def total(ceilings: tuple[int, ...]) -> int:
        return int(np.dot(ceilings, np.diff([0, *(below[ceiling] for ceiling in ceilings)])))

    lower = itertools.combinations(candidates[:-1], min(count, len(candidates)) - 1)
    return min(((*ceilings, candidates[-1]) for ceilings in lower), key=total)
