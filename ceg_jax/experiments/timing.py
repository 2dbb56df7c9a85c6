"""How long training and decoding take on the devices present, beside the plan's estimate for the same work."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np

from ceg_jax import sharding
from ceg_jax.decoding.devices import Devices
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.experiments import workload
from ceg_jax.experiments.decoding_cost import decoding_cost
from ceg_jax.experiments.machine import Machine
from ceg_jax.experiments.programs import Program
from ceg_jax.experiments.roofline import least_seconds
from ceg_jax.experiments.training_cost import no_requests
from ceg_jax.experiments.workload import writer_on
from ceg_jax.families.ceg.config import ModelConfig
from ceg_jax.families.ceg.decoding.rehearsal import Workload
from ceg_jax.families.ceg.decoding.writer import TokenWriter
from ceg_jax.families.fitting import Setup
from ceg_jax.nn.bart.config import BartConfig
from ceg_jax.nn.compute import Compute
from ceg_jax.pipeline.config import load_settings
from ceg_jax.training.state import initial_state
from ceg_jax.training.step import Programs

CPU_BART = BartConfig(encoder_layers=1, decoder_layers=1)  # a CPU would take many minutes over all six
BYTES_A_STORY = 1e9  # a generous share of a device, in training and in decoding


@dataclass(frozen=True)
class Timing:
    name: str
    stories: int
    seconds: float  # the median
    least_seconds: float
    ceiling_seconds: float  # of the arithmetic that is needed, at the devices' peak
    compile_seconds: float
    planned_bytes: int


class Timer:
    """BART-base with random weights and dropout, on stories of typical lengths."""

    def __init__(self) -> None:
        self._mesh = sharding.make_mesh()
        on_cpu = sharding.platform_of(self._mesh) == "cpu"
        compute = Compute("float32" if on_cpu else "bfloat16")
        self._config = ModelConfig(CPU_BART if on_cpu else BartConfig(), compute=compute)
        self._machine = Machine.present(compute)
        each = 2 if on_cpu else int(np.clip(self._machine.usable_bytes / BYTES_A_STORY // 4 * 4, 4, 32))
        self._stories, self._repeats = each * self._mesh.size, 3 if on_cpu else 20
        self._examples = workload.synthetic(self._stories, self._config.bart.vocab_size)
        self._model = f"{self._config.bart.encoder_layers}+{self._config.bart.decoder_layers} layers, {compute.dtype}"

    def training(self) -> Iterator[Timing]:
        mesh, spec = self._mesh, workload.untokenised(self._config).fused(self._mesh)
        settings = load_settings("joint", {"joint.batch_size": self._stories})
        setup = Setup.of(spec, settings.joint, self._examples, mesh, settings.seed)
        state = initial_state(workload.random_weights(spec), setup.recipe, mesh)
        inputs = sharding.place_by_pack((setup.batches[1], no_requests(mesh)), mesh)
        start = time.perf_counter()
        step = Programs(setup.step()).for_inputs(state, *inputs)
        compile_seconds, program = time.perf_counter() - start, Program.of(step)

        def update() -> None:
            nonlocal state
            state, outcome = jax.block_until_ready(step(state, *inputs))
            if not np.isfinite(outcome.loss):
                raise FloatingPointError(f"The loss is {outcome.loss}.")

        yield Timing(
            name=f"training, {self._model}, fused kernels {'on' if spec.compute.fused else 'off'}",
            stories=self._stories,
            seconds=self._median(update),
            least_seconds=least_seconds(program.text, self._machine.rates),
            ceiling_seconds=self._at_peak(spec.flops(setup.batches[1])),
            compile_seconds=compile_seconds,
            planned_bytes=program.peak_bytes,
        )

    def decoding(self) -> Iterator[Timing]:
        spec, options = workload.untokenised(self._config).fused(self._mesh), DecodeOptions()
        config = spec.config
        batch = Workload.typical(workload.prompts_of(self._examples, np.arange(self._stories)), options)

        def rehearse(devices: Devices) -> float:
            batch.write(TokenWriter(config, devices, options, self._stories), config)
            return batch.flop(config, options)

        start = time.perf_counter()
        cost = decoding_cost(spec, self._mesh, self._stories, [rehearse], self._machine.rates)
        compile_seconds = time.perf_counter() - start
        writer = writer_on(self._mesh, config, workload.random_weights(spec), options, self._stories)
        yield Timing(
            name=f"decoding, {self._model}",
            stories=self._stories,
            seconds=self._median(lambda: batch.write(writer, config)),
            least_seconds=cost.least_seconds,
            ceiling_seconds=self._at_peak(cost.flop),
            compile_seconds=compile_seconds,
            planned_bytes=cost.peak_bytes,
        )

    def _median(self, work: Callable[[], object]) -> float:
        seconds = []
        for _ in range(self._repeats + 1):
            start = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds[1:])

    def _at_peak(self, flop: float) -> float:
        slowdown = 2 if self._config.compute.dtype == "float32" else 1
        return slowdown * flop / self._machine.rates.flops / self._mesh.size
