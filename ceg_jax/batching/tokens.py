"""Tokenizers. They add no special tokens, and read none of their own out of users' text."""

import collections
import functools
import itertools
import json
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import tokenizers

from ceg_jax.batching.ragged import Ragged
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

# Cuts a text before each space that leads a word. Every pre-tokenizer cuts there too, so no token spans the cut.
_WORD = re.compile(r".[^ ]*(?: (?!\S)[^ ]*)*", re.DOTALL)
_WHOLE_TEXT = re.compile(r".+", re.DOTALL)


class Tokenizer(ABC):
    """`start` opens an ending, and `end` closes it."""

    START: ClassVar[str]
    END: ClassVar[str]
    PAD: ClassVar[str]

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._piece = backend, _WORD
        self.start, self.end, self.pad = map(self.id_of, (self.START, self.END, self.PAD))

    def id_of(self, token: str) -> int:
        """-1 if there is no such token."""
        id = self._backend.token_to_id(token)
        return -1 if id is None else id

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    @functools.cached_property
    def checksum(self) -> int:
        return zlib.crc32(json.dumps(self._backend.get_vocab(), sort_keys=True).encode())

    @property
    def never_written(self) -> tuple[int, ...]:
        return self.start, self.pad

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self._backend.to_str(), encoding="utf-8")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_flat(self, texts: Iterable[str]) -> Ragged:
        """The tokens that `encode` gives, several times sooner: each distinct word is tokenised once."""
        number_of = collections.defaultdict[str, int](itertools.count().__next__)
        numbers, counts = list[int](), list[int]()
        for words in map(self._piece.findall, texts):
            numbers += map(number_of.__getitem__, words)
            counts.append(len(words))
        tokens = Ragged.of(self.encode(list(number_of)))
        return tokens.take(np.array(numbers, np.int64)).joined(np.array(counts, np.int64))

    def token(self, id: int) -> str:
        return self._backend.decode([id], skip_special_tokens=False)

    @abstractmethod
    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]: ...


class ByteTokenizer(Tokenizer):
    """The byte-level BPE of BART and GPT-2."""

    SPECIAL_TOKENS: ClassVar[tuple[str, ...]]

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.add_special_tokens([token for token in self.SPECIAL_TOKENS if backend.token_to_id(token) is not None])
        backend.encode_special_tokens = True  # a literal "</s>" in a story is text
        backend.no_padding()
        backend.no_truncation()
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        super().__init__(backend)
        added = backend.get_added_tokens_decoder().values()
        self.added = tuple(token.content for token in added if not token.special)
        if backend.normalizer is not None or self.added:
            self._piece = _WHOLE_TEXT

    @classmethod
    def load(cls, folder: Place, *, as_trained: bool = False) -> Self:
        """Reads tokenizer.json, or the vocab.json, merges.txt and added_tokens.json of an older model.

        A saved model's is read `as_trained`: it keeps splitting any token that it split in training.
        """
        try:
            if (folder / "tokenizer.json").exists():
                backend = tokenizers.Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
            else:
                backend = _older_backend(folder)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{folder} needs tokenizer.json, or vocab.json and merges.txt: {error}") from error
        return cls(backend if as_trained else _with_users_tokens_as_words(backend, cls.SPECIAL_TOKENS))

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [text.strip() for text in self._backend.decode_batch(sequences, skip_special_tokens=True)]


def _with_users_tokens_as_words(backend: tokenizers.Tokenizer, special: tuple[str, ...]) -> tokenizers.Tokenizer:
    """A token such as [MALE] stands in stories. Left special, it would be split like "</s>" and lost in decoding."""
    added = backend.get_added_tokens_decoder().values()
    if not any(token.special and token.content not in special for token in added):
        return backend
    stored = json.loads(backend.to_str())
    for token in stored["added_tokens"]:
        token["special"] = token["content"] in special
    return tokenizers.Tokenizer.from_str(json.dumps(stored))


def _older_backend(folder: Place) -> tokenizers.Tokenizer:
    vocabulary = json.loads((folder / "vocab.json").read_bytes())
    lines = (folder / "merges.txt").read_bytes().decode().splitlines()
    pairs = (line.split(" ") for line in lines if line and not line.startswith("#version"))
    merges = [(left, right) for left, right in pairs]
    listing = folder / "added_tokens.json"
    added = json.loads(listing.read_bytes()) if listing.exists() else {}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary | added, merges))
    backend.add_special_tokens(list(added))
    return backend
