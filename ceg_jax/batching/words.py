"""A vocabulary of whole, cased words. Punctuation is split off, and contractions and numbers stay whole."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Self

import tokenizers

from ceg_jax.batching.tokens import Tokenizer
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

_WORD = r"\w+(?:(?:['\u2019]|(?<=\d)[.,:](?=\d))\w+)*|\S"
_GAP = re.compile(r" (?=[.,!?;:%)])|(?<=[($]) |(?<=\w) (?=- \w)|(?<=\w -) (?=\w)")
_LOOSE_CLITIC = re.compile(r"(?<=\w) ' (?=(?:s|re|ve|ll|d|m)\b)")  # from stories that have "tom 's"
_QUOTED = re.compile(r'" (.*?) "')


class WordTokenizer(Tokenizer):
    # Brackets are split off users' text, so it never holds these.
    PAD, UNKNOWN, START, END = SPECIAL_TOKENS = ("<pad>", "<unk>", "<s>", "</s>")

    @staticmethod
    def words(text: str) -> list[str]:
        return re.findall(_WORD, text)

    @classmethod
    def of(cls, texts: Iterable[str], size: int) -> Self:
        """Returns the special tokens and the commonest words, `size` in all at most."""
        counts = collections.Counter(word for text in texts for word in cls.words(text))
        return cls.of_words(word for word, _ in counts.most_common(size - len(cls.SPECIAL_TOKENS)))

    @classmethod
    def of_words(cls, words: Iterable[str]) -> Self:
        ids = {word: id for id, word in enumerate([*cls.SPECIAL_TOKENS, *words])}
        return cls(tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, cls.UNKNOWN)))

    @classmethod
    def load(cls, folder: Place) -> Self:
        try:
            return cls(tokenizers.Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes()))
        except (OSError, ValueError) as error:
            raise UserError(f"{folder / 'tokenizer.json'} is missing or damaged: {error}") from error

    def id_of_word(self, word: str) -> int:
        """Returns -1 if it is not one of the vocabulary's words."""
        return -1 if word in self.SPECIAL_TOKENS else self.id_of(word)

    @property
    def never_written(self) -> tuple[int, ...]:
        return *super().never_written, self.id_of(self.UNKNOWN)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        words = list(map(self.words, texts))
        return [encoding.ids for encoding in self._backend.encode_batch_fast(words, is_pretokenized=True)]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        spaced = self._backend.decode_batch([[id for id in ids if id >= len(self.SPECIAL_TOKENS)] for ids in sequences])
        return [_GAP.sub("", _QUOTED.sub(r'"\1"', _LOOSE_CLITIC.sub("'", text))) for text in spaced]
