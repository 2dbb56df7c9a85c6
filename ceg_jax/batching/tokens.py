"""Tokenizers. They add no special tokens, and read none of their own out of users' text."""

import functools
import itertools
import json
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import tokenizers

from ceg_jax import storage
from ceg_jax.batching.ragged import Ragged, numbered
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

# Cuts a text before each space that leads a word. Every pre-tokenizer cuts there too, so no token spans the cut.
_WORD = re.compile(r".[^ ]*(?: (?!\S)[^ ]*)*", re.DOTALL)

DECLARATIONS = ("special_tokens_map.json", "tokenizer_config.json")  # what transformers reads beside the vocabulary
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")


class Tokenizer(ABC):
    """`start` opens an ending, and `end` closes it."""

    START: ClassVar[str]
    END: ClassVar[str]
    PAD: ClassVar[str]

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self.splits_at_words = True  # whether a text's tokens are those of its words, each with the space that leads it
        self._tokens_of_word = dict[str, list[int]]()
        self.start, self.end, self.pad = map(self.id_of, (self.START, self.END, self.PAD))

    def id_of(self, token: str) -> int:
        """Returns -1 if there is no such token."""
        id = self._backend.token_to_id(token)
        return -1 if id is None else id

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    @functools.cached_property
    def largest_id(self) -> int:
        return max(self.vocabulary().values())

    @functools.cached_property
    def checksum(self) -> int:
        return zlib.crc32(json.dumps(self.vocabulary(), sort_keys=True).encode())

    @property
    def never_written(self) -> tuple[int, ...]:
        return self.start, self.pad

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self._backend.to_str(), encoding="utf-8")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_flat(self, texts: Iterable[str]) -> Ragged:
        """Returns the tokens that `encode` gives, several times sooner: each distinct word is tokenised once."""
        if not self.splits_at_words:
            return Ragged.of(self.encode(list(texts)))
        by_text = list(map(_WORD.findall, texts))
        words, places = numbered(list(itertools.chain.from_iterable(by_text)))
        new = [word for word in words if word not in self._tokens_of_word]
        self._tokens_of_word.update(zip(new, self.encode(new), strict=True))
        tokens = Ragged.of([self._tokens_of_word[word] for word in words])
        return tokens.take(places).joined(np.fromiter(map(len, by_text), np.int64))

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
        self.adds_prefix_space = getattr(backend.pre_tokenizer, "add_prefix_space", False)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=self.adds_prefix_space)
        backend.decoder = tokenizers.decoders.ByteLevel()
        super().__init__(backend)
        added = backend.get_added_tokens_decoder().values()
        self.added = tuple(token.content for token in added if not token.special)
        self.has_a_byte_in_each_token = backend.normalizer is None and not (self.added and self.adds_prefix_space)
        self.splits_at_words = backend.normalizer is None and not self.added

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
        return cls(backend if as_trained else _as_declared(backend, folder, cls.SPECIAL_TOKENS))

    @property
    def never_written(self) -> tuple[int, ...]:
        added = self._backend.get_added_tokens_decoder()
        return tuple(sorted(id for id, token in added.items() if token.special and id != self.end))

    def rules(self) -> list[Any]:
        """Returns all that decides a text's tokens, however the library's version spells it."""
        stored = json.loads(self._backend.to_str())
        merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in stored["model"]["merges"]]
        return [self.checksum, merges, sorted(self.added), stored["normalizer"], self.adds_prefix_space]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [text.strip() for text in self._backend.decode_batch(sequences, skip_special_tokens=True)]


def _as_declared(backend: tokenizers.Tokenizer, folder: Place, special: tuple[str, ...]) -> tokenizers.Tokenizer:
    """Applies what the folder's other files say of the tokenizer.

    An added token stays special only if it has a role, as padding. One such as [MALE] stands in stories. Left special,
    it would be split like "</s>" and lost in decoding.
    """
    declared = _declarations(folder)
    stored = json.loads(backend.to_str())
    model, splitting = stored["model"], stored["pre_tokenizer"] or {"type": "ByteLevel"}
    is_plain = model["type"] == "BPE" and not (model["continuing_subword_prefix"] or model["end_of_word_suffix"])
    has_bytes = is_plain and "\u0120" in model["vocab"]  # its spelling of a space
    if not (has_bytes and splitting["type"] == "ByteLevel" and splitting.get("use_regex", True)):
        raise UserError(f"The tokenizer in {folder} is not byte-level BPE that splits words as BART's and GPT-2's do.")
    model["dropout"] = None

    roles = [declared.get(role) for role in _ROLES] + [(stored["padding"] or {}).get("pad_token")]
    with_role = [*special, *(token.get("content") if isinstance(token, dict) else token for token in roles)]
    for token in stored["added_tokens"]:
        token["special"] = token["content"] in with_role
    backend = tokenizers.Tokenizer.from_str(json.dumps(stored))

    # transformers' classes for BART and GPT-2 overrule tokenizer.json here, and only its generic class does not.
    is_generic = declared.get("tokenizer_class") in ("TokenizersBackend", "PreTrainedTokenizerFast")
    adds_space = splitting.get("add_prefix_space") if is_generic else declared.get("add_prefix_space")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=bool(adds_space))
    return backend


def _declarations(folder: Place) -> dict[str, Any]:
    declared: dict[str, Any] = {}
    for path in filter(storage.exists, (folder / name for name in DECLARATIONS)):
        if not isinstance(stored := storage.read_json(path), dict):
            raise UserError(f"{path} is damaged: it must hold an object.")
        declared |= {key: value for key, value in stored.items() if value is not None}
    return declared


def _older_backend(folder: Place) -> tokenizers.Tokenizer:
    vocabulary = json.loads((folder / "vocab.json").read_bytes())
    lines = (folder / "merges.txt").read_bytes().decode().splitlines()
    pairs = (line.split(" ") for line in lines if line and not line.startswith("#version"))
    merges = [(left, right) for left, right in pairs]
    listing = folder / "added_tokens.json"
    added = json.loads(listing.read_bytes()) if listing.exists() else {}
    added |= {token["content"]: int(id) for id, token in _declarations(folder).get("added_tokens_decoder", {}).items()}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary | added, merges))
    backend.add_special_tokens(list(added))
    return backend
