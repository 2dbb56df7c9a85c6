"""The fastest that this device multiplies matrices: the measure of utilisation."""

import functools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

from ceg_jax.devices import runtime
from ceg_jax.nn.ops import einsum
from ceg_jax.settings import Compute

CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # a container's microseconds of CPU, and the period that they are for


@functools.cache
def matmul_ceiling(compute: Compute) -> float:
    """FLOP/s of one device when nothing else wants it: the best of several large products."""
    if jax.default_backend() != "cpu":
        return max(matmul_rates(compute, 50))  # each takes milliseconds, so some escape a busy host's delays
    # The process's own CPU time gives one core's rate, however busy the machine is. Virtual devices share the cores.
    return max(matmul_rates(compute, 3, time.process_time)) * _cores() / jax.local_device_count()


def matmul_rates(compute: Compute, repeats: int, clock: Callable[[], float] = time.perf_counter) -> list[float]:
    size = 2048 if jax.default_backend() == "cpu" else 8192
    entries = np.random.default_rng(0).standard_normal((size, size), np.float32)  # constants would run cooler
    matrix, options = jax.device_put(entries.astype(compute.dtype)), runtime.compiler_options(jax.default_backend())
    multiply = jax.jit(lambda left, right: einsum("ij,jk->ik", left, right, compute), compiler_options=options)
    seconds = []
    for _ in range(repeats + 1):
        start = clock()
        multiply(matrix, matrix).block_until_ready()
        seconds.append(clock() - start)
    return [2 * size**3 / time_taken for time_taken in seconds[1:]]


def _cores() -> float:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # there is no such file, or its quota is "max"
        quota, period = map(int, CPU_QUOTA.read_text(encoding="ascii").split())
        return min(cores, quota / period)
    return cores
