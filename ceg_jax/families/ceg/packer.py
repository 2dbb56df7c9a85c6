"""CEG's batch: a few stories' events, packed end to end in rows."""

import functools

import numpy as np
from flax import struct

from ceg_jax.batching.batches import Division, Packer
from ceg_jax.batching.packing import Labels, Members, Placement, Tokens, round_up
from ceg_jax.batching.ragged import offsets_of
from ceg_jax.families.ceg.examples import Examples
from ceg_jax.families.ceg.shapes import Demand, Shape, choose_shapes, row_length_for
from ceg_jax.families.ceg.tokens import EOS

STORIES_PACKED_ON_TRIAL = 8192  # to choose a run's shapes


class Batch(struct.PyTreeNode):
    context: Tokens
    events: Tokens | None = None
    event_labels: Labels | None = None
    event_texts: Tokens | None = None  # the events without their prompts, for memory `text`
    ending: Tokens | None = None
    ending_labels: Labels | None = None


class EventPacker(Packer):
    def __init__(self, examples: Examples, division: Division, *, with_text: bool = False) -> None:
        self.with_text = with_text
        # A step whose stories drew no events still has room for one, so that its loss has the same terms.
        self._least = int(len(examples.events) > 0)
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
        super().__init__(examples, division, sizes.event_tokens + sizes.context_tokens)
        # A last entry of zero, so that NOTHING indexes an empty story.
        self.sizes = Demand(*(np.append(size, 0) for size in sizes))

    def shapes(self, tables: np.ndarray) -> list[Shape]:
        trials = max(STORIES_PACKED_ON_TRIAL // tables[0].size, 64)
        return choose_shapes(self.demand(tables), lambda step, length: self.rows(tables[step], length), trials)

    def demand(self, tables: np.ndarray) -> Demand:
        totals = Demand(*(size[tables].sum(axis=2).max(axis=1) for size in self.sizes))
        longest = self.sizes.longest_event[tables].max(axis=(1, 2))
        return totals._replace(event_labels=np.maximum(totals.event_labels, self._least), longest_event=longest)

    def part(self, stories: np.ndarray, packs: slice = slice(None)) -> "_Part":
        tables = self.deal(stories[None])
        return _Part(self, tables[0, packs], Demand(*(size[0] for size in self.demand(tables))))

    def rows(self, table: np.ndarray, row_length: int) -> tuple[int, int]:
        """The rows that a step's events need, and their texts."""
        return self.rows_of(*self.place(Members.of_stories(table), row_length))

    def rows_of(self, whole: Placement, texts: Placement | None) -> tuple[int, int]:
        return max(whole.rows, self._least), max(texts.rows, self._least) if texts else 0

    def place(self, stories: Members, row_length: int) -> tuple[Placement, Placement | None]:
        events = stories.expand(self._firsts, self.examples.event_counts)
        lengths = self.examples.events.lengths(events.indices)
        text_lengths = lengths - self.examples.prompt_lengths[events.indices]
        whole = Placement.in_rows(events, lengths, row_length)
        return whole, Placement.in_rows(events, text_lengths, row_length) if self.with_text else None


class _Part:
    """Some of a step's packs, or all. Laying out events is most of a host's work, so it is done for these alone."""

    def __init__(self, packer: EventPacker, table: np.ndarray, demand: Demand) -> None:
        """`table` is [packs, stories a pack]; `demand` is the whole step's."""
        self._examples, self._packs, self._demand = packer.examples, len(table), demand
        self._rows_of = packer.rows_of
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
        demand, (rows, text_rows) = self._demand, self._rows_of(*self._placed(row_length))
        sizes = (demand.event_labels, demand.context_tokens, demand.ending_tokens)
        labels, context, ending = (int(round_up(size, 16)) for size in sizes)
        return Shape(rows, labels, context, ending, text_rows, row_length)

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
                event_labels=events.labels(sequences, prompt_lengths - 1, packs, shape.event_labels, EOS),
            )
            if texts is not None:
                values = examples.events.take(events.members.indices, skip=prompt_lengths).values
                batch = batch.replace(event_texts=texts.fill(values, packs, shape.text_rows))
        if shape.ending_tokens:
            sequences = examples.endings.take(members.indices)
            endings = Placement.in_one_row(members, sequences.lengths(), shape.ending_tokens)
            batch = batch.replace(
                ending=endings.fill(sequences.values, packs, 1),
                ending_labels=endings.labels(sequences, 0, packs, shape.ending_tokens, EOS),
            )
        return batch
