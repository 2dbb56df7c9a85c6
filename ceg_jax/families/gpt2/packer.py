"""GPT-2's batch: a few stories end to end in one row, each a context and then an ending."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import struct

from ceg_jax.batching.batches import MAX_STORIES_PER_PACK
from ceg_jax.batching.packing import NOTHING, Labels, Members, Placement, Tokens, round_up
from ceg_jax.batching.pairs import PairPacker, Room
from ceg_jax.batching.ragged import Ragged


class Gpt2Batch(struct.PyTreeNode):
    tokens: Tokens  # contexts are the even sequences, and endings the odd
    labels: Labels


class Gpt2Packer(PairPacker):
    STORIES_PER_PACK = MAX_STORIES_PER_PACK

    def needs(self, contexts: np.ndarray, endings: np.ndarray) -> tuple[Any, Any, Any]:
        return (
            round_up((contexts + endings).sum(axis=2).max(axis=1), 8),
            0,
            round_up(endings.sum(axis=2).max(axis=1), 4),
        )

    def fill(self, table: np.ndarray, room: Room) -> Gpt2Batch:
        chosen = table[table != NOTHING]
        parts = [part.take(chosen) for part in (self.examples.contexts, self.examples.endings)]
        return in_one_row(table, parts, 1, room, self.examples.end)


def in_one_row(table: np.ndarray, parts: Sequence[Ragged], labelled: int, room: Room, end: int) -> Gpt2Batch:
    """Each part has a sequence for each story in `table`, and a story's follow one another. One part is labelled."""
    stories, count = Members.of_stories(table), len(parts)
    in_turn = np.arange(count * len(parts[0])).reshape(count, -1).T.ravel()
    sequences = Ragged.concatenate(parts).take(in_turn)
    members = Members(in_turn, stories.packs.repeat(count), stories.stories.repeat(count))
    placement = Placement.in_one_row(members, sequences.lengths(), room.context)
    unlabelled = np.where(np.arange(len(in_turn)) % count == labelled, 0, sequences.lengths())
    return Gpt2Batch(
        placement.fill(sequences.values, len(table), 1),
        placement.labels(sequences, unlabelled, len(table), room.labels, end),
    )
