"""Seq2Seq's batch. A long and a short context share a row, so that the encoder spends few steps on padding."""

from typing import Any

import numpy as np
from flax import struct

from ceg_jax.batching.batches import Division
from ceg_jax.batching.packing import NOTHING, Array, Labels, Members, Placement
from ceg_jax.batching.pairs import PairPacker, Pairs, Room, padded, targets_of


class Seq2SeqBatch(struct.PyTreeNode):
    contexts: Array  # [packs, length]
    stories: Array  # [packs, length]: whose each slot is, or NOTHING
    endings: Array  # [packs, stories a pack, steps]
    labels: Labels  # pooled over a micro-batch: a slot indexes its [steps, packs, stories a pack]


class Seq2SeqPacker(PairPacker):
    STORIES_PER_PACK = 2

    def __init__(self, examples: Pairs, division: Division) -> None:
        super().__init__(examples, division, sizes=examples.contexts.lengths())

    def needs(self, contexts: np.ndarray, endings: np.ndarray) -> tuple[Any, Any, Any]:
        packs = self.division.packs_per_micro_batch
        labels = endings.sum(axis=2).reshape(len(endings), -1, packs).sum(axis=2).max(axis=1)
        return contexts.sum(axis=2).max(axis=1, initial=1), endings.max(axis=(1, 2)), -(-labels // packs)

    def fill(self, table: np.ndarray, room: Room) -> Seq2SeqBatch:
        members, packs = Members.of_stories(table), self.division.packs_per_micro_batch
        chosen = self.examples.contexts.take(members.indices)
        contexts = Placement.in_one_row(members, chosen.lengths(), room.context).fill(chosen.values, len(table), 1)
        endings = padded(self.examples.endings, table, room.ending)
        by_step = targets_of(endings, self.examples.end).reshape(len(table) // packs, -1, room.ending).swapaxes(1, 2)
        targets = by_step.reshape(len(by_step), -1)
        slots = np.argsort(targets == NOTHING, axis=1, kind="stable")[:, : packs * room.labels].astype(np.int32)
        labels = Labels(*(array.reshape(len(table), -1) for array in (slots, np.take_along_axis(targets, slots, 1))))
        return Seq2SeqBatch(contexts.ids[:, 0], contexts.layout.stories[:, 0], endings, labels)
