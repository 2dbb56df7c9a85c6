"""GPT-2's batch: a few stories end to end in one row, each a context and then an ending."""

from typing import Any

import numpy as np
from flax import struct

from ceg_jax.batching.batches import MAX_STORIES_PER_PACK
from ceg_jax.batching.packing import Labels, Members, Placement, Tokens, round_up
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
        stories = Members.of_stories(table)
        contexts, endings = (part.take(stories.indices) for part in (self.examples.contexts, self.examples.endings))
        in_turn = np.arange(2 * len(contexts)).reshape(2, -1).T.ravel()
        sequences = Ragged.concatenate([contexts, endings]).take(in_turn)
        members = Members(in_turn, stories.packs.repeat(2), stories.stories.repeat(2))
        placement = Placement.in_one_row(members, sequences.lengths(), room.context)
        unlabelled = np.where(in_turn < len(contexts), sequences.lengths(), 0)
        return Gpt2Batch(
            placement.fill(sequences.values, len(table), 1),
            placement.labels(sequences, unlabelled, len(table), room.labels, self.examples.end),
        )
