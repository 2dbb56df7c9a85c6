"""BART's tokenizer."""

import copy
import re
from collections.abc import Sequence
from typing import Self

from ceg_jax.batching.tokens import ByteTokenizer
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

BOS, PAD, EOS = 0, 1, 2
# The release decodes with transformers 4, which closes these gaps.
_LOOSE_SPACE = re.compile(r" (?=[.?!,]|n't|'m|'s|'ve|'re)")


class BartTokenizer(ByteTokenizer):
    START, PAD, END = "<s>", "<pad>", "</s>"
    SPECIAL_TOKENS = (START, PAD, END, "<unk>", "<mask>")

    release_tokens = False  # whether a context lacks its <s>, and decoded text is cleaned up, as in the release

    def with_release_tokens(self, release_tokens: bool) -> Self:
        changed = copy.copy(self)
        changed.release_tokens = release_tokens
        return changed

    @classmethod
    def load(cls, folder: Place, *, as_trained: bool = False) -> Self:
        tokenizer = super().load(folder, as_trained=as_trained)
        if (tokenizer.start, tokenizer.pad, tokenizer.end) != (BOS, PAD, EOS):
            raise UserError(f"The tokenizer in {folder} is not BART's: <s>, <pad> and </s> must be 0, 1 and 2.")
        return tokenizer

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        if not self.release_tokens:
            return super().decode(sequences)
        texts = self._backend.decode_batch(sequences, skip_special_tokens=True)
        return [_LOOSE_SPACE.sub("", text.replace(" ' ", "'")).strip() for text in texts]
