"""T-CVAE's batch: a story a row, each sentence between a start and an end token, and one of them the target."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from flax import struct

from ceg_jax.batching.batches import Division
from ceg_jax.batching.packing import NOTHING, Array, Labels, round_up
from ceg_jax.batching.pairs import PairPacker, Pairs, Room, padded, pooled_labels
from ceg_jax.batching.ragged import Ragged


class TcvaeBatch(struct.PyTreeNode):
    ids: Array  # [stories, length]
    is_target: Array  # the same
    is_ending: Array  # [stories]: whether the target is
    labels: Labels
    seeds: Array | None  # [stories, 2], for the latent at a step of a run


class TcvaePacker(PairPacker):
    """The target is the ending, except at a step of a run."""

    STORIES_PER_PACK = 1

    def __init__(self, examples: Pairs, division: Division) -> None:
        closing = Ragged.repeated([examples.end], np.ones(len(examples), bool))
        self._stories = Ragged.zipped(examples.contexts, examples.endings, closing)
        self._step: tuple[int, ...] = ()
        super().__init__(examples, division)

    def at_step(self, seed: int, step: int) -> Self:
        packer = copy.copy(self)
        packer._step = seed, step
        return packer

    def measures(self) -> Sequence[np.ndarray]:
        ends = np.flatnonzero(self._stories.values == self.examples.end) + 1
        firsts = ends.searchsorted(self._stories.offsets[:-1], "right")
        return self._stories.lengths(), np.maximum.reduceat(np.diff(ends, prepend=0), firsts) - 1

    def needs(self, stories: np.ndarray, longest: np.ndarray) -> tuple[Any, Any, Any]:
        return round_up(stories.max(axis=(1, 2)), 4), 0, round_up(longest.max(axis=(1, 2)), 4)

    def fill(self, table: np.ndarray, room: Room) -> TcvaeBatch:
        ids, seeds = padded(self._stories, table[:, 0], room.context), None
        closes = ids == self.examples.end
        counts = closes.sum(axis=1)
        targets = counts - 1
        if self._step:
            draws = np.stack([np.random.SeedSequence([*self._step, n + 1]).generate_state(3) for n in table[:, 0]])
            seeds, targets = draws[:, :2], draws[:, 2] % np.maximum(counts, 1)
        is_target = (closes.cumsum(axis=1) - closes == targets[:, None]) & (ids != NOTHING)
        following = np.where(is_target & ~closes, np.roll(ids, -1, axis=1), NOTHING)
        return TcvaeBatch(ids, is_target, targets == counts - 1, pooled_labels(following, 1, room.labels), seeds)
