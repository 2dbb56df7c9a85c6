"""Families of whole words whose `embedding` may start from word vectors."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from ceg_jax.batching.words import WordTokenizer
from ceg_jax.data.word_vectors import read_word_vectors
from ceg_jax.errors import UserError
from ceg_jax.families.base import Inputs
from ceg_jax.families.simple import SimpleFamily
from ceg_jax.nn.tensors import Params
from ceg_jax.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class VectorFamily(SimpleFamily):
    """Its options have `word_vectors` and `word_width`."""

    OTHER_WORDS_START_AT_ZERO: ClassVar[bool] = True

    tokenizer: WordTokenizer

    def informed(self, inputs: Inputs) -> Self:
        if self.options.word_vectors and not inputs.settings.joint.init:
            next(self._vectors(lambda _: True))  # a wrong file shows now, and is read whole only at the first step
        return super().informed(inputs)

    def initial_params(self, settings: Settings, start: Params | None) -> Params:
        params, id_of = super().initial_params(settings, start), self.tokenizer.id_of_word
        if start or not self.options.word_vectors:
            return params
        found = dict[int, np.ndarray]()
        for word, vector in self._vectors(lambda word: id_of(word) >= 0):
            found.setdefault(id_of(word), vector)  # a file lists its commonest spellings first
        if not found:
            raise UserError(f"{self.options.word_vectors} has none of the training stories' words.")
        log.info("%d of %d words start from %s.", len(found), len(self.tokenizer), self.options.word_vectors)
        table = np.zeros_like(params["embedding"]) if self.OTHER_WORDS_START_AT_ZERO else np.array(params["embedding"])
        table[list(found)] = list(found.values())
        return params | {"embedding": table}

    def _vectors(self, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, np.ndarray]]:
        return read_word_vectors(self.options.word_vectors, self.options.word_width, is_wanted)
