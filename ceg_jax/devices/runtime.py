"""Settings of the compiler and of the process."""

import ctypes
import gc
import os
import platform
from pathlib import Path
from typing import Any

import jax

JAX_THAT_KNOWS_THE_OPTIONS = ((0, 10), (0, 11), (0, 12))  # XLA refuses an option that it does not know
# At Python's 700, a batch's many small lists have it search all of a run's stories for cycles again and again.
OBJECTS_BETWEEN_COLLECTIONS = 100_000
CPU_OPTIONS = {
    # Its library's fused reductions are slower here than XLA's own loops.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "cse_barrier_expander",  # it would drop optimisation barriers before loops are fused
}
GPU_OPTIONS = {
    # cuBLAS's products need no compiling, and add a bias for free unless XLA merges them.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_dot_merger_threshold_mb": 0,
    # Whole gradients stay in memory while they wait to be scattered together.
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**23,
}


def configure() -> None:
    """Keeps compiled programs between runs. Call it before JAX's first computation."""
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
    if "://" in jax.config.values["jax_compilation_cache_dir"]:  # XLA's cache of tuned GPU kernels must be local
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ceg-jax"


def compiler_options(platform: str) -> dict[str, Any]:
    """Given to each program, since XLA_FLAGS would also reach the libraries of other platforms."""
    if platform == "tpu" or jax.__version_info__[:2] not in JAX_THAT_KNOWS_THE_OPTIONS:
        return {}
    return CPU_OPTIONS if platform == "cpu" else GPU_OPTIONS


def release_freed_memory() -> None:
    """Compiling, loading and saving leave gigabytes that glibc holds on to, and that a step's buffer cannot reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
