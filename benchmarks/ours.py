"""Our side of a measurement: the product's own step and decoder, with random weights."""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.job import MATMULS, Job, Result, peak_host_bytes, serve
from ceg_jax import runtime, sharding
from ceg_jax.data.batches import Batch, Batches, Packer
from ceg_jax.data.examples import Examples
from ceg_jax.data.ragged import Ragged, offsets_of, spans
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.decoding.writer import Writer
from ceg_jax.model.ceg import Params, losses, param_shapes
from ceg_jax.model.config import BartConfig, Compute, ModelConfig
from ceg_jax.model.flops import training_flops
from ceg_jax.model.products import rounded_weights
from ceg_jax.training.ceiling import matmul_rates
from ceg_jax.training.feed import prefetch
from ceg_jax.training.fusion import checked_fusion
from ceg_jax.training.state import Recipe, initial_state
from ceg_jax.training.step import Programs, divide, make_step

STEPS_OF_A_REAL_RUN = 1000  # the shapes are those that a run of this length would choose


def run(job: Job) -> Result:
    config = ModelConfig(BartConfig(**job.bart), compute=Compute(job.dtype, remat=job.remat))
    mesh = sharding.make_mesh(job.fsdp, jax.devices()[: job.devices])
    examples = Examples.load(Path(job.workload))
    return (_train if job.task == "train" else _decode)(job, checked_fusion(config, mesh), examples, mesh)


def _train(job: Job, config: ModelConfig, examples: Examples, mesh: Mesh) -> Result:
    division = divide(examples, job.batch_size, mesh, job.micro_batch_size)
    packer, steps = Packer(examples, division), STEPS_OF_A_REAL_RUN
    shapes = Batches(packer, batch_size=job.batch_size, epochs=steps, seed=0, max_steps=steps).shapes
    stories, recipe = job.stories(len(examples)), Recipe(4e-5, steps)
    state = initial_state(_random_params(config), recipe, mesh)
    update = Programs(make_step(functools.partial(losses, config), recipe, mesh, micro_batches=division.micro_batches))
    requests = sharding.place_by_pack(np.zeros((mesh.size, 2), np.int32), mesh)

    def build(step: int) -> Batch:
        return sharding.place_by_pack(packer.batch(stories[step], shapes), mesh)

    compile_seconds = sum(
        _seconds(functools.partial(update.for_inputs, state, build(step), requests)) for step in range(job.steps)
    )
    state, _ = jax.block_until_ready(update(state, build(0), requests))
    rates, seconds, waits = matmul_rates(config.compute, MATMULS), [], []
    batches = prefetch(build, [0, *range(job.steps)])
    next(batches)
    for _ in range(job.steps):
        start = time.perf_counter()
        batch = next(batches)
        waits.append(time.perf_counter() - start)
        state, _ = jax.block_until_ready(update(state, batch, requests))
        seconds.append(time.perf_counter() - start)
    flops = [training_flops(config, packer.batch(step, shapes)) for step in stories]
    return Result(seconds, compile_seconds, _peak_bytes(), _device(), job.dtype, flops, rates, sum(waits))


def _decode(job: Job, config: ModelConfig, examples: Examples, mesh: Mesh) -> Result:
    options = DecodeOptions(beams=job.beams, event_beams=job.beams, samples=job.samples)
    params = jax.device_put(_random_params(config), jax.NamedSharding(mesh, jax.P()))
    writer = Writer(config, rounded_weights(params, config.compute), options, mesh, job.batch_size)

    def write(stories: np.ndarray) -> None:
        events = spans(offsets_of(examples.event_counts)[stories], examples.event_counts[stories])
        lengths = examples.prompt_lengths[events]
        prompts = Ragged(examples.events.values[spans(examples.events.offsets[events], lengths)], offsets_of(lengths))
        chosen = dataclasses.replace(
            examples,
            contexts=examples.contexts.take(stories),
            events=prompts,
            prompt_lengths=lengths,
            event_counts=examples.event_counts[stories],
        )
        reading = writer.write_events(chosen, examples.events.lengths(events) - lengths)
        if job.task == "decode":
            writer.write_endings(reading, writer.remember(reading), examples.endings.lengths(stories) - 2)

    first, second = (
        [_seconds(functools.partial(write, step)) for step in job.stories(len(examples))] for _ in range(2)
    )
    return Result(second, max(sum(first) - sum(second), 0), _peak_bytes(), _device(), job.dtype)


def _random_params(config: ModelConfig) -> Params:
    random = np.random.default_rng(0)
    return jax.tree.map_with_path(
        lambda path, shape: 0.02 * random.standard_normal(shape.shape, np.float32) + (path[-1].key == "scale"),
        param_shapes(config),
    )


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _peak_bytes() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or peak_host_bytes()


def _device() -> str:
    return jax.local_devices()[0].device_kind


if __name__ == "__main__":
    runtime.configure()
    serve(run)
