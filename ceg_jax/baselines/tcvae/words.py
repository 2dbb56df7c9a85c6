"""Words without case, split as in the Penn Treebank. Each is written in its commonest spelling."""

import collections
import copy
import re
from collections.abc import Iterable, Sequence
from typing import Self

import tokenizers

from ceg_jax.batching.words import WordTokenizer

_CLITIC = r"(?:n't|'(?:s|re|ve|ll|d|m))\b"
_WORD = re.compile(rf"\w+(?=n't\b)|(?<=\w){_CLITIC}|\w+(?:(?<=\d)[.,:]\d\w*|(?!{_CLITIC})'\w+)*|\S", re.IGNORECASE)
_BEFORE_CLITIC = re.compile(rf" (?={_CLITIC})|(?<=s) (?=' )", re.IGNORECASE)
_FIRST_LETTER = re.compile(r"\w")


class CaselessTokenizer(WordTokenizer):
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__(backend)
        self._ids = {word.lower(): id for word, id in backend.get_vocab().items() if word not in self.SPECIAL_TOKENS}
        self.capitalises = any(word != word.lower() for word in backend.get_vocab())  # an ending's first letter

    def with_capitals(self, capitalises: bool) -> Self:
        changed = copy.copy(self)
        changed.capitalises = capitalises
        return changed

    @staticmethod
    def words(text: str) -> list[str]:
        return _WORD.findall(text.replace("\u2019", "'"))

    @classmethod
    def of(cls, texts: Iterable[str], size: int) -> Self:
        """A sentence's first word has its capital by rule, so its spelling counts only where there is no other."""
        counts, firsts, inside = (collections.Counter[str]() for _ in range(3))
        for words in map(cls.words, texts):
            counts.update(map(str.lower, words))
            firsts.update(words[:1])
            inside.update(words[1:])
        spellings = {word.lower(): word for word, _ in reversed(inside.most_common() + firsts.most_common())}
        return cls.of_words(spellings[word] for word, _ in counts.most_common(size - len(cls.SPECIAL_TOKENS)))

    def id_of_word(self, word: str) -> int:
        return self._ids.get(word.lower(), -1)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        unknown = self.id_of(self.UNKNOWN)
        return [[self._ids.get(word.lower(), unknown) for word in self.words(text)] for text in texts]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        texts = (_BEFORE_CLITIC.sub("", text) for text in super().decode(sequences))
        if not self.capitalises:
            return list(texts)
        return [_FIRST_LETTER.sub(lambda letter: letter[0].upper(), text, count=1) for text in texts]


def start_with_capitals(texts: Iterable[str]) -> bool:
    """Tells whether most of the texts start with a capital."""
    letters = [found[0] for found in map(_FIRST_LETTER.search, texts) if found]
    return sum(map(str.isupper, letters)) >= sum(map(str.islower, letters))
