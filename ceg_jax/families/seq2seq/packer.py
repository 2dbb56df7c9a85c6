"""Seq2Seq's batch. Two stories share a row of the encoder and one of the decoder, so that few steps go on padding."""

from typing import Any

import numpy as np
from flax import struct
from scipy.optimize import linear_sum_assignment

from ceg_jax.batching.batches import Division
from ceg_jax.batching.packing import NOTHING, Labels, Members, Placement, Tokens
from ceg_jax.batching.pairs import PairPacker, Pairs, Room, pooled_labels, pooled_room
from ceg_jax.batching.ragged import Ragged

MATCHED_AT_ONCE = 64  # packs: matching takes cubic time


class Seq2SeqBatch(struct.PyTreeNode):
    contexts: Tokens  # one row a pack
    endings: Tokens
    labels: Labels  # pooled


class Seq2SeqPacker(PairPacker):
    STORIES_PER_PACK = 2

    def __init__(self, examples: Pairs, division: Division) -> None:
        super().__init__(examples, division, sizes=examples.contexts.lengths())

    def deal(self, stories: np.ndarray) -> np.ndarray:
        """Chooses partners so that the rows' lengths vary least, in the encoder and the decoder together."""
        tables, lengths = super().deal(stories), np.stack(self._lengths, axis=1)
        groups = -(-self.division.packs // MATCHED_AT_ONCE) if self.division.stories_per_pack == 2 else 0
        for pairs in (table[first::groups] for table in tables for first in range(groups)):
            pairs[:, 1] = pairs[linear_sum_assignment(lengths[pairs[:, 0]] @ lengths[pairs[:, 1]].T)[1], 1]
        return tables

    def needs(self, contexts: np.ndarray, endings: np.ndarray) -> tuple[Any, Any, Any]:
        labels = pooled_room(endings, self.division.packs_per_micro_batch)
        return contexts.sum(axis=2).max(axis=1, initial=1), endings.sum(axis=2).max(axis=1), labels

    def fill(self, table: np.ndarray, room: Room) -> Seq2SeqBatch:
        members, packs = Members.of_stories(table), self.division.packs_per_micro_batch
        contexts, endings = (part.take(members.indices) for part in (self.examples.contexts, self.examples.endings))

        def in_rows(part: Ragged, values: np.ndarray, length: int) -> Tokens:
            return Placement.in_one_row(members, part.lengths(), length).fill(values, len(table), 1)

        following = np.roll(endings.values, -1)
        following[endings.offsets[1:] - 1] = self.examples.end
        placed = in_rows(endings, following, room.ending)
        targets = np.where(placed.layout.stories == NOTHING, NOTHING, placed.ids)
        labels = pooled_labels(targets[:, 0], packs, room.labels)
        return Seq2SeqBatch(
            in_rows(contexts, contexts.values, room.context), in_rows(endings, endings.values, room.ending), labels
        )
