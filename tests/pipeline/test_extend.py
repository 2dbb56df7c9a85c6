"""`ceg train --extend`."""

import errno
import itertools
import json
import shlex
import shutil
from unittest import mock

import jax
import numpy as np
import pytest

from ceg_jax import load_model
from ceg_jax.cli import main
from ceg_jax.training.loop import DevPass, DevResult
from tests import tiny

RECIPE = {"joint.max_steps": 0, "joint.schedule": "constant"}


@pytest.fixture(scope="module")
def earlier(world, trained, tmp_path_factory):
    """Three steps, on labels of its own."""
    folder = tmp_path_factory.mktemp("extend") / "earlier"
    shutil.copytree(trained / "teacher" / "model", folder.with_name("teacher"))
    labelling = {"data.knowledge": "", "teacher.model": folder.with_name("teacher")}
    assert main(world.train(folder, RECIPE | labelling | {"joint.epochs": 3})) == 0
    return folder


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def training_of(run):
    return json.loads((run / "model" / "model.json").read_text())["training"]


def test_an_extended_run_ends_as_an_unbroken_one(ceg, world, earlier, tmp_path):
    before, longer, unbroken = files_of(earlier), tmp_path / "longer", tmp_path / "unbroken"
    command = ["train", f"--extend={earlier}", f"--workdir={longer}", "--config.joint.epochs=6"]
    status, _, log = ceg(*command)
    assert status == 0 and "from step 3" in log and "labelling" not in log and files_of(earlier) == before
    assert ceg(*world.train_joint(unbroken, RECIPE | {"joint.epochs": 6, "data.stories": earlier / "labelled"}))[0] == 0
    runs = longer, unbroken
    jax.tree.map(np.testing.assert_array_equal, *(load_model(run / "model").params for run in runs))
    logs = [[line["loss"] for line in tiny.read_lines(run / "joint" / "metrics.jsonl")] for run in runs]
    assert logs[0] == logs[1] and len(logs[0]) == 6
    [extended] = training_of(longer)["extends"]
    assert (extended["steps"], extended["settings"]["joint.epochs"]) == (3, 3)
    assert "is finished already" in ceg(*command)[2]
    for other in (f"--workdir={unbroken}", f"--extend={unbroken}"):
        assert "does not extend" in ceg(*command, other)[2]
    assert not [key for key in training_of(unbroken)["settings"] if key.startswith("teacher.")]


def test_the_refusal_of_more_epochs_gives_a_command_that_works(ceg, world, trained, tmp_path):
    assert "--extend" not in ceg(*world.train(trained, {"joint.epochs": 99}))[2]
    status, _, log = ceg(*world.train(trained, {"joint.epochs": 101}))
    command = shlex.split(log.partition("finished: ceg ")[2].replace("=NEW", f"={tmp_path}"))
    assert status == 2 and f"--extend={trained}" in command
    status, _, log = ceg(*command)
    assert status == 0 and "Training the teacher" not in log
    last = tiny.read_lines(tmp_path / "joint" / "metrics.jsonl")[-1]
    assert (last["step"], last["learning_rate"]) == (101, pytest.approx(0.01 / 101, rel=1e-3))


def test_the_earlier_best_model_stays_unless_it_is_matched(ceg, world, tmp_path, monkeypatch):
    scores = iter([5.0, 9.0, 1.0, 2.0, 9.0, 3.0])
    monkeypatch.setattr("ceg_jax.family.generation.score_endings", lambda *_: {"bleu_1": next(scores)})
    runs = [tmp_path / str(epochs) for epochs in (3, 4, 6)]
    assert ceg(*world.train_joint(runs[0], RECIPE | {"joint.epochs": 3, "joint.evals_per_epoch": 1}))[0] == 0
    for last, run in itertools.pairwise(runs):
        assert ceg("train", f"--extend={last}", f"--workdir={run}", f"--config.joint.epochs={run.name}")[0] == 0
    found = [(record["step"], record["steps"], record["dev"]["bleu_1"]) for record in map(training_of, runs)]
    assert found == [(2, 3, 9), (2, 4, 9), (5, 6, 9)]
    assert len({(run / "model" / "weights.safetensors").read_bytes() for run in runs[:2]}) == 1
    assert [earlier["steps"] for earlier in training_of(runs[2])["extends"]] == [3, 4]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Raise joint.epochs"),
        (["--config.joint.epochs=6", "--config.joint.max_steps=2"], "end at step 2"),
        (["--config.joint.epochs=6", "--config.joint.batch_size=2"], "joint.batch_size was 4"),
        (["--config.joint.epochs=6", "--config.data.max_train_stories=2"], "the contents of data.stories differ"),
        (["--config=joint"], "not allowed with"),
    ],
)
def test_what_would_not_extend_it_is_refused(ceg, earlier, tmp_path, flags, message):
    status, _, log = ceg("train", f"--extend={earlier}", f"--workdir={tmp_path}", *flags)
    assert status == 2 and message in log and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("removed", "message"), [("joint/checkpoints", "joint.init="), ("model", "has not finished"), ("", "is not a run")]
)
def test_only_a_finished_run_with_its_checkpoint_is_extended(ceg, earlier, tmp_path, removed, message):
    copy = shutil.copytree(earlier, tmp_path / "copy")
    shutil.rmtree(copy / removed)
    status, _, log = ceg("train", f"--extend={copy}", f"--workdir={tmp_path / 'new'}", "--config.joint.epochs=6")
    assert status == 2 and message in log


def test_a_run_is_never_extended_in_or_inside_its_own_folder(ceg, earlier, tmp_path):
    before = files_of(earlier)
    (tmp_path / "link").symlink_to(earlier / "joint")
    inside = earlier, earlier / "longer", earlier / "joint/checkpoints/3/new", tmp_path / "link" / "new"
    for workdir in ([], *([f"--workdir={folder}"] for folder in inside)):
        status, _, log = ceg("train", f"--extend={earlier}", *workdir, "--config.joint.epochs=6")
        assert status == 2 and "new --workdir" in log and files_of(earlier) == before


@pytest.mark.parametrize(("select_by", "scores"), [("bleu_1", [5, 9, 1, 1, 2]), ("loss", [5, 1, 9, 9, 2])])
def test_the_earlier_best_model_stays_without_the_earlier_log(ceg, world, tmp_path, monkeypatch, select_by, scores):
    results = (DevResult({"bleu_1": 0, select_by: score}, []) for score in scores)
    monkeypatch.setattr("ceg_jax.family.run.dev_pass", lambda *_: DevPass(lambda params: next(results), 1, select_by))
    short, long = tmp_path / "short", tmp_path / "long"
    choosing = {"joint.epochs": 3, "joint.evals_per_epoch": 1, "joint.select_by": select_by}
    assert ceg(*world.train_joint(short, RECIPE | choosing))[0] == 0
    (short / "joint" / "metrics.jsonl").unlink()
    assert ceg("train", f"--extend={short}", f"--workdir={long}", "--config.joint.epochs=4")[0] == 0
    assert (training_of(long)["step"], training_of(long)["dev"][select_by]) == (2, scores[1])
    assert len({(run / "model" / "weights.safetensors").read_bytes() for run in (short, long)}) == 1


def test_a_checkpoint_before_the_last_step_is_not_extended(ceg, earlier, tmp_path):
    checkpoints = shutil.copytree(earlier, tmp_path / "copy") / "joint" / "checkpoints"
    (checkpoints / "3").rename(checkpoints / "2")
    status, _, log = ceg("train", f"--extend={tmp_path}/copy", f"--workdir={tmp_path}/new", "--config.joint.epochs=6")
    assert status == 2 and "no longer has its last checkpoint" in log


def test_a_full_disk_gets_a_plain_message(ceg, earlier, tmp_path):
    with mock.patch("shutil.copyfile", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        status, _, log = ceg("train", f"--extend={earlier}", f"--workdir={tmp_path}", "--config.joint.epochs=6")
    assert status == 2 and f"could not be copied to {tmp_path} (No space left on device)." in log
