"""Our side of a measurement: the product's own step and decoder, with random weights."""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks import baselines
from benchmarks.job import MATMULS, Job, Result, peak_host_bytes, serve
from benchmarks.workload import SIZES
from ceg_jax import runtime, sharding
from ceg_jax.batching.ragged import offsets_of, spans
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.experiments.workload import prompts_of, random_weights, untokenised, writer_on
from ceg_jax.families.base import Family
from ceg_jax.families.ceg.config import ModelConfig
from ceg_jax.families.ceg.examples import Examples
from ceg_jax.families.ceg.family import CegFamily
from ceg_jax.families.fitting import Setup
from ceg_jax.nn.compute import Compute
from ceg_jax.pipeline.config import load_settings
from ceg_jax.training.ceiling import matmul_rates
from ceg_jax.training.feed import prefetch
from ceg_jax.training.state import initial_state
from ceg_jax.training.step import Programs

STEPS_OF_A_REAL_RUN = 1000  # the shapes are those that a run of this length would choose


def run(job: Job) -> Result:
    compute, examples = Compute(job.dtype, remat=job.remat), Examples.load(Path(job.workload))
    mesh = sharding.make_mesh(job.fsdp, jax.devices()[: job.devices])
    if job.task in baselines.RECIPES:
        spec = baselines.spec(job.task, job.size).with_compute(compute)
        return _train(job, spec, baselines.pairs(examples, spec), mesh)
    ceg = untokenised(ModelConfig(SIZES[job.size], compute=compute)).fused(mesh)
    return (_train if job.task == "train" else _decode)(job, ceg, examples, mesh)


def _train(job: Job, spec: Family, examples: Any, mesh: Mesh) -> Result:
    steps: dict[str, Any] = dict.fromkeys(("epochs", "max_steps"), STEPS_OF_A_REAL_RUN)
    stage = baselines.RECIPES.get(job.task) or load_settings("joint", {}).joint
    stage = dataclasses.replace(stage, batch_size=job.batch_size, micro_batch_size=job.micro_batch_size, **steps)
    setup = Setup.of(spec, stage, examples, mesh, seed=0)
    packer, shapes, stories = setup.batches.packer, setup.batches.shapes, job.stories(len(examples))
    state, update = initial_state(random_weights(spec), setup.recipe, mesh), Programs(setup.step())
    requests = sharding.place_by_pack(np.zeros((mesh.size, 2), np.int32), mesh)

    def build(step: int) -> Any:
        return sharding.place_by_pack(packer.batch(stories[step], shapes), mesh)

    compile_seconds = sum(
        _seconds(functools.partial(update.for_inputs, state, build(step), requests)) for step in range(job.steps)
    )
    state, _ = jax.block_until_ready(update(state, build(0), requests))
    rates, seconds, waits = matmul_rates(spec.compute, MATMULS), [], []
    batches = prefetch(build, [0, *range(job.steps)])
    next(batches)
    for _ in range(job.steps):
        start = time.perf_counter()
        batch = next(batches)
        waits.append(time.perf_counter() - start)
        state, _ = jax.block_until_ready(update(state, batch, requests))
        seconds.append(time.perf_counter() - start)
    flops = [spec.flops(packer.batch(step, shapes)) for step in stories]
    return Result(seconds, compile_seconds, _peak_bytes(), _device(), job.dtype, flops, rates, sum(waits))


def _decode(job: Job, spec: CegFamily, examples: Examples, mesh: Mesh) -> Result:
    options = DecodeOptions(beams=job.beams, event_beams=job.beams, samples=job.samples)
    writer = writer_on(mesh, spec.config, random_weights(spec), options, job.batch_size)

    def write(stories: np.ndarray) -> None:
        events = spans(offsets_of(examples.event_counts)[stories], examples.event_counts[stories])
        prompts = prompts_of(examples, stories)
        reading = writer.write_events(prompts, examples.events.lengths(events) - prompts.prompt_lengths)
        if job.task == "decode":
            writer.write_endings(reading, writer.remember(reading), examples.endings.lengths(stories) - 2)

    first, second = (
        [_seconds(functools.partial(write, step)) for step in job.stories(len(examples))] for _ in range(2)
    )
    return Result(second, max(sum(first) - sum(second), 0), _peak_bytes(), _device(), job.dtype)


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
