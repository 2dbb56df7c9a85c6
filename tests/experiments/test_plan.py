"""`ceg plan` for the CPU that is here, against the runs that it describes."""

import dataclasses
import json
import re
import shutil
import sys

import jax
import pytest

from ceg_jax.ceg.batch import training_flops
from ceg_jax.ceg.writer import CegWriter
from ceg_jax.hardware import gpu_compiler, machine
from ceg_jax.hardware.roofline import Rates
from tests import tiny


@pytest.fixture
def plan(ceg, world, tmp_path, monkeypatch):
    """Plans with a BART that has no weights. Returns plan.json's stages, and all that was printed."""
    monkeypatch.setattr(machine, "_measured_rates", lambda compute: Rates(1e11, 1e10, 1e9))
    bart = shutil.copytree(world.root / "bart", tmp_path / "bart", ignore=shutil.ignore_patterns("*.safetensors"))

    def run(stages, changes=None):
        settings = world.settings({"model.pretrained": bart} | (changes or {}))
        status, *printed = ceg("plan", "--config=joint", f"--stages={stages}", f"--output={tmp_path}", *settings)
        assert status == 0, printed
        return json.loads((tmp_path / "plan.json").read_text())["stages"], "".join(printed)

    return run


def test_it_compiles_the_step_that_a_run_does_and_counts_its_work(ceg, plan, world, tmp_path, monkeypatch):
    compile, compiled = jax.stages.Lowered.compile, []
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: compiled.append(self.as_text()) or compile(self))
    assert ceg(*world.train_joint(tmp_path / "run"))[0] == 0
    [by_the_run] = compiled

    labelled = {"data.stories": world.root / "labelled", "data.knowledge": "", "joint.max_steps": 6}
    stages, printed = plan("teacher,joint", labelled)
    assert compiled == [by_the_run] * 2
    assert list(stages) == ["joint"] and "No teacher stage: the stories come with events" in printed
    joint, weights = stages["joint"], (tmp_path / "run/model/weights.safetensors").stat().st_size
    assert joint["steps"] == 6 and joint["fits"] and "estimates" in printed
    assert joint["flop"] == pytest.approx(6 * training_flops(tiny.spec().config, tiny.batch(tiny.spec())))
    assert joint["least_seconds"] == pytest.approx(6 * joint["main_program"]["least_seconds"])
    assert joint["least_seconds"] > joint["flop"] / 0.5e11 and joint["peak_bytes"] > 3 * weights
    assert joint["disk_bytes"] == pytest.approx((3 * 3 + 1) * weights, rel=0.1)
    assert (tmp_path / "joint.hlo.txt").read_text().startswith("HloModule jit_step")


@pytest.mark.long
def test_unlabelled_stories_are_planned_through_every_stage(ceg, plan, world, tmp_path, monkeypatch):
    short = {"teacher.epochs": 2, "joint.epochs": 3, "joint.batch_size": 2, "joint.evals_per_epoch": 1}
    short |= {"decode.batch_size": 3}
    stages, _ = plan("teacher,labelling,joint,decoding", short)

    write_events, batches = CegWriter._write_events, []
    monkeypatch.setattr(
        CegWriter, "_write_events", lambda w, *a: batches.append(w._config.teacher) or write_events(w, *a)
    )
    assert ceg(*world.train(tmp_path / "run", short))[0] == 0
    steps = {
        name: tiny.read_lines(tmp_path / "run" / name / "metrics.jsonl")[-1]["step"] for name in ("teacher", "joint")
    }
    expected = steps | {"labelling": batches.count(True), "decoding": batches.count(False)}
    assert {name: stage["steps"] for name, stage in stages.items()} == expected
    # The test and three dev passes, each a forward pass, beside three epochs of forward and backward.
    assert stages["decoding"]["flop"] == pytest.approx(stages["joint"]["flop"] * 4 / 9, rel=0.25)
    assert "jit_write_events" in (tmp_path / "labelling.hlo.txt").read_text()


@pytest.mark.long
@pytest.mark.parametrize(("stage", "key"), [("joint", "joint.micro_batch_size"), ("decoding", "decode.batch_size")])
def test_a_stage_that_does_not_fit_names_a_setting_with_which_it_does(plan, monkeypatch, stage, key):
    sample = {"data.stories": "sample", "data.knowledge": "", "model.relations": "", "joint.batch_size": 8}
    sample |= {"joint.max_steps": 2, "data.max_test_stories": 8}
    bart = dataclasses.replace(tiny.BART, max_position_embeddings=512)
    monkeypatch.setattr("ceg_jax.ceg.pretrained._read_config", lambda *_: bart)
    needed, present = plan(stage, sample | {key: 8})[0][stage]["peak_bytes"], machine.Machine.present
    monkeypatch.setattr(
        machine.Machine, "present", lambda *a: dataclasses.replace(present(*a), usable_bytes=needed * 0.7)
    )
    sizes = [8]
    while not (planned := plan(stage, sample | {key: sizes[-1]}))[0][stage]["fits"]:
        sizes.append(int(re.search(rf"The {stage} stage does not fit: set {key}=(\d+)", planned[1])[1]))
        assert sizes[-1] < sizes[-2]
    assert len(sizes) in (2, 3) and sizes[-1] > 1  # the advice is an estimate, but not a timid one


def test_stories_with_no_knowledge_yet_are_planned_without_the_teacher(ceg, world, monkeypatch):
    monkeypatch.setattr(machine, "_measured_rates", lambda compute: None)
    status, _, error = ceg("plan", "--config=joint", "--stages=teacher", *world.settings({"data.knowledge": ""}))
    assert status == 2 and "No teacher stage: its cost depends on data.knowledge" in error


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--stages=joint,dev", "There is no stage 'dev'"),
        ("--device=v100", "h100"),
        ("--devices=0", "at least 1"),
        ("--devices=3", "JAX has 1 here"),
        ("--device=A100_80GB", "Install it with `make gpu-compiler`, or with: pip install"),
    ],
)
def test_a_mistake_is_explained(ceg, tmp_path, monkeypatch, flag, message):
    monkeypatch.setattr(gpu_compiler, "FOLDER", tmp_path)
    monkeypatch.setattr(gpu_compiler, "PLUGINS", ("a-plugin-that-is-not-installed",))
    path = list(sys.path)
    status, _, error = ceg("plan", "--config=joint", flag)
    assert status == 2 and message in error and sys.path == path


def test_the_wait_for_the_host_grows_with_the_saves_and_the_dev_passes(ceg, world, tmp_path):
    def waits(changes):
        settings = world.settings({"model.memory": "none", "data.knowledge": "", "joint.epochs": 6} | changes)
        status, printed, _ = ceg("plan", "--config=joint", "--device=v5e", f"--output={tmp_path}", *settings)
        assert status == 0 and "of waiting for the host" in printed
        return [
            stage["waiting_seconds"] for stage in json.loads((tmp_path / "plan.json").read_text())["stages"].values()
        ]

    fewer, more = (waits({"joint.checkpoint_every": n, "joint.evals_per_epoch": int(n == 1)}) for n in (6, 1))
    assert len(more) == 2 and all(0 < less < most for less, most in zip(fewer, more, strict=True))
