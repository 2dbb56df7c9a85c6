"""Many integer sequences in one flat array."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Ragged:
    values: np.ndarray
    offsets: np.ndarray  # [sequences + 1]

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> "Ragged":
        values = np.fromiter(itertools.chain.from_iterable(sequences), np.int32)
        return cls(values, offsets_of(np.fromiter(map(len, sequences), np.int64)))

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> "Ragged":
        lengths = np.concatenate([np.diff(part.offsets) for part in parts])
        return cls(np.concatenate([part.values for part in parts]), offsets_of(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def lengths(self, indices: np.ndarray | None = None) -> np.ndarray:
        return np.diff(self.offsets) if indices is None else self.offsets[indices + 1] - self.offsets[indices]

    def take(self, indices: np.ndarray, skip: np.ndarray | int = 0) -> "Ragged":
        """The sequences at `indices`, each without its first `skip` values."""
        lengths = self.lengths(indices) - skip
        return Ragged(self.values[spans(self.offsets[indices] + skip, lengths)], offsets_of(lengths))

    def joined(self, counts: np.ndarray) -> "Ragged":
        """Joins the first counts[0] sequences into one, then the next counts[1], and so on."""
        return Ragged(self.values, self.offsets[offsets_of(counts)])


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """range(start, start + length) for each pair, end to end."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
