"""GRF's batch: GPT-2's, with each story's subgraph.

The release takes its triple loss at padding too, so a story is four sequences: its context, one token that stands for
all the context's padding (whose states are equal), its ending, and the ending's padding.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import struct

from ceg_jax.baselines.gpt2.family import Gpt2Batch, in_one_row
from ceg_jax.baselines.grf.subgraphs import Subgraph
from ceg_jax.batching.batches import MAX_STORIES_PER_PACK, Division
from ceg_jax.batching.packing import NOTHING, Array, round_up
from ceg_jax.batching.pairs import Capacity, PairPacker, Pairs, padded
from ceg_jax.batching.ragged import Ragged, offsets_of

PADDED_CONTEXT, PADDED_ENDING = 64, 32
CONTEXT, CONTEXT_PADDING, ENDING, ENDING_PADDING = KINDS = range(4)


@dataclass(frozen=True)
class GroundedPairs(Pairs):
    subgraphs: Subgraph
    pad: int


class GrfBatch(struct.PyTreeNode):
    """But for `text`, all start with [packs, stories a pack]."""

    text: Gpt2Batch
    subgraphs: Subgraph
    slots: Array  # [..., window]: the story's own, in its pack's row
    repeats: Array  # [..., window]: how many of the release's positions each stands for
    endings: Array  # [..., steps]: the ending's places in the window


def tokens_of(contexts: np.ndarray, endings: np.ndarray) -> np.ndarray:
    """Counts the tokens that stories of these lengths take in a row."""
    return np.where(endings, contexts + 1 + np.maximum(endings, PADDED_ENDING), 0)


class GrfPacker(PairPacker):
    """`Capacity.ending` is the window."""

    STORIES_PER_PACK = MAX_STORIES_PER_PACK

    def __init__(self, examples: GroundedPairs, division: Division) -> None:
        super().__init__(examples, division, tokens_of(examples.contexts.lengths(), examples.endings.lengths()))
        self._nodes = round_up(int(examples.subgraphs.tokens.lengths().max(initial=1)), 8)
        self._steps = round_up(int(examples.endings.lengths().max()), 4)

    def needs(self, contexts: np.ndarray, endings: np.ndarray) -> tuple[Any, Any, Any]:
        whole = tokens_of(contexts, endings)
        row, window = (round_up(lengths, 8) for lengths in (whole.sum(axis=2).max(axis=1), whole.max(axis=(1, 2))))
        return row, window, round_up(endings.sum(axis=2).max(axis=1), 4)

    def fill(self, table: np.ndarray, capacity: Capacity) -> GrfBatch:
        examples, chosen = self.examples, table[table != NOTHING]
        contexts, endings = examples.contexts.take(chosen), examples.endings.take(chosen)

        def padding(lengths: np.ndarray) -> Ragged:
            return Ragged(np.full(lengths.sum(), examples.pad, np.int32), offsets_of(lengths))

        after_ending = padding(np.maximum(PADDED_ENDING - endings.lengths(), 0))
        text = in_one_row(
            table, [contexts, padding(np.ones_like(chosen)), endings, after_ending], ENDING, capacity, examples.end
        )
        own = text.tokens.layout.stories == np.arange(table.shape[1])[:, None]
        slots = np.argsort(~own, axis=-1, kind="stable")[..., : capacity.ending]
        lengths = self._lengths[0][table][..., None]
        repeats = np.where(np.arange(capacity.ending) == lengths, np.maximum(PADDED_CONTEXT - lengths, 0), 1)
        steps = min(self._steps, capacity.labels)  # so that one long ending slows only its own step
        return GrfBatch(
            text=text,
            subgraphs=Subgraph(*(padded(part, table, self._nodes) for part in examples.subgraphs)),
            slots=slots.astype(np.int32),
            repeats=(repeats * np.take_along_axis(own, slots, axis=-1)).astype(np.float32),
            endings=np.minimum(lengths + 1 + np.arange(steps), capacity.ending - 1).astype(np.int32),
        )
