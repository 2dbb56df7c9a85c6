"""Installs outside the checkout, on a second Python, with the newest libraries that the ranges allow and no torch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny
from tests.processes import ROOT

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout[-20_000:]
    return done.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    from_pyenv = next(Path.home().glob(".pyenv/versions/3.12*/bin/python"), None)
    python = os.environ.get("SECOND_PYTHON") or from_pyenv or shutil.which("python3.12")
    assert python, "Set SECOND_PYTHON to a Python 3.12."
    folder = tmp_path_factory.mktemp("environment")
    run(python, "-m", "venv", folder)
    yield folder / "bin"
    shutil.rmtree(folder)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_quickstart_runs_from_an_install(environment, tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", f"--outdir={tmp_path}", ROOT)
    run(environment / "pip", "uninstall", "-y", "ceg-jax")
    run(environment / "pip", "install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    assert "torch" not in run(environment / "pip", "list").split()

    tiny.write_bart(tmp_path / "bart", max_position_embeddings=512)
    in_a_fresh_folder = {"cwd": tmp_path, "env": os.environ | {"XLA_FLAGS": "--xla_backend_optimization_level=0"}}
    run(environment / "ceg", "train", "--config=quickstart", "--config.model.pretrained=bart", **in_a_fresh_folder)
    assert json.loads((tmp_path / "runs/quickstart/test/metrics.json").read_text())["stories"] == 4
    run(environment / "ceg", "report", "runs/quickstart", "--output=report.html", **in_a_fresh_folder)


def test_the_tests_pass_on_the_second_python(environment):
    run(environment / "pip", "install", "-e", f"{ROOT}[dev]")
    print(run(environment / "python", "-c", "import sys, jax; print(sys.version, jax.__version__)"))
    quick = {name: value for name, value in os.environ.items() if name not in ("CEG_SLOW_TESTS", "XLA_FLAGS")}
    command = [environment / "pytest", "-q", "-n", "2", "--dist=loadfile", "-m", "not slow"]
    print(run(*command, cwd=ROOT, env=quick).splitlines()[-1])
