"""Process-wide settings for the commands and benchmarks. The Python API leaves them to its caller."""

import os
from pathlib import Path

import jax


def configure() -> None:
    _keep_compiled_programs()


def _keep_compiled_programs() -> None:
    if jax.config.jax_compilation_cache_dir is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ceg-jax" / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(cache))
