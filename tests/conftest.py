"""Fixtures for every test."""

import gc
import io
import logging
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import settings

QUICK_COMPILATION = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it does not know
    QUICK_COMPILATION += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"

# Tiny models spend their time compiling, so the quick tests compile without optimising and share what they compile.
if not os.environ.get("CEG_SLOW_TESTS"):
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILATION)
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    gc.set_threshold(200_000)  # tracing makes many objects and little garbage
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        _compiled = tempfile.TemporaryDirectory(prefix="ceg-compiled-")
        os.environ["JAX_COMPILATION_CACHE_DIR"] = _compiled.name

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


class RealData:
    """A folder in which a missing file skips the test that asks for it."""

    def __init__(self, folder):
        self._folder = folder

    def __truediv__(self, name):
        if not (self._folder / name).exists():
            pytest.skip(f"needs {name}, which the project does not ship, in the folder that CEG_TEST_DATA names")
        return self._folder / name


def real_data_folder():
    named = os.environ.get("CEG_TEST_DATA")
    folder = Path(named).expanduser().absolute() if named else Path(__file__).parents[2] / "shared"
    if named and not folder.is_dir():
        raise pytest.UsageError(f"CEG_TEST_DATA names {folder}, which is not a folder.")
    return folder


@pytest.fixture(scope="session")
def shared():
    """Real data and the authors' numbers, which are not ours to pass on."""
    return RealData(real_data_folder())


@pytest.fixture
def warnings():
    """Returns what the package has warned of so far, even after a command has taken over its log."""
    handler, logger = logging.StreamHandler(io.StringIO()), logging.getLogger("ceg_jax")
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    yield handler.stream.getvalue
    logger.removeHandler(handler)


@pytest.fixture(scope="session", autouse=True)
def as_the_commands_run():
    from ceg_jax.devices import runtime

    runtime.configure()


@pytest.fixture(autouse=True)
def bucket():
    """Stands in for gs:// and s3:// in every test, so that no client ever looks for a real service."""
    from tests.buckets import FakeBucket

    return FakeBucket.install()


@pytest.fixture
def traced_anew():
    """A layer is traced once, so a patch would miss it, or outlive its test."""
    import jax

    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def ceg(capsys):
    """Runs a command in this process, and returns its status, standard output and standard error."""
    from ceg_jax.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return (status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    from tests.tiny import World

    return World.create(tmp_path_factory.mktemp("world"))


@pytest.fixture(scope="session")
def trained(world):
    """A finished run whose teacher and joint model know the tiny stories by heart. Tests must not change it."""
    from ceg_jax.cli import main

    assert main(world.train(world.root / "run")) == 0
    return world.root / "run"
