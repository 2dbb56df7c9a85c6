"""Examples that are a context and an ending, and their batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from flax import struct

from ceg_jax.batching.batches import STEPS_PER_SHAPE, Division, Packer
from ceg_jax.batching.packing import NOTHING, Labels, round_up
from ceg_jax.batching.ragged import Ragged
from ceg_jax.batching.tokens import Tokenizer
from ceg_jax.data.records import Story

USUAL_QUANTILES = (0.99, 0.8)  # of each axis, for the shapes before the largest


@dataclass(frozen=True)
class Pairs:
    contexts: Ragged
    endings: Ragged  # the start token, then the ending
    end: int  # the label of an ending's last token

    @classmethod
    def of(
        cls,
        stories: Sequence[Story],
        tokenizer: Tokenizer,
        lead: str = "",
        opening: Sequence[int] = (),
        closing: Sequence[int] = (),
    ) -> "Pairs":
        """`lead` goes before each sentence, and `opening` and `closing` around each of the context's."""
        sentences = tokenizer.encode_flat(lead + sentence for story in stories for sentence in story.context)
        before, after = (Ragged.repeated(tokens, np.ones(len(sentences), bool)) for tokens in (opening, closing))
        closed = Ragged.zipped(before, sentences, after)
        endings = tokenizer.encode_flat(lead + story.ending if story.ending else "" for story in stories)
        return cls(
            contexts=closed.joined(np.array([len(story.context) for story in stories])),
            endings=Ragged.zipped(Ragged.repeated([tokenizer.start], np.ones(len(stories), bool)), endings),
            end=tokenizer.end,
        )

    def __len__(self) -> int:
        return len(self.contexts)


def padded(sequences: Ragged, table: np.ndarray, length: int) -> np.ndarray:
    """Pads the sequences that `table` indexes to [*table.shape, length] with NOTHING, which it may hold too."""
    chosen = sequences.take(table[table != NOTHING])
    lengths = np.zeros(table.shape, np.int64)
    lengths[table != NOTHING] = chosen.lengths()
    array = np.full((*table.shape, length, *chosen.values.shape[1:]), NOTHING, np.int32)
    array[np.arange(length) < lengths[..., None]] = chosen.values
    return array


def targets_of(endings: np.ndarray, end: int) -> np.ndarray:
    """Returns the token after each of these padded endings'."""
    following = np.full_like(endings, NOTHING)
    following[..., :-1] = endings[..., 1:]
    return np.where((endings != NOTHING) & (following == NOTHING), np.int32(end), following)


def pooled_labels(targets: np.ndarray, packs: int, size: int) -> Labels:
    """Takes targets of [all packs, steps].

    A micro-batch of `packs` shares its labels: a slot indexes [steps, packs].
    """
    pooled = targets.reshape(len(targets) // packs, packs, -1).swapaxes(1, 2).reshape(len(targets) // packs, -1)
    slots = np.argsort(pooled == NOTHING, axis=1, kind="stable")[:, : packs * size].astype(np.int32)
    return Labels(*(array.reshape(len(targets), -1) for array in (slots, np.take_along_axis(pooled, slots, 1))))


def pooled_capacity(labels: np.ndarray, packs: int) -> np.ndarray:
    """Returns the `size` that each step needs, from counts of [steps, all packs, stories a pack]."""
    return -(-labels.sum(axis=2).reshape(len(labels), -1, packs).sum(axis=2).max(axis=1) // packs)


class Capacity(NamedTuple):
    """A pack's slots. A layout that lacks one of these kinds leaves it at 0."""

    context: int
    ending: int
    labels: int

    def holds(self, other: "Capacity") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))

    @property
    def work(self) -> int:
        return sum(self)


class PaddedBatch(struct.PyTreeNode):
    """All are [stories, length], padded with -1. A short batch has rows of padding alone."""

    contexts: np.ndarray
    endings: np.ndarray  # from the start token on
    targets: np.ndarray  # the token after each of `endings`


class PairPacker(Packer):
    """Pads each story to a row of its own. A subclass lays them out another way, with `needs` and `fill`."""

    STORIES_PER_PACK: ClassVar[int] = 1  # at most

    def __init__(self, examples: Pairs, division: Division, sizes: np.ndarray | None = None) -> None:
        """Packs are evened out by `sizes`: all of a story's tokens, unless given."""
        whole = examples.contexts.lengths() + examples.endings.lengths()
        super().__init__(examples, division, whole if sizes is None else sizes)
        self._lengths = [np.append(lengths, 0) for lengths in self.measures()]

    def measures(self) -> Sequence[np.ndarray]:
        """Returns the lengths that `needs` takes, for each example."""
        return self.examples.contexts.lengths(), self.examples.endings.lengths()

    def needs(self, *lengths: Any, **_: Any) -> tuple[Any, Any, Any]:
        """Returns each step's Capacity, axis by axis, from `measures` as [steps, packs, stories a pack]."""
        contexts, endings = lengths
        return round_up(contexts.max(axis=(1, 2), initial=1), 8), round_up(endings.max(axis=(1, 2)), 4), 0

    def fill(self, table: np.ndarray, capacity: Capacity) -> Any:
        endings = padded(self.examples.endings, table[:, 0], capacity.ending)
        contexts = padded(self.examples.contexts, table[:, 0], capacity.context)
        return PaddedBatch(contexts, endings, targets_of(endings, self.examples.end))

    def shapes(self, tables: np.ndarray) -> list[Capacity]:
        quantiles = sorted([1, *USUAL_QUANTILES[: len(tables) // STEPS_PER_SHAPE]])
        sizes = np.quantile(self._capacities(tables), quantiles, axis=0, method="higher")
        return list(dict.fromkeys(Capacity(*size) for size in sizes.tolist()))

    def shape_for(
        self, table: np.ndarray, shapes: Sequence[Capacity], packs: slice | np.ndarray = slice(None)
    ) -> Capacity:
        needed = Capacity(*self._capacities(table[None])[0].tolist())  # by the whole step, since that is quick
        return next((shape for shape in shapes if shape.holds(needed)), needed)

    def _capacities(self, tables: np.ndarray) -> np.ndarray:
        return np.stack(np.broadcast_arrays(*self.needs(*(lengths[tables] for lengths in self._lengths))), axis=1)
