"""A step's batch, as a pure function of the seed and the step."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from ceg_jax.batching.packing import NOTHING

# More stories in a pack even out its size, but each one's attention also scores the others' tokens, to mask them.
MAX_STORIES_PER_PACK = 4
CPU_MICRO_BATCH_TOKENS = 2000  # of a Transformer: more takes memory and gains little speed
STEPS_PER_SHAPE = 32  # a shape must earn its compilation


@dataclass(frozen=True)
class Division:
    """How a step's stories are shared out: over devices, then micro-batches, then packs."""

    devices: int
    micro_batches: int
    packs_per_micro_batch: int
    stories_per_pack: int

    @classmethod
    def of(
        cls, batch_size: int, devices: int = 1, micro_batch_size: int = 0, most: int = MAX_STORIES_PER_PACK
    ) -> "Division":
        """A device holds at most `micro_batch_size` stories at once (0 is its whole share), and a pack `most`."""
        share = math.ceil(batch_size / devices)
        micro_batches = math.ceil(share / (micro_batch_size or share))
        stories = math.ceil(share / micro_batches)
        # It prefers a size that leaves few places empty, and a larger one where that costs under 2% a story.
        per_pack = min(range(most, 0, -1), key=lambda size: (-stories % size + 0.5) / stories - size / 50)
        return cls(devices, micro_batches, math.ceil(stories / per_pack), per_pack)

    @property
    def packs(self) -> int:
        return self.devices * self.micro_batches * self.packs_per_micro_batch


def stories_for_a_cpu(stories: int, tokens: int) -> int:
    """Chooses a micro-batch, given the size of all the examples."""
    return max(1, round(CPU_MICRO_BATCH_TOKENS * stories / tokens))


class Shape(Protocol):
    """The size of one pack on every ragged axis: a NamedTuple of ints."""

    def holds(self, other: Any) -> bool:
        """Tells whether what was laid out for `other` also fits this."""

    @property
    def work(self) -> int:
        """A measure that is roughly in proportion to a step's time."""


class Packer(ABC):
    """Turns chosen examples into a family's batch. A *table* is their indices, as [packs, stories a pack]."""

    def __init__(self, examples: Any, division: Division, sizes: np.ndarray) -> None:
        self.examples, self.division = examples, division
        self.tokens = int(sizes.sum())
        self._sizes = np.append(sizes, 0)  # so that NOTHING indexes an empty story

    @abstractmethod
    def shapes(self, tables: np.ndarray) -> Sequence[Shape]:
        """Chooses the few shapes that a run of these dealt steps compiles for, smallest first."""

    @abstractmethod
    def shape_for(self, table: np.ndarray, shapes: Sequence[Any], packs: slice | np.ndarray = slice(None)) -> Shape:
        """Returns the first of `shapes` that holds these packs of a step's table, or else a shape of their own."""

    @abstractmethod
    def fill(self, table: np.ndarray, shape: Any) -> Any:
        """Returns the batch of some packs: a pytree whose arrays all start with the packs' axis."""

    def at_step(self, seed: int, step: int) -> Self:
        """Returns the packer of one step, for a family that draws something afresh at each, alike on any devices."""
        return self

    def batch(self, stories: np.ndarray, shapes: tuple[Shape, ...] = ()) -> Any:
        """Packs `stories` into the first of `shapes` that holds them, or else into a shape of their own."""
        table = self.deal(stories[None])[0]
        return self.fill(table, self.shape_for(table, shapes))

    def deal(self, stories: np.ndarray) -> np.ndarray:
        """Deals [steps, stories] into [steps, packs, stories a pack] by size, back and forth, to even out the packs."""
        packs, per_pack = self.division.packs, self.division.stories_per_pack
        if gaps := packs * per_pack - stories.shape[1]:
            stories = np.pad(stories, [(0, 0), (0, gaps)], constant_values=NOTHING)
        order = np.argsort(-self._sizes[stories], kind="stable")
        rounds = np.take_along_axis(stories, order, axis=1).reshape(-1, per_pack, packs)
        rounds[:, 1::2] = rounds[:, 1::2, ::-1]
        return rounds.transpose(0, 2, 1)


def total_steps(examples: int, batch_size: int, epochs: int, max_steps: int) -> int:
    whole = epochs * math.ceil(examples / batch_size)
    return min(whole, max_steps or whole)


class Batches:
    """Every step of a run. Steps count from 1; an epoch is a plain shuffle, and its last step may be short."""

    def __init__(self, packer: Packer, *, batch_size: int, epochs: int, seed: int, max_steps: int = 0) -> None:
        self.packer, self._batch_size, self.seed = packer, batch_size, seed
        self.steps_per_epoch = math.ceil(len(packer.examples) / batch_size)
        self.steps = total_steps(len(packer.examples), batch_size, epochs, max_steps)
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffle)
        epochs = math.ceil(self.steps / self.steps_per_epoch)
        tables = np.concatenate([packer.deal(self._shuffle(epoch)) for epoch in range(epochs)])[: self.steps]
        self.shapes = tuple(packer.shapes(tables))

    def stories(self, step: int) -> np.ndarray:
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        stories = self._epoch(epoch)[index]
        return stories[stories != NOTHING]

    def __getitem__(self, step: int) -> Any:
        return self.packer.at_step(self.seed, step).batch(self.stories(step), self.shapes)

    def table(self, step: int) -> np.ndarray:
        return self.packer.deal(self.stories(step)[None])[0]

    def fill(self, step: int, table: np.ndarray, shape: Shape) -> Any:
        return self.packer.at_step(self.seed, step).fill(table, shape)

    def common_shape(self, step: int, chosen: Sequence[Shape]) -> Shape:
        """Returns one shape for all of a step's parts, given the one that each chose."""
        for shape in self.shapes:
            if all(shape.holds(theirs) for theirs in chosen):
                return shape
        return self.packer.shape_for(self.table(step), self.shapes)  # an outlier: only packing it whole tells

    def _shuffle(self, epoch: int) -> np.ndarray:
        """Returns an epoch's order as [steps, batch size]."""
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.packer.examples))
        return np.pad(order, (0, -len(order) % self._batch_size), constant_values=NOTHING).reshape(-1, self._batch_size)
