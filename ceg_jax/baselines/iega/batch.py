"""IE+GA's batch: each sentence in a row of its own, and each word with its triples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from flax import struct

from ceg_jax.batching.packing import Array, Labels, round_up
from ceg_jax.batching.pairs import Capacity, PairPacker, Pairs, padded, pooled_capacity, pooled_labels, targets_of
from ceg_jax.batching.ragged import Ragged


class Sentences(NamedTuple):
    """A sentence closes with the end token. Padding is NOTHING."""

    words: Array  # [..., sentences, length]
    heads: Array  # the same: each word's lemma
    relations: Array  # [..., sentences, length, triples]
    tails: Array


@dataclass(frozen=True)
class LinkedContexts:
    stories: Ragged  # each one's sentences, by number
    words: Ragged  # of each sentence
    heads: Ragged
    triples: np.ndarray  # [vocabulary, triples, 2]: a head's relations and tails

    def laid_out(self, table: np.ndarray, sentences: int, length: int) -> Sentences:
        numbers = padded(self.stories, table, sentences)
        words, heads = (padded(part, numbers, length) for part in (self.words, self.heads))
        triples = self.triples[np.maximum(heads, 0)]  # the padding token heads none
        return Sentences(words, heads, triples[..., 0], triples[..., 1])


@dataclass(frozen=True)
class LinkedPairs(Pairs):
    linked: LinkedContexts


class IegaBatch(struct.PyTreeNode):
    contexts: Sentences
    endings: Array  # [stories, length], closed like the other sentences
    labels: Labels  # pooled; the steps are [the sentences after the first, length]


class IegaPacker(PairPacker):
    """`Capacity.context` is a number of sentences, and `Capacity.ending` the length of any."""

    def measures(self) -> Sequence[np.ndarray]:
        linked, endings = self.examples.linked, self.examples.endings.lengths()
        lengths, firsts = linked.words.lengths(), linked.stories.offsets[:-1]
        longest = np.maximum(np.maximum.reduceat(lengths, firsts), endings)
        return linked.stories.lengths(), longest, np.add.reduceat(lengths, firsts) - lengths[firsts] + endings

    def needs(self, sentences: np.ndarray, longest: np.ndarray, labels: np.ndarray) -> tuple[Any, Any, Any]:
        pooled = pooled_capacity(labels, self.division.packs_per_micro_batch)
        return sentences.max(axis=(1, 2)), round_up(longest.max(axis=(1, 2)), 2), pooled

    def fill(self, table: np.ndarray, capacity: Capacity) -> IegaBatch:
        contexts = self.examples.linked.laid_out(table[:, 0], capacity.context, capacity.ending)
        endings = targets_of(padded(self.examples.endings, table[:, 0], capacity.ending), self.examples.end)
        targets = np.concatenate([contexts.words[:, 1:], endings[:, None]], axis=1).reshape(len(table), -1)
        return IegaBatch(
            contexts, endings, pooled_labels(targets, self.division.packs_per_micro_batch, capacity.labels)
        )
