"""Families of whole words whose `embedding` may start from word vectors."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ceg_jax import storage
from ceg_jax.baselines.simple import SimpleFamily
from ceg_jax.batching.words import WordTokenizer
from ceg_jax.data.fingerprints import file_fingerprint
from ceg_jax.data.word_vectors import read_word_vectors
from ceg_jax.errors import UserError
from ceg_jax.storage.tensors import Params

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class VectorFamily(SimpleFamily):
    """Its options have `word_vectors` and `word_width`."""

    OTHER_WORDS_START_AT_ZERO: ClassVar[bool] = True

    tokenizer: WordTokenizer

    def check_start(self) -> None:
        if self.options.word_vectors:
            next(self._vectors(lambda _: True))  # a wrong file shows now, and is parsed whole only at the first step

    def initial_params(self, seed: int) -> Params:
        params = super().initial_params(seed)
        if not self.options.word_vectors:
            return params
        found = self._starting_vectors()
        if not found:
            raise UserError(f"{self.options.word_vectors} has none of the training stories' words.")
        log.info("%d of %d words start from %s.", len(found), len(self.tokenizer), self.options.word_vectors)
        table = np.zeros_like(params["embedding"]) if self.OTHER_WORDS_START_AT_ZERO else np.array(params["embedding"])
        table[list(found)] = list(found.values())
        return params | {"embedding": table}

    def starting_points(self) -> dict[str, Callable[[], str]]:
        name = self.options.word_vectors
        return {"model.word_vectors": lambda: file_fingerprint(storage.locate(name))} if name else {}

    def _starting_vectors(self) -> dict[int, np.ndarray]:
        """Returns vectors by id.

        A word takes its own spelling's vector, or else its lower-case form's, or else another case's.
        """
        ids = {word: id for word, id in self.tokenizer.vocabulary().items() if self.tokenizer.id_of_word(word) >= 0}
        spellings: dict[str, dict[str, np.ndarray]] = {_plain(word): {} for word in ids}
        for word, vector in self._vectors(lambda word: _plain(word) in spellings):
            spellings[_plain(word)].setdefault(word, vector)  # a file lists its commonest spellings first
        return {
            id: next(own[spelling] for spelling in (word, _plain(word), *own) if spelling in own)
            for word, id in ids.items()
            if (own := spellings[_plain(word)])
        }

    def _vectors(self, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, np.ndarray]]:
        return read_word_vectors(self.options.word_vectors, self.options.word_width, is_wanted)


def _plain(word: str) -> str:
    return word.lower().replace("\u2019", "'")
