"""The fastest that this device multiplies matrices: the measure of utilisation."""

import functools
import time

import jax
import numpy as np

from ceg_jax import runtime
from ceg_jax.nn.compute import Compute
from ceg_jax.nn.products import product


@functools.cache
def matmul_ceiling(compute: Compute) -> float:
    """FLOP/s of one device: the best of a few large products."""
    return max(matmul_rates(compute, 3))


def matmul_rates(compute: Compute, repeats: int) -> list[float]:
    size = 2048 if jax.default_backend() == "cpu" else 8192
    entries = np.random.default_rng(0).standard_normal((size, size), np.float32)  # constants would run cooler
    matrix, options = jax.device_put(entries.astype(compute.dtype)), runtime.compiler_options(jax.default_backend())
    multiply = jax.jit(lambda left, right: product("ij,jk->ik", left, right, compute), compiler_options=options)
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return [2 * size**3 / time_taken for time_taken in seconds[1:]]
