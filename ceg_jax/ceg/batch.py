"""CEG's batch: a few stories' events, packed end to end in rows, in one of a few shapes."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from flax import struct

from ceg_jax.batching.batches import STEPS_PER_SHAPE, Division, Packer
from ceg_jax.batching.packing import NOTHING, Labels, Placement, Segments, Tokens, round_up
from ceg_jax.batching.ragged import offsets_of
from ceg_jax.ceg.config import ModelConfig
from ceg_jax.ceg.examples import EOS, Examples

# The long row is the side of a GPU kernel's tile and of a TPU's. A small pack would lose more to its last row's gap.
SHORT_ROW, LONG_ROW, STORIES_FOR_LONG_ROWS = 96, 128, 3
USUAL = 0.995  # steps beyond this quantile, on any axis, are outliers
MAX_USUAL_SHAPES = 3
STORIES_PACKED_ON_TRIAL = 8192  # to choose a run's shapes


class Batch(struct.PyTreeNode):
    context: Tokens
    events: Tokens | None = None
    event_labels: Labels | None = None
    event_texts: Tokens | None = None  # the events without their prompts, for memory `text`
    ending: Tokens | None = None
    ending_labels: Labels | None = None


class Demand(NamedTuple):
    """What the fullest pack of each step holds. All are [steps]."""

    event_tokens: np.ndarray
    event_labels: np.ndarray
    context_tokens: np.ndarray
    ending_tokens: np.ndarray
    longest_event: np.ndarray


class PackShape(NamedTuple):
    """The size of one pack, on every ragged axis."""

    event_rows: int
    event_labels: int
    context_tokens: int
    ending_tokens: int
    text_rows: int
    row_length: int

    def holds(self, other: "PackShape") -> bool:
        pairs = zip(self, other, strict=True)
        return self.row_length == other.row_length and all(mine >= theirs for mine, theirs in pairs)

    @property
    def work(self) -> int:
        """Each slot meets a stack of layers, and each label the vocabulary."""
        rows = self.event_rows + self.text_rows
        return rows * self.row_length + self.event_labels + self.context_tokens + self.ending_tokens


def choose_shapes(
    demand: Demand, rows_of: Callable[[int, int], tuple[int, int]], trials: int, least_length: int
) -> list[PackShape]:
    """Chooses up to three shapes for the usual steps, smallest first, then one for the outliers.

    Only packing a step tells its rows: `rows_of(step, row_length)` gives those of its events and of their texts. That
    is tried on the first `trials` steps, which are a fair sample, and on as many of the largest.
    """
    other_axes = np.stack(
        [round_up(demand.event_labels, 32), round_up(demand.context_tokens, 16), round_up(demand.ending_tokens, 16)], 1
    )

    def needs(steps: np.ndarray, row_length: int) -> np.ndarray:
        """Returns [steps, PackShape's axes]."""
        rows = np.array([rows_of(step, row_length) for step in steps])
        return np.column_stack([rows[:, 0], other_axes[steps], rows[:, 1], np.full(len(steps), row_length)])

    shapes = []
    if count := min(MAX_USUAL_SHAPES, len(other_axes) // STEPS_PER_SHAPE):
        row_length = row_length_for(np.quantile(demand.longest_event, USUAL, method="higher"), least_length)
        sample = needs(np.flatnonzero(demand.longest_event <= row_length)[:trials], row_length)
        cost = sample[:, 0] if sample[:, 0].any() else sample[:, 2]
        for ceiling in _cheapest_ceilings(cost[cost <= np.quantile(cost, USUAL, method="higher")], count):
            # The other axes are cheap, so they are given room for nearly every step of this size.
            size = np.quantile(sample[cost <= ceiling], 0.99, axis=0, method="higher")
            size[0] = sample[cost <= ceiling, 0].max()
            shapes.append(PackShape(*size.tolist()))

    largest = np.union1d(*(np.argsort(-size)[:trials] for size in (demand.event_tokens, demand.event_labels)))
    size = needs(largest, row_length_for(demand.longest_event.max(), least_length)).max(axis=0)
    size[1:4] = other_axes.max(axis=0)
    return list(dict.fromkeys([*shapes, PackShape(*size.tolist())]))


def row_length_for(longest: int, least: int) -> int:
    return int(round_up(max(least, longest), 32))


def _cheapest_ceilings(costs: np.ndarray, count: int) -> tuple[int, ...]:
    """Returns the `count` sizes that waste least when each cost is rounded up to one of them."""
    candidates = np.unique(np.quantile(costs, np.linspace(0, 1, 41), method="higher")).tolist()
    below = {ceiling: int((costs <= ceiling).sum()) for ceiling in candidates}

    def total(ceilings: tuple[int, ...]) -> int:
        return int(np.dot(ceilings, np.diff([0, *(below[ceiling] for ceiling in ceilings)])))

    lower = itertools.combinations(candidates[:-1], min(count, len(candidates)) - 1)
    return min(((*ceilings, candidates[-1]) for ceilings in lower), key=total)


class EventPacker(Packer):
    def __init__(self, examples: Examples, division: Division, *, with_text: bool = False) -> None:
        self.with_text = with_text
        self._least_length = LONG_ROW if division.stories_per_pack >= STORIES_FOR_LONG_ROWS else SHORT_ROW
        self._placed = functools.lru_cache(maxsize=4)(self._place)  # choosing a shape and filling it share the work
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

    def deal(self, stories: np.ndarray) -> np.ndarray:
        """Each pack is padded to the fullest, so every round is dealt again, its largest story to the emptiest pack."""
        tables = super().deal(stories).copy()
        for turn in [*range(tables.shape[2])] * 2:
            sizes = self._sizes[tables]
            emptiest_first = np.argsort(sizes.sum(axis=2) - sizes[..., turn], kind="stable")
            largest_first = np.take_along_axis(tables[..., turn], np.argsort(-sizes[..., turn], kind="stable"), axis=1)
            np.put_along_axis(tables[..., turn], emptiest_first, largest_first, axis=1)
        return tables

    def shapes(self, tables: np.ndarray) -> list[PackShape]:
        trials = max(STORIES_PACKED_ON_TRIAL // tables[0].size, 64)
        return choose_shapes(
            self.demand(tables), lambda step, length: self.rows(tables[step], length), trials, self._least_length
        )

    def demand(self, tables: np.ndarray) -> Demand:
        totals = Demand(*(size[tables].sum(axis=2).max(axis=1) for size in self.sizes))
        longest = self.sizes.longest_event[tables].max(axis=(1, 2))
        return totals._replace(event_labels=np.maximum(totals.event_labels, self._least), longest_event=longest)

    def shape_for(
        self, table: np.ndarray, shapes: Sequence[PackShape], packs: slice | np.ndarray = slice(None)
    ) -> PackShape:
        """Laying out events is most of a host's work, so it is done only for `packs`."""
        demand = Demand(*(size[0] for size in self.demand(table[None])))
        sizes = (demand.event_labels, demand.context_tokens, demand.ending_tokens)
        labels, context, ending = (int(round_up(size, 16)) for size in sizes)

        def needs(row_length: int) -> PackShape:
            rows, text_rows = self.rows(table[packs], row_length)
            return PackShape(rows, labels, context, ending, text_rows, row_length)

        longest = int(demand.longest_event)
        fitting = (shape for shape in shapes if shape.row_length >= longest and shape.holds(needs(shape.row_length)))
        return next(fitting, None) or needs(row_length_for(longest, self._least_length))

    def rows(self, table: np.ndarray, row_length: int) -> tuple[int, int]:
        """Counts the rows that these packs' events need, and those that their texts need."""
        whole, texts = self._placed(tuple(map(tuple, table.tolist())), row_length)
        return max(whole.rows, self._least), max(texts.rows, self._least) if texts else 0

    def _place(self, table: Sequence[Sequence[int]], row_length: int) -> tuple[Placement, Placement | None]:
        events = Segments.of_stories(np.array(table)).expand(self._firsts, self.examples.event_counts)
        lengths = self.examples.events.lengths(events.indices)
        text_lengths = lengths - self.examples.prompt_lengths[events.indices]
        whole = Placement.in_rows(events, lengths, row_length)
        return whole, Placement.in_rows(events, text_lengths, row_length) if self.with_text else None

    def fill(self, table: np.ndarray, shape: PackShape) -> Batch:
        examples, segments, packs = self.examples, Segments.of_stories(table), len(table)
        events, texts = self._placed(tuple(map(tuple, table.tolist())), shape.row_length)
        contexts = examples.contexts.take(segments.indices)
        batch = Batch(
            Placement.in_one_row(segments, contexts.lengths(), shape.context_tokens).fill(contexts.values, packs, 1)
        )
        if shape.event_rows:
            sequences = examples.events.take(events.segments.indices)
            prompt_lengths = examples.prompt_lengths[events.segments.indices]
            batch = batch.replace(
                events=events.fill(sequences.values, packs, shape.event_rows),
                event_labels=events.labels(sequences, prompt_lengths - 1, packs, shape.event_labels, EOS),
            )
            if texts is not None:
                values = examples.events.take(events.segments.indices, skip=prompt_lengths).values
                batch = batch.replace(event_texts=texts.fill(values, packs, shape.text_rows))
        if shape.ending_tokens:
            sequences = examples.endings.take(segments.indices)
            endings = Placement.in_one_row(segments, sequences.lengths(), shape.ending_tokens)
            batch = batch.replace(
                ending=endings.fill(sequences.values, packs, 1),
                ending_labels=endings.labels(sequences, 0, packs, shape.ending_tokens, EOS),
            )
        return batch


def training_flops(config: ModelConfig, batch: Batch) -> float:
    """Six operations for each weight that a token meets. Attention's own products, about 1% more, are not counted."""
    bart, square = config.bart, config.bart.d_model**2
    encoder = bart.encoder_layers * (4 * square + 2 * bart.d_model * bart.encoder_ffn_dim)
    decoder = bart.decoder_layers * (6 * square + 2 * bart.d_model * bart.decoder_ffn_dim)
    keys_and_values = bart.decoder_layers * 2 * square

    context, events, ending = _count(batch.context), _count(batch.events), _count(batch.ending)
    remembered = (_count(batch.event_texts) or events) if ending else 0
    labels = sum(int((part.targets != NOTHING).sum()) for part in (batch.event_labels, batch.ending_labels) if part)
    weights_met = (
        encoder * (context + remembered)
        + decoder * (events + ending)
        + keys_and_values * (context * (bool(events) + bool(ending)) + remembered)
        + bart.d_model * bart.vocab_size * labels
    )
    return 6.0 * weights_met


def _count(tokens: Tokens | None) -> int:
    return 0 if tokens is None else int(np.count_nonzero(tokens.layout.stories != NOTHING))
