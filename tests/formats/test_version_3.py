"""What format version 3 stored still opens. The files in v3/ are a record: never write them again."""

import json
import shutil
from pathlib import Path

import pytest

from tests.tiny import read_lines

FORMATS = Path(__file__).parent


@pytest.fixture
def run(tmp_path, monkeypatch):
    for version in ("v1", "v3"):  # it was trained on the files of version 1
        shutil.copytree(FORMATS / version, tmp_path / version)
    monkeypatch.chdir(tmp_path / "v3")
    return Path("run")


def test_the_saved_model_gives_its_runs_scores(ceg, run):
    assert ceg("evaluate", "--model=run/model", "--data=../v1/stories", "--output=out")[0] == 0
    now, recorded = (json.loads((folder / "metrics.json").read_text()) for folder in (Path("out"), run / "test"))
    assert now["ending_perplexity"] == pytest.approx(recorded["ending_perplexity"], rel=1e-4)
    assert now["seen_in_training"] == recorded["seen_in_training"] == 4


def test_the_run_is_finished_and_can_be_extended(ceg, run):
    assert "is finished already" in ceg("train", "--config=settings.py", "--workdir=run")[2]
    status, _, log = ceg("train", "--extend=run", "--workdir=longer", "--config.joint.epochs=3")
    assert status == 0 and "Continuing the joint model from step 2" in log and "Training the endings" not in log
    assert [line["stories"] for line in read_lines(Path("longer/joint/metrics.jsonl")) if "loss" in line] == [3] * 3


def test_a_checkpoint_that_two_hosts_wrote_in_shards_continues_on_one(ceg, run):
    shutil.rmtree(run / "joint" / "checkpoints")
    Path("two_hosts").rename(run / "joint" / "checkpoints")
    status, _, log = ceg("train", "--extend=run", "--workdir=longer", "--config.joint.epochs=3")
    assert status == 0 and "Continuing the joint model from step 2" in log
    assert log.count("warning") == log.count("are all in lower case")  # as a barely trained model's endings may be
