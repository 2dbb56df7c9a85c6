"""Many integer sequences in one flat array."""

import collections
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

    @classmethod
    def repeated(cls, values: Sequence[int], where: np.ndarray) -> "Ragged":
        """Returns a sequence for each of `where`: `values` if it is true, or else nothing."""
        return cls(np.tile(np.array(values, np.int32), where.sum()), offsets_of(where * len(values)))

    @classmethod
    def zipped(cls, *parts: "Ragged") -> "Ragged":
        """Joins the first sequence of every part, then the second of every part, and so on."""
        order = np.arange(len(parts) * len(parts[0])).reshape(len(parts), -1).T.ravel()
        return cls.concatenate(parts).take(order).joined(np.full(len(parts[0]), len(parts)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def lengths(self, indices: np.ndarray | None = None) -> np.ndarray:
        return np.diff(self.offsets) if indices is None else self.offsets[indices + 1] - self.offsets[indices]

    def take(self, indices: np.ndarray, skip: np.ndarray | int = 0) -> "Ragged":
        """Returns the sequences at `indices`, each without its first `skip` values."""
        lengths = self.lengths(indices) - skip
        return Ragged(self.values[spans(self.offsets[indices] + skip, lengths)], offsets_of(lengths))

    def joined(self, counts: np.ndarray) -> "Ragged":
        """Joins the first counts[0] sequences into one, then the next counts[1], and so on."""
        return Ragged(self.values, self.offsets[offsets_of(counts)])


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def spans(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """range(start, start + length) for each pair, end to end."""
    offsets = offsets_of(lengths)
    return (starts - offsets[:-1]).repeat(lengths) + np.arange(offsets[-1])


def ranks_among_equals(rising: np.ndarray) -> np.ndarray:
    """Returns [0, 1, 0, 1, 2] for [3, 3, 7, 7, 7]."""
    return np.arange(len(rising)) - rising.searchsorted(rising)


def numbered(texts: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Returns the distinct texts, and each text's place among them."""
    place_of = collections.defaultdict[str, int](itertools.count().__next__)
    places = np.fromiter(map(place_of.__getitem__, texts), np.int64, len(texts))
    return list(place_of), places
