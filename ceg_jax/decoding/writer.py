"""What a family's decoding of one batch of stories must offer, and what all of them need for it."""

import itertools
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from flax import struct
from jax import Array

from ceg_jax.batching.ragged import Ragged
from ceg_jax.data.records import Story
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.decoding.search import Strategy

T = TypeVar("T")
TokenLists = list[list[int]]
Scored = tuple[float, int]  # an ending's log-probability, and the tokens that count in it


class Draft(NamedTuple):
    endings: list[str]  # one, or the samples
    events: list[str]
    event_scores: Sequence[float] = ()
    kept_events: Sequence[int] = ()


class Writer(Protocol):
    def write(self, stories: Sequence[Story], ways: Sequence[DecodeOptions]) -> list[list[Draft]]:
        """For each way of decoding, a draft for each story. Only the contexts are read."""

    def test(self, stories: Sequence[Story], ways: Sequence[DecodeOptions]) -> tuple[list[list[Draft]], list[Scored]]:
        """The same drafts, and how likely each story's gold ending is."""

    def likelihoods(self, items: Sequence[tuple[Story, Sequence[str]]]) -> list[list[Scored]]:
        """For each story's candidate endings."""

    def rehearse(self, stories: Sequence[Story]) -> float:
        """Writes to typical lengths, for an estimate. Returns the FLOP that this needs."""


@struct.dataclass
class Written:
    tokens: Array  # [packs, items, most new tokens]
    lengths: Array  # [packs, items]

    def lists(self, items: Any) -> TokenLists:
        """`items` indexes [packs, items]."""
        tokens, lengths = np.asarray(self.tokens)[items], np.asarray(self.lengths)[items]
        return [row[:length] for row, length in zip(tokens.tolist(), lengths.tolist(), strict=True)]


def ending_strategy(options: DecodeOptions, steps: int, end: int) -> Strategy:
    strategy = Strategy(steps, options.beams, options.length_penalty, options.no_repeat_ngram, end=end)
    return replace(strategy, top_p=options.top_p, temperature=options.temperature) if options.samples else strategy


def sampling_seeds(contexts: Ragged, options: DecodeOptions) -> np.ndarray:
    """[stories x samples, 2]. By the story itself, so that its samples do not depend on its place or the devices."""
    digests = [zlib.crc32(contexts[story].tobytes()) for story in range(len(contexts))]
    words = 2 * max(options.samples, 1)
    return np.reshape([np.random.SeedSequence([options.seed, each]).generate_state(words) for each in digests], (-1, 2))


def in_groups(values: Iterable[T], counts: Iterable[int]) -> list[list[T]]:
    remaining = iter(values)
    return [list(itertools.islice(remaining, count)) for count in counts]
