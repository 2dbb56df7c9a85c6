"""Each host builds only its own part of a step's batch, and all hosts give theirs the same shape."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from ceg_jax import sharding
from ceg_jax.batching.batches import Batches, Part, Shape
from ceg_jax.training.feed import prefetch

STEPS_AGREED_AT_ONCE = 32  # hosts agree through their devices, which holds up the queue of steps


@dataclass(frozen=True)
class _Draft:
    """A part in the shape that it would choose alone."""

    step: int
    part: Part
    shape: Shape
    batch: Any
    cost: float


def placed_batches(
    batches: Batches, steps: range, mesh: Mesh, cost: Callable[[Any], float]
) -> Iterator[tuple[Any, float]]:
    """Each step's batch on the devices, with its `cost` summed over the parts. All hosts must draw from it together."""
    packs = sharding.own_packs(batches.packer.division.packs, mesh)
    at_once = STEPS_AGREED_AT_ONCE if jax.process_count() > 1 else 1

    def draft(step: int) -> _Draft:
        part = batches.part(step, packs)
        shape = part.shape_among(batches.shapes)
        batch = part.fill(shape)
        return _Draft(step, part, shape, batch, cost(batch))

    def agreed() -> Iterator[tuple[_Draft, list[Shape], float]]:
        # This runs in the caller's thread, so the exchange has the same place among the steps on every host.
        firsts = range(0, len(steps), at_once)
        for drafts in prefetch(lambda first: list(map(draft, steps[first : first + at_once])), firsts):
            hosts = sharding.gather([(mine.shape, mine.cost) for mine in drafts])
            for mine, *parts in zip(drafts, *hosts, strict=True):
                yield mine, [type(mine.shape)(*shape) for shape, _ in parts], sum(spent for _, spent in parts)

    def place(agreement: tuple[_Draft, list[Shape], float]) -> tuple[Any, float]:
        mine, chosen, total = agreement
        shape = batches.common_shape(mine.step, chosen)
        return sharding.place_own_packs(mine.batch if shape == mine.shape else mine.part.fill(shape), mesh), total

    return prefetch(place, agreed())
