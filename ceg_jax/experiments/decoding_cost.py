"""What decoding costs. A real writer goes through a few batches, and its programs are compiled in place of run."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ceg_jax import sharding
from ceg_jax.batching.typical import FILLER
from ceg_jax.decoding import search
from ceg_jax.decoding.devices import Devices, compiled
from ceg_jax.decoding.writer import Written
from ceg_jax.experiments.programs import Cost, abstract, bytes_on_a_device, compile_all
from ceg_jax.experiments.roofline import Rates, least_seconds
from ceg_jax.families.base import Family
from ceg_jax.nn.products import rounded_weights


@dataclass(frozen=True)
class _Call:
    signature: Hashable  # the same for calls that share a compiled program
    traced: Any
    trips: list[int]
    size: int  # of its arguments and results, in elements


class _Rehearsal(Devices):
    """Notes each call. What a search writes is made up, as long as its limit; all other results are only shapes."""

    calls: list[_Call]

    def call(self, program: Callable[..., Any], *packed: Any, **static: Any) -> Any:
        traced = compiled(program, self.mesh, **static).trace(self.params, packed)
        results = abstract(traced.out_info, jax.NamedSharding(self.mesh, sharding.BY_PACK))
        shapes = tuple(array.shape for array in jax.tree.leaves((packed, results)))
        limits = _find(search.Items, packed)[0].limits if _find(Written, results) else None
        trips = [] if limits is None else search_trips(limits)
        self.calls.append(_Call((program, shapes), traced, trips, sum(map(np.prod, shapes))))

        def made_up(node: Any) -> Any:
            if not isinstance(node, Written):
                return node
            written: dict[str, Any] = {"tokens": np.full(node.tokens.shape, FILLER), "lengths": limits}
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
    spec: Family, mesh: Mesh, stories: int, batches: Sequence[Callable[[Devices], float]], rates: Rates
) -> Cost:
    """Of one batch of `stories` on one host. Each of the sample `batches` decodes itself, and returns its FLOP.

    Each program compiles at its commonest shape, and the costliest at its largest too, for the memory.
    """
    params = jax.eval_shape(lambda params: rounded_weights(params, spec.compute), spec.param_shapes())
    params = abstract(params, jax.NamedSharding(mesh, jax.P()))
    rehearsal, rehearsed, flops = _Rehearsal(params, mesh), [], []
    for decode in batches:
        rehearsal.calls = []
        flops.append(decode(rehearsal))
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
        flop=float(np.mean(flops)),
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
