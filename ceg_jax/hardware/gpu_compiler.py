"""Finding XLA's GPU compiler, which needs no GPU. That must be done before JAX is imported."""

import importlib
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from ceg_jax.errors import UserError

# Off Python's path, since a JAX that sees the plugin and no CUDA prints errors at every start.
FOLDER = Path(sys.prefix) / "gpu-compiler"
PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")


def enable() -> None:
    """Uses the plugin of a GPU install if there is one, and otherwise the one in FOLDER."""
    wanted = metadata.version("jaxlib")
    if wanted not in _versions(sys.path):
        if wanted not in _versions([str(FOLDER)]):
            raise UserError(
                f"Planning for a GPU needs XLA's GPU compiler for jaxlib {wanted} (Linux, 0.6 GB). Install it with "
                f"`make gpu-compiler`, or with: pip install --upgrade --target {shlex.quote(str(FOLDER))} "
                f"{PLUGINS[0]}=={wanted} nvidia-cuda-nvcc-cu12"
            )
        sys.path.insert(0, str(FOLDER))
        os.environ["CUDA_ROOT"] = str(FOLDER / "nvidia" / "cuda_nvcc")
    os.environ["JAX_PLATFORMS"] = "cpu"  # a GPU that is present is left alone
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # these programs are not tuned, and no run may find them
    with loading():
        importlib.import_module("jax")


@contextmanager
def loading() -> Iterator[None]:
    """As it loads, each of the plugin's libraries says that there is no driver, and no setting stops it."""
    with tempfile.TemporaryFile("w+", errors="replace") as said, os.fdopen(os.dup(2), "w") as stderr:
        os.dup2(said.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            said.seek(0)
            stderr.writelines(line for line in said if "cudart_stub" not in line and "InitializeLog" not in line)


def _versions(path: list[str]) -> list[str]:
    return [found.version for plugin in PLUGINS for found in metadata.distributions(name=plugin, path=path)]
