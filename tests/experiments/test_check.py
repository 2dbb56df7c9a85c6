"""`ceg check` passes on a sound machine, and notices faults that are put into one side."""

import dataclasses
import os
import socket
import subprocess
import sys

import jax
import pytest

from ceg_jax.family.run import make_stage
from ceg_jax.hardware import agreement, checking
from ceg_jax.hardware.agreement import Agreement, Comparison
from ceg_jax.training.checkpoints import Checkpoints
from tests import tiny
from tests.processes import ROOT, finish

WITH_A_SMALL_BART = """
import sys
from ceg_jax import cli
from ceg_jax.devices import runtime
runtime.configure()
from ceg_jax.hardware import agreement, timing
timing.CPU_BART = agreement.BART
sys.exit(cli.main(sys.argv[1:]))
"""


def missed(comparisons):
    return [comparison.name for comparison in comparisons if not comparison.passed]


@pytest.mark.long
def test_two_devices_pass_with_no_download(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", WITH_A_SMALL_BART, "check", f"--output={tmp_path / 'report.txt'}"],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ
        | {"JAX_NUM_CPU_DEVICES": "2", "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_TOKEN": "zq7"},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "report.txt").read_text()
    for part in ("2 x cpu", "gradients, mesh.fsdp=2", "decoded endings", "restored state", "training, ", "decoding, "):
        assert part in report
    assert report == done.stdout and "zq7" not in report


@pytest.mark.long
def test_a_wrong_gradient_a_wrong_decoder_and_a_wrong_restore_are_noticed(monkeypatch):
    def scaled(params, factor):
        return jax.tree.map(lambda array: array * factor, params)

    # Only the devices' side has a micro-batch of several stories, and only it decodes them in order.
    writer_on, restore = agreement.writer_on, Checkpoints.restore

    def with_a_steeper_gradient(*arguments):
        stage = make_stage(*arguments)

        def steeper(params, *rest):
            return stage.model.loss(jax.tree.map(lambda x: x + 0.01 * (x - jax.lax.stop_gradient(x)), params), *rest)

        is_the_devices = stage.settings.micro_batch_size > 1
        return (
            dataclasses.replace(stage, model=tiny.Toy(steeper, stage.model.param_shapes())) if is_the_devices else stage
        )

    def restore_badly(*arguments):
        state = restore(*arguments)
        return dataclasses.replace(state, params=scaled(state.params, 1 + 1e-6))

    factors = iter([1.02, 1])
    monkeypatch.setattr(agreement, "make_stage", with_a_steeper_gradient)
    monkeypatch.setattr(agreement, "writer_on", lambda m, c, p, *rest: writer_on(m, c, scaled(p, next(factors)), *rest))
    monkeypatch.setattr(Checkpoints, "restore", restore_badly)
    machine = Agreement()
    assert missed(machine.training()) == ["gradients, highest precision"]
    assert "decoded events" in missed(machine.decoding())
    assert missed(machine.checkpoints()) == ["restored state"]


def crash():
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("part", "sign"),
    [
        (lambda: [Comparison("losses", 0.2, 0.1)], "MISS"),
        (lambda: [Comparison("losses", float("nan"), 0.1)], "MISS"),
        (crash, "RuntimeError: no kernel image is available"),
    ],
)
def test_a_failed_part_exits_1_and_the_rest_still_run(ceg, tmp_path, monkeypatch, part, sign):
    output, before_the_last = tmp_path / "report.txt", []
    monkeypatch.setattr(Agreement, "training", lambda _: part())
    monkeypatch.setattr(Agreement, "decoding", lambda _: [])
    monkeypatch.setattr(Agreement, "checkpoints", lambda _: before_the_last.append(output.read_text()) or [])
    monkeypatch.setattr(checking.Timer, "__init__", lambda _: None)
    for name in ("training", "decoding"):
        monkeypatch.setattr(checking.Timer, name, lambda _: [])
    assert ceg("check", f"--output={output}")[0] == 1
    assert sign in output.read_text() and "A CHECK FAILED" in output.read_text()
    assert "did not get past saving and restoring" in before_the_last[0]


@pytest.mark.long
def test_each_host_of_a_pod_checks_its_own_devices(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = ["--distributed", f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--num_processes=2"]
    command = [sys.executable, "-c", WITH_A_SMALL_BART, "check", f"--output={tmp_path / 'check.txt'}", *cluster]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT}
    finish(*(subprocess.Popen([*command, f"--process_id={host}"], **pipes) for host in range(2)))
    assert all("Every check passed." in (tmp_path / name).read_text() for name in ("check.txt", "check-1.txt"))


BARE = """
import importlib.metadata, sys

def version(name, real=importlib.metadata.version):
    return real("no-such-package" if name == "ceg-jax" else name)

importlib.metadata.version = version
sys.modules.update(dict.fromkeys(["spacy", "simplemma", "datasets"]))
import benchmarks.ours, benchmarks.speed, ceg_jax.hardware.checking
from ceg_jax.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.long
def test_plans_checks_and_benchmarks_need_no_install_and_no_language_library(world):
    flags = ["plan", "--config=joint", "--device=v5e", *world.settings({"model.memory": "none", "data.knowledge": ""})]
    done = subprocess.run([sys.executable, "-c", BARE, *flags], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
