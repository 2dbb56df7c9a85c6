"""Process-wide settings for the commands and benchmarks. The Python API leaves them to its caller."""

import ctypes
import importlib.util
import os
import platform
from pathlib import Path
from typing import Any

import jax

# XLA's CPU backend hands reductions to a library whose fused kernels are slower here than XLA's own loops.
CPU_FLAGS = "--xla_cpu_experimental_ynn_fusion_type=individual_dot --xla_cpu_prefer_vector_width=512"
JAX_THAT_KNOWS_THE_FLAGS = ((0, 10), (0, 11))  # XLA aborts on a flag that it does not know


def configure() -> None:
    """Call it before JAX's first computation."""
    if _knows_the_flags() and _only_the_cpu() and CPU_FLAGS not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = f"{CPU_FLAGS} {os.environ.get('XLA_FLAGS', '')}".strip()
    _keep_compiled_programs()


def compiler_options(platform: str) -> dict[str, Any]:
    if platform == "tpu" or not _knows_the_flags():
        return {}
    if platform == "cpu":  # it otherwise drops optimisation barriers before it fuses loops
        return {"xla_disable_hlo_passes": "cse_barrier_expander"}
    # cuBLAS's products need no compiling, and add a bias for free unless XLA merges them.
    return {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}


def release_freed_memory() -> None:
    """Compiling, loading and saving leave gigabytes that glibc holds on to, and that a step's buffer cannot reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _only_the_cpu() -> bool:
    """Told without starting JAX. An accelerator's library reads XLA_FLAGS too, and may be built without the CPU's."""
    if platforms := jax.config.values["jax_platforms"]:
        return platforms == "cpu"
    plugins = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    return not (plugins or {"TPU_LIBRARY_PATH", "PJRT_NAMES_AND_LIBRARY_PATHS"} & os.environ.keys())


def _knows_the_flags() -> bool:
    return jax.__version_info__[:2] in JAX_THAT_KNOWS_THE_FLAGS


def _keep_compiled_programs() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ceg-jax" / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(cache))
