"""A step's batch, as a pure function of the seed and the step."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from flax import struct

from ceg_jax.data.examples import Examples
from ceg_jax.data.packing import NOTHING, Labels, Members, Placement, Tokens, round_up
from ceg_jax.data.ragged import offsets_of
from ceg_jax.data.shapes import Demand, Shape, choose_shapes, row_length_for

# More stories in a pack even out its size, but each one's attention also scores the others' tokens, to mask them.
MAX_STORIES_PER_PACK = 4
STORIES_PACKED_ON_TRIAL = 8192  # to choose a run's shapes


class Batch(struct.PyTreeNode):
    context: Tokens
    events: Tokens | None = None
    event_labels: Labels | None = None
    event_texts: Tokens | None = None  # the events without their prompts, for memory `text`
    ending: Tokens | None = None
    ending_labels: Labels | None = None


@dataclass(frozen=True)
class Division:
    """How a step's stories are shared out: over devices, then micro-batches, then packs."""

    devices: int
    micro_batches: int
    packs_per_micro_batch: int
    stories_per_pack: int

    @classmethod
    def of(cls, batch_size: int, devices: int = 1, micro_batch_size: int = 0) -> "Division":
        """`micro_batch_size` is the most stories that one device holds at once; 0 is its whole share."""
        share = math.ceil(batch_size / devices)
        micro_batches = math.ceil(share / (micro_batch_size or share))
        stories = math.ceil(share / micro_batches)
        per_pack = min(
            range(MAX_STORIES_PER_PACK, 0, -1), key=lambda size: (-stories % size + 0.5) / stories - size / 50
        )
        return cls(devices, micro_batches, math.ceil(stories / per_pack), per_pack)

    @property
    def packs(self) -> int:
        return self.devices * self.micro_batches * self.packs_per_micro_batch


class Packer:
    """Turns chosen examples into a Batch."""

    def __init__(self, examples: Examples, division: Division, *, with_text: bool = False) -> None:
        self.examples, self.division, self.with_text = examples, division, with_text
        self._firsts = offsets_of(examples.event_counts)
        lengths = examples.events.lengths()
        longest = np.zeros(len(examples), np.int64)
        np.maximum.at(longest, np.arange(len(examples)).repeat(examples.event_counts), lengths)
        sizes = Demand(
            event_tokens=np.diff(offsets_of(lengths)[self._firsts]),
            event_labels=np.diff(offsets_of(lengths - examples.prompt_lengths + 1)[self._firsts]),
            context_tokens=examples.contexts.lengths(),
            ending_tokens=examples.endings.lengths(),
            longest_event=longest,
        )
        # A last entry of zero, so that NOTHING indexes an empty story.
        self.sizes = Demand(*(np.append(size, 0) for size in sizes))

    def deal(self, stories: np.ndarray) -> np.ndarray:
        """[steps, stories] to [steps, packs, stories a pack]: by size, back and forth, so that packs come out even."""
        packs, per_pack = self.division.packs, self.division.stories_per_pack
        if gaps := packs * per_pack - stories.shape[1]:
            stories = np.pad(stories, [(0, 0), (0, gaps)], constant_values=NOTHING)
        size = self.sizes.event_tokens[stories] + self.sizes.context_tokens[stories]
        rounds = np.take_along_axis(stories, np.argsort(-size, kind="stable"), axis=1).reshape(-1, per_pack, packs)
        rounds[:, 1::2] = rounds[:, 1::2, ::-1]
        return rounds.transpose(0, 2, 1)

    def demand(self, tables: np.ndarray) -> Demand:
        totals = Demand(*(size[tables].sum(axis=2).max(axis=1) for size in self.sizes))
        return totals._replace(longest_event=self.sizes.longest_event[tables].max(axis=(1, 2)))

    def batch(self, stories: np.ndarray, shapes: tuple[Shape, ...] = ()) -> Batch:
        """Packs `stories` into the first of `shapes` that holds them, or else into a shape of their own."""
        part = self.part(stories)
        return part.fill(part.shape_among(shapes))

    def part(self, stories: np.ndarray, packs: slice = slice(None)) -> "Part":
        tables = self.deal(stories[None])
        return Part(self, tables[0, packs], Demand(*(size[0] for size in self.demand(tables))))

    def rows(self, table: np.ndarray, row_length: int) -> tuple[int, int]:
        """The rows that a step's events need, and their texts."""
        whole, texts = self.place(Members.of_stories(table), row_length)
        return whole.rows, texts.rows if texts else 0

    def place(self, stories: Members, row_length: int) -> tuple[Placement, Placement | None]:
        events = stories.expand(self._firsts, self.examples.event_counts)
        lengths = self.examples.events.lengths(events.indices)
        text_lengths = lengths - self.examples.prompt_lengths[events.indices]
        whole = Placement.in_rows(events, lengths, row_length)
        return whole, Placement.in_rows(events, text_lengths, row_length) if self.with_text else None


class Part:
    """Some of a step's packs, or all. Laying out events is most of a host's work, so it is done for these alone."""

    def __init__(self, packer: Packer, table: np.ndarray, demand: Demand) -> None:
        """`table` is [packs, stories a pack]; `demand` is the whole step's."""
        self._examples, self._packs, self._demand = packer.examples, len(table), demand
        self._members = Members.of_stories(table)
        self._placed = functools.cache(functools.partial(packer.place, self._members))

    def shape_among(self, shapes: tuple[Shape, ...]) -> Shape:
        """The first that holds these packs, or else a shape of their own."""
        longest = int(self._demand.longest_event)
        fitting = (
            shape for shape in shapes if shape.row_length >= longest and shape.holds(self._needs(shape.row_length))
        )
        return next(fitting, None) or self._needs(row_length_for(longest))

    def _needs(self, row_length: int) -> Shape:
        demand, (whole, texts) = self._demand, self._placed(row_length)
        sizes = (demand.event_labels, demand.context_tokens, demand.ending_tokens)
        labels, context, ending = (int(round_up(size, 16)) for size in sizes)
        return Shape(whole.rows, labels, context, ending, texts.rows if texts else 0, row_length)

    def fill(self, shape: Shape) -> Batch:
        examples, members, packs = self._examples, self._members, self._packs
        events, texts = self._placed(shape.row_length)
        contexts = examples.contexts.take(members.indices)
        batch = Batch(
            Placement.in_one_row(members, contexts.lengths(), shape.context_tokens).fill(contexts.values, packs, 1)
        )
        if shape.event_rows:
            sequences = examples.events.take(events.members.indices)
            prompt_lengths = examples.prompt_lengths[events.members.indices]
            batch = batch.replace(
                events=events.fill(sequences.values, packs, shape.event_rows),
                event_labels=events.labels(sequences, prompt_lengths - 1, packs, shape.event_labels),
            )
            if texts is not None:
                values = examples.events.take(events.members.indices, skip=prompt_lengths).values
                batch = batch.replace(event_texts=texts.fill(values, packs, shape.text_rows))
        if shape.ending_tokens:
            sequences = examples.endings.take(members.indices)
            endings = Placement.in_one_row(members, sequences.lengths(), shape.ending_tokens)
            batch = batch.replace(
                ending=endings.fill(sequences.values, packs, 1),
                ending_labels=endings.labels(sequences, 0, packs, shape.ending_tokens),
            )
        return batch


class Batches:
    """Every step of a run. Steps count from 1; an epoch is a plain shuffle, and its last step may be short."""

    def __init__(self, packer: Packer, *, batch_size: int, epochs: int, seed: int, max_steps: int = 0) -> None:
        self.packer, self._batch_size, self._seed = packer, batch_size, seed
        self.steps_per_epoch = math.ceil(len(packer.examples) / batch_size)
        self.steps = min(epochs * self.steps_per_epoch, max_steps or epochs * self.steps_per_epoch)
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffle)
        epochs = math.ceil(self.steps / self.steps_per_epoch)
        tables = np.concatenate([packer.deal(self._shuffle(epoch)) for epoch in range(epochs)])[: self.steps]
        trials = max(STORIES_PACKED_ON_TRIAL // batch_size, 64)
        self.shapes = tuple(
            choose_shapes(packer.demand(tables), lambda step, length: packer.rows(tables[step], length), trials)
        )

    def stories(self, step: int) -> np.ndarray:
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        stories = self._epoch(epoch)[index]
        return stories[stories != NOTHING]

    def __getitem__(self, step: int) -> Batch:
        return self.packer.batch(self.stories(step), self.shapes)

    def part(self, step: int, packs: slice = slice(None)) -> Part:
        return self.packer.part(self.stories(step), packs)

    def common_shape(self, step: int, chosen: Sequence[Shape]) -> Shape:
        """One shape for all of a step's parts, given the one that each chose."""
        for shape in self.shapes:
            if all(shape.row_length == theirs.row_length and shape.holds(theirs) for theirs in chosen):
                return shape
        return self.part(step).shape_among(self.shapes)  # an outlier: only packing it whole tells

    def _shuffle(self, epoch: int) -> np.ndarray:
        """[steps, batch size]"""
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self.packer.examples))
        return np.pad(order, (0, -len(order) % self._batch_size), constant_values=NOTHING).reshape(-1, self._batch_size)
