"""Runs that began when the word-level baselines chose their checkpoint by BLEU-1."""

import pytest

from ceg_jax.baselines.former_choice import with_former_choice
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
