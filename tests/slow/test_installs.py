"""Fresh installs without torch: the newest libraries that the ranges allow on a second Python, and the oldest."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests import tiny
from tests.processes import ROOT

pytestmark = pytest.mark.slow

# Between them, these use every library that the package needs.
ON_THE_OLDEST = (
    "tests/test_locks.py",
    "tests/test_storage.py",
    "tests/data/test_graphs.py",
    "tests/data/test_sentences.py",
    "tests/data/test_stories.py",
    "tests/data/test_story_files.py",
    "tests/data/test_tokens.py",
    "tests/evaluation/test_compare.py",
    "tests/evaluation/test_further.py::test_each_goes_through_compare_with_several_references",
    "tests/evaluation/test_metrics.py",
    "tests/evaluation/test_report.py::test_the_page_has_scores_and_curves_and_needs_no_other_file",
    "tests/formats/test_version_1.py::test_the_run_is_extended",
    "tests/model/test_download.py::test_a_bart_downloads_by_name_and_then_needs_no_network",
    "tests/model/test_download.py::test_a_failed_download_names_the_file_and_the_cause",
    "tests/training/test_faults.py",
)


def run(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout[-20_000:]
    return done.stdout


def as_quick_tests():
    return {name: value for name, value in os.environ.items() if name not in ("CEG_SLOW_TESTS", "XLA_FLAGS")}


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
    command = [environment / "pytest", "-q", "-n", "2", "--dist=loadfile"]
    # Of the long tests, those of several hosts depend most on JAX's version.
    for chosen in ([], ["-m", "long", "tests/pipeline/test_devices.py", "tests/test_clusters.py"]):
        print(run(*command, *chosen, cwd=ROOT, env=as_quick_tests()).splitlines()[-1])


def test_the_lowest_versions_that_are_allowed_install_together_and_work(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = [*project["dependencies"], *project["optional-dependencies"]["buckets"]]
    assert all(">=" in each for each in ranges)
    # They are pinned, since a resolver that is asked for the lowest passes over a bound that it cannot meet.
    lowest = [each.replace(">=", "==") for each in ranges]
    uv, python = [sys.executable, "-m", "uv"], tmp_path / "venv" / "bin" / "python"
    run(*uv, "venv", f"--python={sys.executable}", tmp_path / "venv")
    run(*uv, "pip", "install", f"--python={python}", *lowest, "pytest", "hypothesis", "-e", ROOT)
    print(
        run(
            python, "-m", "pytest", "-q", "--disable-warnings", *ON_THE_OLDEST, cwd=ROOT, env=as_quick_tests()
        ).splitlines()[-1]
    )
    # The tests above only stand in for `datasets`, which also reads a folder.
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.csv").write_text("text\nAl ran.\n")
    script = "from ceg_jax.data.hub import hub_parts; print(*hub_parts('set')[0].records)"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    assert "Al ran." in run(python, "-c", script, cwd=tmp_path, env=offline)
    shutil.rmtree(tmp_path / "venv")
