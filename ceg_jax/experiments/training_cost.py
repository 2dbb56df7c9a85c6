"""What a stage of training costs, from the step that a run would compile."""

import collections
from typing import Any

import jax
import numpy as np

from ceg_jax import sharding
from ceg_jax.batching.batches import Shape
from ceg_jax.experiments.programs import Cost, abstract, bytes_on_a_device, compile_all
from ceg_jax.experiments.roofline import Rates, least_seconds
from ceg_jax.families.fitting import Setup
from ceg_jax.training.state import TrainState, abstract_state

STEPS_SAMPLED = 256


def training_cost(setup: Setup, rates: Rates) -> Cost:
    """Compiles the commonest shape for the time, and the largest for the memory."""
    batches, division = setup.batches, setup.batches.packer.division
    shapes, flop = collections.Counter[Shape](), 0.0
    sample = np.random.default_rng(0).permutation(batches.steps)[:STEPS_SAMPLED] + 1
    for part in map(batches.part, sample.tolist()):
        shape = part.shape_among(batches.shapes)
        shapes[shape] += 1
        flop += setup.spec.flops(part.fill(shape))
    [(commonest, _)] = shapes.most_common(1)
    largest = max([commonest, *shapes, *batches.shapes], key=lambda shape: shape.work)

    programs = compile_all([lowered_step(setup, shape) for shape in dict.fromkeys([commonest, largest])])
    seconds = least_seconds(programs[0].text, rates)
    size = sum(count * shape.work for shape, count in shapes.items()) / len(sample) / commonest.work
    state = state_of(setup)
    return Cost(
        steps=batches.steps,
        flop=flop / len(sample) * batches.steps,
        least_seconds=seconds * size * batches.steps,
        peak_bytes=max(program.peak_bytes for program in programs),
        fixed_bytes=bytes_on_a_device((state, state.params)),  # the gradient is as large as the weights
        stories_at_once=division.packs_per_micro_batch * division.stories_per_pack,
        main=programs[0],
        main_seconds=seconds,
    )


def lowered_step(setup: Setup, shape: Shape) -> Any:
    empty = setup.batches.packer.part(np.zeros(0, np.int64)).fill(shape)
    inputs = abstract((empty, no_requests(setup.mesh)), jax.NamedSharding(setup.mesh, sharding.BY_PACK))
    return setup.step().lower(state_of(setup), *inputs)


def no_requests(mesh: jax.sharding.Mesh) -> np.ndarray:
    """No host asks to stop, or to save."""
    return np.zeros((mesh.size, 2), np.int32)


def state_of(setup: Setup) -> TrainState:
    return abstract_state(setup.spec.param_shapes(), setup.recipe, setup.mesh)
