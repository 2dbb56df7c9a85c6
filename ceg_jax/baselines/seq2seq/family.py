"""Seq2Seq as a family. Two stories share a row of the encoder and of the decoder, so few steps go on padding."""

from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from pydantic import Field
from scipy.optimize import linear_sum_assignment

from ceg_jax.baselines.lstm import DecoderState
from ceg_jax.baselines.seq2seq.model import Memory, Seq2Seq, random_params
from ceg_jax.baselines.word_vectors import VectorFamily
from ceg_jax.batching.batches import Division
from ceg_jax.batching.packing import NOTHING, Labels, Placement, Segments, Tokens
from ceg_jax.batching.pairs import Capacity, PairPacker, Pairs, pooled_capacity, pooled_labels
from ceg_jax.batching.ragged import Ragged
from ceg_jax.nn.loss import Term, token_loss
from ceg_jax.settings import Size
from ceg_jax.storage.tensors import Params

MATCHED_AT_ONCE = 64  # packs: matching takes cubic time
DROPOUT = 0.2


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
        labels = pooled_capacity(endings, self.division.packs_per_micro_batch)
        return contexts.sum(axis=2).max(axis=1, initial=1), endings.sum(axis=2).max(axis=1), labels

    def fill(self, table: np.ndarray, capacity: Capacity) -> Seq2SeqBatch:
        segments, packs = Segments.of_stories(table), self.division.packs_per_micro_batch
        contexts, endings = (part.take(segments.indices) for part in (self.examples.contexts, self.examples.endings))

        def in_rows(part: Ragged, values: np.ndarray, length: int) -> Tokens:
            return Placement.in_one_row(segments, part.lengths(), length).fill(values, len(table), 1)

        following = np.roll(endings.values, -1)
        following[endings.offsets[1:] - 1] = self.examples.end
        placed = in_rows(endings, following, capacity.ending)
        targets = np.where(placed.layout.stories == NOTHING, NOTHING, placed.ids)
        labels = pooled_labels(targets[:, 0], packs, capacity.labels)
        return Seq2SeqBatch(
            in_rows(contexts, contexts.values, capacity.context),
            in_rows(endings, endings.values, capacity.ending),
            labels,
        )


@dataclass(frozen=True, eq=False)
class Seq2SeqFamily(VectorFamily):
    @dataclass(frozen=True)
    class Options:
        vocabulary: Annotated[int, Field(ge=5)] = VectorFamily.VOCABULARY
        word_width: Size = 200
        width: Size = 512
        layers: Size = 2
        word_vectors: str = ""

    PACKER = Seq2SeqPacker
    CPU_DECODING_BATCH = 64

    def init(self, key: Array) -> Params:
        return random_params(key, len(self.tokenizer), self.options.word_width, self.options.width, self.options.layers)

    def loss(self, params: Params, batch: Seq2SeqBatch, key: Array | None) -> dict[str, Term]:
        model = Seq2Seq(params, self.compute, DROPOUT if self.dropout is None else self.dropout, key)
        contexts, endings = jax.tree.map(lambda array: array[:, 0].T, (batch.contexts, batch.endings))
        memory, starts = model.encode(contexts.ids, contexts.layout.stories, endings.layout.stories)
        attended = model.decode(memory, starts, endings.ids, endings.layout.stories)
        logits = model.logits(jax.lax.collapse(attended, 0, 2)[batch.labels.slots])
        return {"ending": token_loss(logits, batch.labels.targets)}

    def start(self, params: Params, contexts: Array) -> tuple[Memory, DecoderState]:
        return Seq2Seq(params, self.compute).encode(contexts.T, jnp.minimum(contexts.T, 0), jnp.zeros(len(contexts)))

    def step(self, params: Params, state: tuple[Memory, DecoderState], tokens: Array) -> tuple[Array, Any]:
        model = Seq2Seq(params, self.compute)
        decoder = model.step(*state, tokens)
        return model.logits(decoder.attended), (state[0], decoder)

    def flops(self, batch: Seq2SeqBatch) -> float:
        width, layers = self.options.width, self.options.layers
        encoder = 4 * width * (self.options.word_width + (2 * layers - 1) * width)
        decoder = encoder + (4 + 1 + 2) * width**2 + width * len(self.tokenizer)
        contexts, endings = (np.count_nonzero(x.layout.stories != NOTHING) for x in (batch.contexts, batch.endings))
        return 6.0 * (encoder * contexts + decoder * endings)
