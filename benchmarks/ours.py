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
from ceg_jax.batching.ragged import offsets_of, spans
from ceg_jax.ceg.config import ModelConfig
from ceg_jax.ceg.examples import Examples
from ceg_jax.ceg.family import CegFamily
from ceg_jax.devices import runtime, sharding
from ceg_jax.family.base import Family
from ceg_jax.family.run import make_stage
from ceg_jax.hardware.workload import prompts_of, random_weights, untokenised, writer_on
from ceg_jax.pipeline.config import load_settings
from ceg_jax.settings import Compute, DecodeOptions
from ceg_jax.training.ceiling import matmul_rates
from ceg_jax.training.input import prefetch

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
    settings = baselines.RECIPES.get(job.task) or load_settings("joint", {}).joint
    settings = dataclasses.replace(settings, batch_size=job.batch_size, micro_batch_size=job.micro_batch_size, **steps)
    stage = make_stage(spec, settings, examples, mesh, seed=0)
    packer, shapes, stories = stage.batches.packer, stage.batches.shapes, job.stories(len(examples))
    state, update, requests = stage.initial_state(random_weights(spec)), stage.update, stage.requests()

    def build(step: int) -> Any:
        return sharding.place_by_pack(packer.batch(stories[step], shapes), mesh)

    compile_seconds = sum(_seconds(functools.partial(stage.compiled, build(step))) for step in range(job.steps))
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
        inference = writer.write_events(prompts, examples.events.lengths(events) - prompts.prompt_lengths)
        if job.task == "decode":
            writer.write_endings(inference, options, examples.endings.lengths(stories) - 2)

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
