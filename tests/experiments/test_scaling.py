"""`ceg plan` at several sizes, and the machines' configs."""

import csv
import json

import pytest

from ceg_jax.errors import UserError
from ceg_jax.experiments.reproduction import plan_reproduction
from ceg_jax.hardware import scaling
from ceg_jax.pipeline.config import load_settings


def point(devices, batch_size, stories_per_second, fits=True):
    return scaling.Point("x", "", "", False, 0, 1, 1, devices, batch_size, 1e-4, stories_per_second, 1, 1, fits, "")


def test_the_recommended_size_is_fast_but_neither_wasteful_nor_larger_than_it_needs_to_be():
    one, small, large = point(1, 64, 100), point(8, 64, 690), point(8, 256, 750)
    wasteful, too_large = point(32, 64, 1500), point(32, 4096, 3200, fits=False)
    assert scaling.recommended([one, small, large, wasteful, too_large]) == small
    assert scaling.recommended([one, point(8, 64, 600), large]) == large
    assert scaling.recommended([too_large]) is None


def test_several_sizes_give_a_table_and_a_figure_and_none_is_planned_twice(ceg, world, tmp_path, monkeypatch):
    def plan(*flags, **changes):
        settings = world.settings({"model.memory": "none", "data.knowledge": ""} | changes)
        status, *printed = ceg(
            "plan", "--config=joint", "--device=v5e", "--stages=joint", f"--output={tmp_path}", *flags, *settings
        )
        assert status == 0, printed
        return list(csv.DictReader((tmp_path / "scaling.csv").read_text().splitlines())), *printed

    rows, printed, _ = plan("--devices=1", "--batch_sizes=1,4")
    assert [(row["batch_size"], row["learning_rate"]) for row in rows] == [("1", "0.005"), ("4", "0.01")]
    assert "--config.joint.batch_size=4 --config.joint.learning_rate=0.01" in printed
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "plan.json").read_text())["stages"]["joint"]["steps"] == 100

    more, _, log = plan("--devices=1,2", "--batch_sizes=4")
    assert more[:2] == rows and len(more) == 3 and log.count("planned already") == 1
    other, _, log = plan("--devices=1,2", **{"model.remat": True})
    assert other[:3] == more and [row["remat"] for row in other[3:]] == ["True"] * 2 and "planned already" not in log


@pytest.mark.parametrize("preset", ["gpu_80gb", "gpu_40gb", "tpu"])
def test_a_machines_config_has_the_ablations_and_the_fast_recipe(ceg, preset):
    paper, bart, fast = (load_settings(f"{preset}{name}", {}) for name in ("", ":bart", ":fast"))
    assert (paper.joint.batch_size, paper.joint.learning_rate, paper.model.dtype) == (64, 1.6e-4, "bfloat16")
    assert bart == paper.changed({"model.memory": "none"})
    assert (fast.joint.batch_size, fast.data.max_events_per_story, fast.model.dtype) == (64, 4, "bfloat16")
    commands = ceg("sweep", f"--config={preset}", "--variants=ceg,bart", "--dry_run")[1].splitlines()
    assert [command.split()[2] for command in commands] == [f"--config={preset}:{v}" for v in ("ceg", "ceg", "bart")]


def test_a_reproduction_takes_a_machines_config_for_ceg_and_leaves_the_baselines_their_own(tmp_path):
    works = plan_reproduction(["ceg", "no_emotion", "gpt2"], 1, {}, tmp_path, "tpu")
    assert [work.launches[0].config for work in works] == ["tpu:ceg", "tpu:ceg", "tpu:no_emotion", "gpt2:gpt2"]
    with pytest.raises(UserError, match="fast has no variant no_emotion"):
        plan_reproduction(["ceg", "no_emotion"], 1, {}, tmp_path, "fast")
