"""How long training and decoding take on the devices present, beside the plan's estimate for the same work."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np

from ceg_jax.ceg.config import ModelConfig
from ceg_jax.decoding.writer import Devices
from ceg_jax.devices import sharding
from ceg_jax.family.run import make_stage
from ceg_jax.hardware import workload
from ceg_jax.hardware.costs import Program, decoding_cost
from ceg_jax.hardware.machine import Machine
from ceg_jax.hardware.workload import writer_on
from ceg_jax.nn.bart import BartConfig
from ceg_jax.settings import SEED, Compute, DecodeOptions, StageSettings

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
        self._mesh = sharding.local_mesh()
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
        stage = make_stage(spec, StageSettings(batch_size=self._stories), self._examples, mesh, SEED)
        state = stage.initial_state(workload.random_weights(spec))
        inputs = sharding.place_by_pack(stage.batches[1], mesh), stage.requests()
        start = time.perf_counter()
        step = stage.compiled(inputs[0])
        compile_seconds, program = time.perf_counter() - start, Program.of(step, self._machine)

        def update() -> None:
            nonlocal state
            state, outcome = jax.block_until_ready(step(state, *inputs))
            if not np.isfinite(outcome.loss):
                raise FloatingPointError(f"The loss is {outcome.loss}.")

        yield Timing(
            name=f"training, {self._model}, fused kernels {'on' if spec.compute.fused else 'off'}",
            stories=self._stories,
            seconds=self._median(update),
            least_seconds=program.least_seconds,
            ceiling_seconds=self._at_peak(spec.flops(stage.batches[1])),
            compile_seconds=compile_seconds,
            planned_bytes=program.peak_bytes,
        )

    def decoding(self) -> Iterator[Timing]:
        spec, options = workload.untokenised(self._config).fused(self._mesh), DecodeOptions()
        prompts = workload.prompts_of(self._examples, np.arange(self._stories))

        def dry_run(devices: Devices) -> float:
            writer = spec.writer(devices, options, self._stories)
            writer.write_to_lengths(prompts, *writer.typical_lengths(prompts))
            return writer.typical_flops(prompts)

        start = time.perf_counter()
        cost = decoding_cost(spec, self._mesh, self._stories, [dry_run], self._machine)
        compile_seconds = time.perf_counter() - start
        writer = writer_on(self._mesh, spec.config, workload.random_weights(spec), options, self._stories)
        yield Timing(
            name=f"decoding, {self._model}",
            stories=self._stories,
            seconds=self._median(lambda: writer.write_to_lengths(prompts, *writer.typical_lengths(prompts))),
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
