"""Seq2Seq as a family."""

from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from ceg_jax.batching.packing import NOTHING
from ceg_jax.families.seq2seq.model import Memory, Seq2Seq, random_params
from ceg_jax.families.seq2seq.packer import Seq2SeqBatch, Seq2SeqPacker
from ceg_jax.families.with_vectors import VectorFamily
from ceg_jax.nn.input_feeding import DecoderState
from ceg_jax.nn.loss import Term, token_loss
from ceg_jax.nn.tensors import Params
from ceg_jax.settings import Size

DROPOUT = 0.2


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


FAMILY = Seq2SeqFamily
