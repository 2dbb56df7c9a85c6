"""What a stage costs, from the programs that a run would compile for it. None of them is run."""

import collections
import dataclasses
import math
import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ceg_jax.batching.batches import Shape
from ceg_jax.decoding import search
from ceg_jax.decoding.writer import FILLER, Devices, Written, compiled
from ceg_jax.devices import runtime, sharding
from ceg_jax.family.base import Family
from ceg_jax.hardware.arithmetic import arithmetic_of
from ceg_jax.hardware.machine import Machine
from ceg_jax.hardware.roofline import least_seconds
from ceg_jax.nn.ops import rounded_weights
from ceg_jax.training.step import Stage

STEPS_SAMPLED = 256


@dataclass(frozen=True)
class Program:
    """The compiler's own plan, or for a described TPU its arithmetic. Bytes are for one device."""

    text: str  # empty if it was not compiled
    least_seconds: float
    argument_bytes: int
    output_bytes: int  # less those that take an argument's place
    scratch_bytes: int

    @classmethod
    def of(cls, compiled: Any, machine: Machine, trips: Sequence[int] = (), hosts: int = 1) -> "Program":
        memory = compiled.memory_analysis()
        outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        seconds = least_seconds(text := compiled.as_text(), machine.rates, trips, hosts)
        return cls(text, seconds, memory.argument_size_in_bytes, outputs, memory.temp_size_in_bytes)

    @classmethod
    def uncompiled(cls, traced: Any, machine: Machine, trips: Sequence[int], argument_bytes: int) -> "Program":
        """Its scratch space includes its results."""
        found = arithmetic_of(traced, machine.rates, trips)
        return cls("", found.seconds, argument_bytes, 0, found.scratch_bytes)

    @property
    def peak_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes + self.scratch_bytes


@dataclass(frozen=True)
class Cost:
    """What a whole stage costs."""

    steps: int  # updates, or batches decoded
    flop: float  # that the model needs: no padding, and nothing computed twice
    least_seconds: float
    peak_bytes: int  # of one device
    fixed_bytes: int  # the part of the peak that a smaller batch would not lower
    stories_at_once: int  # on a device in training, and on a host in decoding
    main: Program  # at its commonest shape


def programs_of(
    traced: Sequence[tuple[Any, Sequence[int]]], state: Any, machine: Machine, hosts: int = 1
) -> list[Program]:
    """Each trace comes with the turns of its loops, and takes `state`. They compile side by side, a core each."""
    if not machine.devices:
        return [Program.uncompiled(one, machine, trips, bytes_on_a_device(state)) for one, trips in traced]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        futures = [(threads.submit(one.lower().compile), trips) for one, trips in traced]
    programs = [Program.of(future.result(), machine, trips, hosts) for future, trips in futures]
    runtime.release_freed_memory()
    return programs


def bytes_on_a_device(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def training_cost(stage: Stage, flops: Callable[[Any], float], machine: Machine) -> Cost:
    """Compiles the commonest shape for the time, and the largest for the memory."""
    batches, division = stage.batches, stage.batches.packer.division
    shapes, flop = collections.Counter[Shape](), 0.0
    sample = np.random.default_rng(0).permutation(batches.steps)[:STEPS_SAMPLED] + 1
    for step in sample.tolist():
        shape = batches.packer.shape_for(table := batches.table(step), batches.shapes)
        shapes[shape] += 1
        flop += flops(batches.fill(step, table, shape))
    [(commonest, _)] = shapes.most_common(1)
    largest = max([commonest, *shapes, *batches.shapes], key=lambda shape: shape.work)

    traced = [(traced_step(stage, shape), ()) for shape in dict.fromkeys([commonest, largest])]
    state = stage.abstract_state()
    programs = programs_of(traced, state, machine, machine.hosts)
    size = sum(count * shape.work for shape, count in shapes.items()) / len(sample) / commonest.work
    return Cost(
        steps=batches.steps,
        flop=flop / len(sample) * batches.steps,
        least_seconds=programs[0].least_seconds * size * batches.steps,
        peak_bytes=max(program.peak_bytes for program in programs),
        fixed_bytes=bytes_on_a_device((state, state.params)),  # the gradient is as large as the weights
        stories_at_once=division.packs_per_micro_batch * division.stories_per_pack,
        main=programs[0],
    )


def traced_step(stage: Stage, shape: Shape) -> Any:
    packer = stage.batches.packer
    return stage.traced(packer.fill(packer.deal(np.zeros((1, 0), np.int64))[0], shape))


@dataclass(frozen=True)
class _Call:
    signature: Hashable  # the same for calls that share a compiled program
    traced: Any
    trips: list[int]
    size: int  # of its arguments and results, in elements


class _DryRun(Devices):
    """Notes each call. What a search writes is made up, as long as its limit; all other results are only shapes."""

    calls: list[_Call]

    def call(self, program: Callable[..., Any], *packed: Any, **static: Any) -> Any:
        traced = compiled(program, self.mesh, **static).trace(self.params, packed)
        results = sharding.abstract(traced.out_info, self.mesh, sharding.BY_PACK)
        shapes = tuple(array.shape for array in jax.tree.leaves((packed, results)))
        limits = _find(search.Items, packed)[0].limits if _find(Written, results) else None
        trips = [] if limits is None else search.search_trips(limits)
        self.calls.append(_Call((program, shapes), traced, trips, sum(map(np.prod, shapes))))

        def made_up(node: Any) -> Any:
            if not isinstance(node, Written):
                return node
            written: dict[str, Any] = {"tokens": np.full(node.tokens.shape, FILLER), "lengths": limits}
            return dataclasses.replace(node, **written)

        return jax.tree.map(made_up, results, is_leaf=_is(Written))


def decoding_cost(
    spec: Family, mesh: Mesh, stories: int, batches: Sequence[Callable[[Devices], float]], machine: Machine
) -> Cost:
    """Estimates one batch of `stories` on one host. Each of the sample `batches` decodes itself, and returns its FLOP.

    Each program compiles at its commonest shape, and the costliest at its largest too, for the memory.
    """
    params = jax.eval_shape(lambda params: rounded_weights(params, spec.compute), spec.param_shapes())
    params = sharding.abstract(params, mesh, jax.P())
    dry_run, calls, flops = _DryRun(params, mesh), [], []
    for decode in batches:
        dry_run.calls = []
        flops.append(decode(dry_run))
        calls.append(dry_run.calls)

    by_program = list(zip(*calls, strict=True))
    usual = list(map(_commonest, by_program))
    # The first search, which is the events' if there are any, holds the largest cache and does the most work.
    main = next(index for index, call in enumerate(usual) if call.trips)
    largest = max(by_program[main], key=lambda call: call.size)
    distinct = {call.signature: call for call in (largest, *usual)}
    traced = [(call.traced, call.trips) for call in distinct.values()]
    programs = dict(zip(distinct, programs_of(traced, params, machine), strict=True))

    weights = held = peak = bytes_on_a_device(params)
    for call in [*usual[:main], largest, *usual[main + 1 :]]:
        # A batch's results stay until it is done.
        held += bytes_on_a_device(sharding.abstract(call.traced.out_info, mesh, sharding.BY_PACK))
        peak = max(peak, held + programs[call.signature].scratch_bytes)
    return Cost(
        steps=1,
        flop=float(np.mean(flops)),
        least_seconds=sum(programs[call.signature].least_seconds for call in usual),
        peak_bytes=peak,
        fixed_bytes=weights,
        stories_at_once=stories,
        main=programs[usual[main].signature],
    )


def _commonest(calls: Sequence[_Call]) -> _Call:
    counts = collections.Counter(call.signature for call in calls)
    return max(calls, key=lambda call: counts[call.signature])


def _find(kind: type, tree: Any) -> list[Any]:
    return list(filter(_is(kind), jax.tree.leaves(tree, _is(kind))))


def _is(kind: type) -> Callable[[Any], bool]:
    return lambda node: isinstance(node, kind)
