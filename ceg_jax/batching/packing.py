"""Laying sequences end to end in rows, so that little of the work is spent on padding.

A *pack* is the rows of a few stories. Masks keep its sequences and its stories apart, so a story's result does not
depend on its neighbours. Every array has the pack as its first axis, which is the axis that devices share out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import struct

from ceg_jax.batching.ragged import Ragged, ranks_among_equals, spans

Array = Any  # NumPy's on the host, JAX's on a device
NOTHING = -1  # the sequence, story and label of padding


@struct.dataclass
class Layout:
    """Says to which sequence and story each slot belongs. All are [packs, rows, length]."""

    positions: Array  # restart at 0 with each sequence
    segment_ids: Array  # the sequence's number in its pack
    stories: Array  # the story's number in its pack
    bias: Array = None  # added to the logits of whatever attends to the slot as memory


@struct.dataclass
class Tokens:
    ids: Array  # [packs, rows, length]
    layout: Layout


@struct.dataclass
class Labels:
    """Only the labelled slots, so that only they are projected onto the vocabulary. Both are [packs, labels]."""

    slots: Array  # into the pack's rows, flattened
    targets: Array


@dataclass(frozen=True)
class Segments:
    """The sequences to be packed (a *segment* each), in order of pack. All are [sequences]."""

    indices: np.ndarray  # into a Ragged
    packs: np.ndarray
    stories: np.ndarray

    @classmethod
    def of_stories(cls, table: np.ndarray) -> "Segments":
        """Returns one sequence for each story in `table`: [packs, stories a pack], with NOTHING in the gaps."""
        packs, stories = np.nonzero(table != NOTHING)
        return cls(table[packs, stories], packs, stories)

    def expand(self, firsts: np.ndarray, counts: np.ndarray) -> "Segments":
        """Goes from stories to their events, given each story's first event and their number."""
        counts = counts[self.indices]
        return Segments(spans(firsts[self.indices], counts), self.packs.repeat(counts), self.stories.repeat(counts))

    @property
    def numbers(self) -> np.ndarray:
        """Each sequence's number in its pack."""
        return ranks_among_equals(self.packs)


@dataclass(frozen=True)
class Placement:
    """Where each segment starts in its pack's rows, flattened."""

    segments: Segments
    lengths: np.ndarray
    starts: np.ndarray
    row_length: int

    @classmethod
    def in_rows(cls, segments: Segments, lengths: np.ndarray, row_length: int) -> "Placement":
        sizes, starts = lengths.tolist(), list[int]()
        for count in np.bincount(segments.packs).tolist():
            starts += fill_rows(sizes[len(starts) : len(starts) + count], row_length)
        return cls(segments, lengths, np.array(starts, np.int64), row_length)

    @classmethod
    def in_one_row(cls, segments: Segments, lengths: np.ndarray, row_length: int) -> "Placement":
        return cls(segments, lengths, _running_total_in_pack(segments, lengths), row_length)

    @property
    def rows(self) -> int:
        """The rows that the fullest pack needs."""
        return -(-int((self.starts + self.lengths).max(initial=0)) // self.row_length)

    def fill(self, values: np.ndarray, packs: int, rows: int) -> Tokens:
        """Lays out `values`: the segments' tokens, end to end."""
        shape = (packs, rows, self.row_length)
        positions = spans(0, self.lengths)
        slots = (self.segments.packs * (rows * self.row_length) + self.starts).repeat(self.lengths) + positions
        return Tokens(
            ids=_scatter(shape, slots, values, 0),
            layout=Layout(
                positions=_scatter(shape, slots, positions, 0),
                segment_ids=_scatter(shape, slots, self.segments.numbers.repeat(self.lengths), NOTHING),
                stories=_scatter(shape, slots, self.segments.stories.repeat(self.lengths), NOTHING),
            ),
        )

    def labels(self, sequences: Ragged, first_labelled: np.ndarray | int, packs: int, size: int, end: int) -> Labels:
        """Labels each slot from `first_labelled` on with the next token, and a sequence's last with `end`.

        BART's sequences close with `end` already, so it is its own label there, as in the authors' release.
        """
        next_tokens = np.empty_like(sequences.values)
        next_tokens[:-1] = sequences.values[1:]
        next_tokens[sequences.offsets[1:] - 1] = end
        counts = self.lengths - first_labelled
        numbers = spans(0, counts)
        places = (self.segments.packs * size + _running_total_in_pack(self.segments, counts)).repeat(counts) + numbers
        targets = next_tokens[(sequences.offsets[:-1] + first_labelled).repeat(counts) + numbers]
        return Labels(
            slots=_scatter((packs, size), places, (self.starts + first_labelled).repeat(counts) + numbers, 0),
            targets=_scatter((packs, size), places, targets, NOTHING),
        )


def fill_rows(lengths: Sequence[int], row_length: int) -> list[int]:
    """Returns each sequence's start, as row * row_length + column.

    Long ones go first; each row ends on the closest fit.
    """
    waiting: list[list[int]] = [[] for _ in range(row_length + 1)]
    for index, length in enumerate(lengths):
        waiting[length].append(index)
    sizes = sorted(set(lengths), reverse=True)
    starts = [0] * len(lengths)
    row_end = 0
    while sizes:
        row_end += row_length
        gap = row_length
        while sizes and gap >= sizes[-1]:
            size = sizes[0] if gap > 2 * sizes[0] else _next_size(gap, sizes, waiting)
            starts[waiting[size].pop()] = row_end - gap
            gap -= size
            if not waiting[size]:
                sizes.remove(size)
    return starts


def _next_size(gap: int, sizes: list[int], waiting: list[list[int]]) -> int:
    """Returns the longest size that fills the gap, alone or with one more; or else one that leaves room for another."""
    if waiting[gap]:
        return gap
    roomy = 0
    for size in sizes:
        if gap - size >= sizes[-1]:
            if len(waiting[gap - size]) > (gap == 2 * size):
                return size
            roomy = roomy or size
    return roomy or next(size for size in sizes if size <= gap)


def round_up(value: Any, multiple: int) -> Any:
    return -(-value // multiple) * multiple


def _running_total_in_pack(segments: Segments, lengths: np.ndarray) -> np.ndarray:
    before = lengths.cumsum() - lengths
    return before - before[segments.packs.searchsorted(segments.packs)]


def _scatter(shape: tuple[int, ...], slots: np.ndarray, values: np.ndarray, padding: int) -> np.ndarray:
    array = np.full(math.prod(shape), padding, np.int32)
    array[slots] = values
    return array.reshape(shape)
