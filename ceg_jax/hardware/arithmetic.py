"""A program's cost from its trace alone, for a TPU: its compiler is not at hand, so there are no kernels to count.

The time is that of the products and of the traffic between chips, at their peaks. The memory is the most that is live
at once, with no fusion. Both count the padding to a TPU's tiles.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from ceg_jax.batching.packing import round_up
from ceg_jax.hardware.roofline import Rates

TILE = (8, 128)  # to which an array's last two axes are padded
MATRIX_UNIT = 128  # to which a product's inner and last axes are padded


@dataclass(frozen=True)
class Arithmetic:
    seconds: float
    scratch_bytes: int  # of one device, beside the program's arguments
    flop: float
    padded_flop: float


def arithmetic_of(traced: Any, rates: Rates, trips: Sequence[int] = ()) -> Arithmetic:
    """Counts what one device does under the program's `shard_map`. `trips` are the turns of its `while` loops."""
    whole = dce_jaxpr(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.jaxpr.outvars))[0]
    [mapped] = (step for step in whole.eqns if step.primitive.name == "shard_map")
    program, seconds, flop, padded = mapped.params["jaxpr"], 0.0, 0.0, 0.0
    for step, runs in _steps(program, 1, iter(trips)):
        if step.primitive.name == "dot_general":
            needed, done = _product_flop(step)
            flop, padded = flop + runs * needed, padded + runs * done
            seconds += runs * max(done / rates.flops, _bytes([*step.invars, *step.outvars]) / rates.memory)
        elif step.primitive.name in ("psum", "all_gather", "reduce_scatter"):
            axes = step.params.get("axes") or step.params["axis_name"]
            group = math.prod(mapped.params["mesh"].shape[axis] for axis in np.atleast_1d(axes).tolist())
            sent = max(_bytes(step.invars), _bytes(step.outvars)) * (group - 1) / group
            seconds += runs * sent * (2 if step.primitive.name == "psum" else 1) / rates.link
    return Arithmetic(seconds, _most_live(program), flop, padded)


def _steps(program: Any, runs: int, trips: Iterator[int]) -> Iterator[tuple[Any, int]]:
    for step in program.eqns:
        yield step, runs
        is_while = step.primitive.name == "while"
        turns = next(trips, 1) if is_while else step.params["length"] if step.primitive.name == "scan" else 1
        for inner in core.jaxprs_in_params(step.params):
            yield from _steps(inner, runs * turns, trips)


def _product_flop(step: Any) -> tuple[float, float]:
    """Returns the FLOP that a product needs, and those that the matrix unit does for it."""
    (summed, _), (batched, _) = step.params["dimension_numbers"]
    left, right = (operand.aval for operand in step.invars)
    inner, batch = (math.prod(left.shape[axis] for axis in axes) for axes in (summed, batched))
    rows, columns = (operand.size // (inner * batch) for operand in (left, right))
    tiled = min(round_up(a, TILE[0]) * round_up(b, MATRIX_UNIT) for a, b in ((rows, columns), (columns, rows)))
    return 2.0 * batch * inner * rows * columns, 2.0 * batch * round_up(inner, MATRIX_UNIT) * tiled


def _most_live(program: Any) -> int:
    last_use = {value: n for n, step in enumerate(program.eqns) for value in step.invars if isinstance(value, core.Var)}
    last_use |= {value: len(program.eqns) for value in program.outvars if isinstance(value, core.Var)}
    live, most = list[Any](), 0
    for n, step in enumerate(program.eqns):
        within = max(map(_most_live, core.jaxprs_in_params(step.params)), default=0)
        most = max(most, sum(size for _, size in live) + max(within, _bytes(step.outvars)))
        live += [(last_use.get(value, n), _bytes([value])) for value in step.outvars]
        live = [(last, size) for last, size in live if last > n]
    return most


def _bytes(values: Sequence[Any]) -> int:
    return sum(_tiled_size(value.aval.shape) * value.aval.dtype.itemsize for value in values)


def _tiled_size(shape: tuple[int, ...]) -> int:
    """The compiler chooses which axes come last, so this takes the two that waste least."""
    axes = [size for size in shape if size > 1]
    pairs = itertools.permutations(axes, 2)
    growth = min((round_up(a, TILE[0]) * round_up(b, TILE[1]) / (a * b) for a, b in pairs), default=1)
    return round(math.prod(shape) * growth)
