"""What decoding costs. The real Writer goes through a few batches, and its programs are compiled in place of run."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ceg_jax import sharding
from ceg_jax.data.batches import Division, Packer
from ceg_jax.data.examples import Examples
from ceg_jax.decoding import search, writer
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.decoding.programs import Written
from ceg_jax.experiments import workload
from ceg_jax.experiments.programs import Cost, abstract, bytes_on_a_device, compile_all
from ceg_jax.experiments.roofline import Rates, least_seconds
from ceg_jax.model.ceg import Params, param_shapes
from ceg_jax.model.config import ModelConfig
from ceg_jax.model.flops import training_flops
from ceg_jax.model.products import rounded_weights


@dataclass(frozen=True)
class Workload:
    """A batch of prompts, and the tokens that each event and ending is taken to have."""

    prompts: Examples
    event_lengths: np.ndarray
    ending_lengths: np.ndarray

    @classmethod
    def typical(cls, prompts: Examples, options: DecodeOptions) -> "Workload":
        events = workload.typical_lengths(workload.EVENT_LENGTH, len(prompts.events), options.max_new_tokens)
        return cls(
            prompts, events, workload.typical_lengths(workload.ENDING_LENGTH, len(prompts), options.max_new_tokens)
        )

    def write(self, with_writer: writer.Writer, config: ModelConfig) -> tuple[writer.TokenLists, list[Any]]:
        """Returns the events, and each story's endings."""
        reading = with_writer.write_events(self.prompts, self.event_lengths)
        if not config.writes_endings:
            return reading.events, []
        return reading.events, with_writer.write_endings(reading, with_writer.remember(reading), self.ending_lengths)

    def flop(self, config: ModelConfig, options: DecodeOptions) -> float:
        def forward(event_copies: int, ending_copies: int) -> float:
            examples = workload.with_events(self.prompts, self.event_lengths * event_copies)
            examples = dataclasses.replace(examples, endings=workload.filler(self.ending_lengths * ending_copies))
            packer = Packer(examples, Division.of(len(examples)), with_text=config.reads_text)
            return training_flops(config, packer.batch(np.arange(len(examples)))) / 3

        # Only the best of an event's beams goes on to the encoder.
        other_beams = forward(options.event_beams, 0) - forward(1, 0)
        return forward(1, max(options.beams, options.samples) * config.writes_endings) + other_beams


def writer_on(mesh: Mesh, config: ModelConfig, params: Params, options: DecodeOptions, stories: int) -> writer.Writer:
    params = jax.device_put(params, jax.NamedSharding(mesh, jax.P()))
    return writer.Writer(config, rounded_weights(params, config.compute), options, mesh, stories)


@dataclass(frozen=True)
class _Call:
    signature: Hashable  # the same for calls that share a compiled program
    traced: Any
    trips: list[int]
    size: int  # of its arguments and results, in elements


class _Rehearsal(writer.Writer):
    """Notes each call. What a search writes is made up, as long as its limit; all other results are only shapes."""

    calls: list[_Call]

    def _call(self, program: Callable[..., Any], *packed: Any, **static: Any) -> Any:
        traced = writer.compiled(program, self._mesh, **static).trace(self._params, packed)
        results = abstract(traced.out_info, jax.NamedSharding(self._mesh, sharding.BY_PACK))
        shapes = tuple(array.shape for array in jax.tree.leaves((packed, results)))
        limits = _find(search.Items, packed)[0].limits if _find(Written, results) else None
        trips = [] if limits is None else search_trips(limits)
        self.calls.append(_Call((program, shapes), traced, trips, sum(map(np.prod, shapes))))

        def made_up(node: Any) -> Any:
            if not isinstance(node, Written):
                return node
            written: dict[str, Any] = {"tokens": np.full(node.tokens.shape, workload.FILLER), "lengths": limits}
            return dataclasses.replace(node, **written)

        return jax.tree.map(made_up, results, is_leaf=_is(Written))


def search_trips(lengths: np.ndarray) -> list[int]:
    """The turns of each of the search's loops, given what it writes: [packs, items]."""
    longest_first = -np.sort(-lengths, axis=1)
    count = lengths.shape[1]
    widths = [count // share for share in search.NARROWINGS if count >= search.MIN_ITEMS_TO_NARROW]
    ends = [int(longest_first[:, width].max()) for width in [*widths, 0]]  # a loop ends when so few are unfinished
    return np.diff([0, *ends]).tolist()


def decoding_cost(
    config: ModelConfig, options: DecodeOptions, mesh: Mesh, batches: Sequence[Workload], rates: Rates
) -> Cost:
    """Of one batch on one host. `batches` is a sample, all of one size.

    Each program compiles at its commonest shape, and the costliest at its largest too, for the memory.
    """
    stories = len(batches[0].prompts)
    params = jax.eval_shape(lambda params: rounded_weights(params, config.compute), param_shapes(config))
    params = abstract(params, jax.NamedSharding(mesh, jax.P()))
    rehearsal, rehearsed = _Rehearsal(config, params, options, mesh, stories), []
    for batch in batches:
        rehearsal.calls = []
        batch.write(rehearsal, config)
        rehearsed.append(rehearsal.calls)

    by_program = list(zip(*rehearsed, strict=True))
    usual = list(map(_commonest, by_program))
    # The first search, which is the events' if there are any, holds the largest cache and does the most work.
    main = next(index for index, call in enumerate(usual) if call.trips)
    largest = max(by_program[main], key=lambda call: call.size)
    distinct = {call.signature: call for call in (largest, *usual)}
    programs = dict(zip(distinct, compile_all([call.traced.lower() for call in distinct.values()]), strict=True))
    seconds = [least_seconds(programs[call.signature].text, rates, call.trips) for call in usual]

    weights = held = peak = bytes_on_a_device(params)
    for call in [*usual[:main], largest, *usual[main + 1 :]]:
        held += programs[call.signature].output_bytes  # a batch's results stay until it is done
        peak = max(peak, held + programs[call.signature].scratch_bytes)
    return Cost(
        steps=1,
        flop=float(np.mean([batch.flop(config, options) for batch in batches])),
        least_seconds=sum(seconds),
        peak_bytes=peak,
        fixed_bytes=weights,
        stories_at_once=stories,
        main=programs[usual[main].signature],
        main_seconds=seconds[main],
    )


def _commonest(calls: Sequence[_Call]) -> _Call:
    counts = collections.Counter(call.signature for call in calls)
    return max(calls, key=lambda call: counts[call.signature])


def _find(kind: type, tree: Any) -> list[Any]:
    return list(filter(_is(kind), jax.tree.leaves(tree, _is(kind))))


def _is(kind: type) -> Callable[[Any], bool]:
    return lambda node: isinstance(node, kind)
