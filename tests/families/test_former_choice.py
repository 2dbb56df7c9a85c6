"""Runs that began when the word-level baselines chose their checkpoint by BLEU-1."""

import shutil

import pytest

from ceg_jax.baselines.former_choice import with_former_choice
from ceg_jax.experiments.reproduction import plan_reproduction
from ceg_jax.storage.run_folder import RunFolder
from tests import tiny


def begun(folder, family, select_by, checkpoint=True):
    settings = {"model.family": family, "joint.select_by": select_by}
    tiny.write_lines(folder / "config.json", [{"format_version": 3, "settings": settings}])
    if checkpoint:
        tiny.write_lines(folder / "joint/checkpoints/1/state", [{}])
    return RunFolder(folder)


@pytest.mark.parametrize(
    ("run", "overrides", "expected"),
    [
        (("iega", "bleu_1"), {"seed": "1"}, {"seed": "1", "joint.select_by": "bleu_1"}),
        (("iega", "bleu_1"), {"joint.select_by": "loss"}, {"joint.select_by": "loss"}),
        (("iega", "bleu_1", False), {}, {}),
        (("iega", "loss"), {}, {}),
        (("gpt2", "bleu_1"), {}, {}),
    ],
)
def test_bleu_1_is_kept_only_where_training_began_with_it_and_no_other_is_asked_for(tmp_path, run, overrides, expected):
    assert with_former_choice(overrides, [RunFolder(tmp_path / "new"), begun(tmp_path / "old", *run)]) == expected


def test_a_new_seed_chooses_as_its_systems_earlier_seeds_did(tmp_path):
    begun(tmp_path / "seq2seq/seed-44", "seq2seq", "bleu_1")
    works = plan_reproduction(["seq2seq", "iega"], 2, {}, tmp_path)
    chosen = [[launch.overrides.get("joint.select_by") for launch in work.launches] for work in works]
    assert chosen == [["bleu_1", "bleu_1"], [None, None]]


@pytest.mark.long
def test_a_run_that_began_with_bleu_1_continues_without_being_told(ceg, world, tmp_path):
    keys = {"data.stories": world.root / "stories", "data.exclude_eval_stories": False, "joint.epochs": 2}
    flags = [f"--config.{key}={value}" for key, value in (keys | {"model.width": 8, "model.layers": 1}).items()]
    command = ["train", "--config=seq2seq", f"--workdir={tmp_path}", *flags]
    assert ceg(*command, "--config.joint.select_by=bleu_1")[0] == 0
    for part in ("model", "test"):
        shutil.rmtree(tmp_path / part)
    status, _, log = ceg(*command, "--config.joint.select_by=loss")
    assert status == 2 and "joint.select_by was 'bleu_1'" in log
    status, _, log = ceg(*command)
    assert status == 0 and "Continuing" in log and "best dev BLEU-1" in log
