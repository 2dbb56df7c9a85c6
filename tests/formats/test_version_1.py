"""What format version 1 stored still opens. The files in v1/ are a record: never write them again."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from ceg_jax import Story, load_model
from ceg_jax.pipeline.config import load_settings
from ceg_jax.pipeline.experiment import open_run
from ceg_jax.storage.run_folder import RunFolder
from ceg_jax.training.checkpoints import Checkpoints
from tests.tiny import read_lines, write_lines

V1 = Path(__file__).parent / "v1"
TRAIN = ["train", "--config=settings.py", "--workdir=run"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    return Path("run")


def test_the_saved_model_gives_the_loss_that_it_gave(run):
    model = load_model(run / "model")
    stories = [
        Story(tuple(s["story"]), s["target"], tuple(s["origin_sentence"]))
        for s in read_lines(run / "labelled/test.txt")
    ]
    recorded = json.loads(Path("evaluation/metrics.json").read_text())
    losses = jax.jit(model.loss)(model.params, model.batch(stories))
    assert float(losses.total) == pytest.approx(recorded["event_loss"] + recorded["ending_loss"], abs=1e-4)
    assert [relation.name for relation in load_model(run / "teacher/model").relations] == ["wants", "feels", "needs"]


def test_the_finished_run_opens_and_compares(ceg, run):
    assert "is finished already" in ceg(*TRAIN)[2]
    assert ceg("compare", run, "evaluation")[0] == 0


def test_the_run_continues_from_its_checkpoint(ceg, run):
    (run / "joint" / "best").mkdir()  # as it stood before the best step's weights became the model
    shutil.copy(run / "model" / "weights.safetensors", run / "joint" / "best" / "1.safetensors")
    for part in ("model", "test"):
        shutil.rmtree(run / part)
    status, _, log = ceg(*TRAIN)
    assert status == 0 and "Continuing the joint model from step 4" in log
    assert log.count("warning") == log.count("are all in lower case")  # as a barely trained model's endings may be
    before, now = (load_model(folder / "model").params["embedding"] for folder in (V1 / "run", run))
    assert (before == now).all()
    assert json.loads((run / "model" / "model.json").read_text())["release_tokens"] is True
    assert "is finished already" in ceg(*TRAIN)[2]  # its record is of the new format by now


def test_the_run_is_extended(ceg, run):
    restored, restore = [], Checkpoints.restore

    def remembering(*arguments):
        state = restore(*arguments)
        restored.append(np.array(state.params["embedding"]))
        return state

    better = mock.patch("ceg_jax.family.generation.score_endings", return_value={"bleu_1": 100})
    with mock.patch.object(Checkpoints, "restore", remembering), better:
        status, _, log = ceg("train", "--extend=run", "--workdir=longer", "--config.joint.epochs=5")
    assert status == 0 and "is missing" not in log
    losses = [line["loss"] for line in read_lines(Path("longer/joint/metrics.jsonl")) if "loss" in line]
    assert json.loads(Path("longer/model/model.json").read_text())["release_tokens"] is True
    assert len(losses) == 5 and 0 < losses[4] < losses[3]
    # Adam moves a weight by about the rate, which has fallen to a fifth of 0.01.
    assert np.abs(load_model("longer/model").params["embedding"] - restored[0]).max() == pytest.approx(0.002, rel=0.1)


def test_the_run_is_not_extended_without_the_log_that_has_its_dev_scores(ceg, run):
    (run / "joint" / "metrics.jsonl").unlink()
    status, _, log = ceg("train", "--extend=run", "--workdir=longer", "--config.joint.epochs=5")
    assert status == 2 and "nothing else records that model's dev score" in log


@pytest.mark.parametrize(
    ("change", "message"),
    [("joint.schedule=constant", "joint.schedule was 'linear'"), ("model.family=seq2seq", "model.family was 'ceg'")],
)
def test_a_key_that_the_run_lacks_counts_as_its_default(ceg, run, change, message):
    status, _, log = ceg(*TRAIN, f"--config.{change}")
    assert status == 2 and message in log


def test_a_run_of_a_newer_format_is_refused(ceg, run):
    (run / "config.json").write_text('{"format_version": 4}')
    for command in (TRAIN, ["compare", run]):
        status, _, log = ceg(*command)
        assert status == 2 and "format version 4" in log


def test_the_counts_beside_labels_are_read(ceg, run):
    shutil.copy("label_counts.json", run / "labelled")
    write_lines(run / "labelled/test.txt", read_lines(run / "labelled/test.txt")[:3])
    status, _, log = ceg("evaluate", "--predictions=run/test/predictions.jsonl", "--data=run/labelled/test.txt")
    assert status == 2 and "3 of the 4 stories" in log


def test_a_score_says_that_the_models_stories_are_unknown(ceg, run):
    table = ceg("evaluate", "--model=run/model", "--data=stories", "--output=out")[1]
    assert "seen in training unknown" in " ".join(table.split())


def test_a_run_that_began_from_a_teacher_needs_no_pretrained_model(run):
    changes = {"joint.init": "run/teacher/model", "model.pretrained": "./gone", "data.stories": "run/labelled"}
    settings = load_settings("settings.py", changes | {"data.knowledge": ""})
    plan, teacher = open_run(replace(settings, began_in_version_2=True)), load_model(run / "teacher/model").params
    start = plan.initial_params(RunFolder(run), teacher)
    assert jax.tree.all(jax.tree.map(np.array_equal, start["generation_decoder"], teacher["inference_decoder"]))
    assert not plan.starting_points()
