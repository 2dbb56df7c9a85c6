"""BART's tokenizer: it adds no special tokens, and reads none of BART's own out of users' text."""

import collections
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import tokenizers

from ceg_jax.data.ragged import Ragged
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

BOS, PAD, EOS = 0, 1, 2
SPECIAL_TOKENS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
# The release decodes with transformers 4, which closes these gaps.
_LOOSE_SPACE = re.compile(r" (?=[.?!,]|n't|'m|'s|'ve|'re)")
# Cuts a text before each space that leads a word. BART's pre-tokenizer cuts there too, so no token spans the cut.
_WORD = re.compile(r".[^ ]*(?: (?!\S)[^ ]*)*", re.DOTALL)
_WHOLE_TEXT = re.compile(r".+", re.DOTALL)


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.add_special_tokens([token for token in SPECIAL_TOKENS if backend.token_to_id(token) is not None])
        backend.encode_special_tokens = True  # a literal "</s>" in a story is text
        backend.no_padding()
        backend.no_truncation()
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        self._backend = backend
        added = backend.get_added_tokens_decoder().values()
        self.added = tuple(token.content for token in added if not token.special)
        customised = backend.normalizer is not None or self.added
        self._piece = _WHOLE_TEXT if customised else _WORD

    @classmethod
    def load(cls, folder: Place, *, as_trained: bool = False) -> "Tokenizer":
        """Reads tokenizer.json, or the vocab.json, merges.txt and added_tokens.json of an older BART.

        A saved model's is read `as_trained`: it keeps splitting any token that it split in training.
        """
        try:
            if (folder / "tokenizer.json").exists():
                backend = tokenizers.Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
            else:
                backend = _older_backend(folder)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{folder} needs tokenizer.json, or vocab.json and merges.txt: {error}") from error
        if [backend.token_to_id(token) for token in SPECIAL_TOKENS[:3]] != [BOS, PAD, EOS]:
            raise UserError(f"The tokenizer in {folder} is not BART's: <s>, <pad> and </s> must be 0, 1 and 2.")
        return cls(backend if as_trained else _with_users_tokens_as_words(backend))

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

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        texts = self._backend.decode_batch(sequences, skip_special_tokens=True)
        return [_LOOSE_SPACE.sub("", text.replace(" ' ", "'")).strip() for text in texts]


def _with_users_tokens_as_words(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A token such as [MALE] stands in stories. Left special, it would be split like "</s>" and lost in decoding."""
    added = backend.get_added_tokens_decoder().values()
    if not any(token.special and token.content not in SPECIAL_TOKENS for token in added):
        return backend
    stored = json.loads(backend.to_str())
    for token in stored["added_tokens"]:
        token["special"] = token["content"] in SPECIAL_TOKENS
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
