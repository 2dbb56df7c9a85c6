"""Building the next batches while the devices work. Each host builds only its own packs, in a shape common to all."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from ceg_jax.batching.batches import Batches, Shape
from ceg_jax.devices import hosts, sharding

STEPS_AGREED_AT_ONCE = 32  # hosts agree through their devices, which holds up the queue of steps
S = TypeVar("S")
T = TypeVar("T")

AHEAD = 2


@dataclass(frozen=True)
class _Draft:
    """This host's packs of a step, in the shape that it would choose alone."""

    step: int
    table: np.ndarray
    shape: Shape
    batch: Any
    cost: float


def placed_batches(
    batches: Batches, steps: range, mesh: Mesh, cost: Callable[[Any], float]
) -> Iterator[tuple[Any, float]]:
    """Yields each step's batch on the devices, with its `cost` summed over the parts.

    All hosts must draw from it together.
    """
    packs = sharding.own_packs(batches.packer.division.packs, mesh)
    at_once = STEPS_AGREED_AT_ONCE if jax.process_count() > 1 else 1

    def draft(step: int) -> _Draft:
        table = batches.table(step)
        shape = batches.packer.shape_for(table, batches.shapes, packs)
        batch = batches.fill(step, table[packs], shape)
        return _Draft(step, table[packs], shape, batch, cost(batch))

    def agreed() -> Iterator[tuple[_Draft, list[Shape], float]]:
        # This runs in the caller's thread, so the exchange has the same place among the steps on every host.
        firsts = range(0, len(steps), at_once)
        for drafts in prefetch(lambda first: list(map(draft, steps[first : first + at_once])), firsts):
            by_host = hosts.gather([(mine.shape, mine.cost) for mine in drafts])
            for mine, *parts in zip(drafts, *by_host, strict=True):
                yield mine, [type(mine.shape)(*shape) for shape, _ in parts], sum(spent for _, spent in parts)

    def place(agreement: tuple[_Draft, list[Shape], float]) -> tuple[Any, float]:
        mine, chosen, total = agreement
        shape = batches.common_shape(mine.step, chosen)
        batch = mine.batch if shape == mine.shape else batches.fill(mine.step, mine.table, shape)
        return sharding.place_own_packs(batch, mesh), total

    return prefetch(place, agreed())


def prefetch(build: Callable[[S], T], steps: Iterable[S]) -> Iterator[T]:
    """Builds ahead in a thread, since a fork could deadlock once JAX has started."""
    with ThreadPoolExecutor(max_workers=1) as thread:
        futures = (thread.submit(build, step) for step in steps)
        queue = collections.deque(itertools.islice(futures, AHEAD))
        while queue:
            queue.extend(itertools.islice(futures, 1))
            yield queue.popleft().result()
