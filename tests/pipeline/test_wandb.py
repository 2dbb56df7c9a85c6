"""Weights & Biases, offline: the tests read back the files that `wandb sync` would upload."""

import json
import re
import shutil
import signal
import struct
import sys
from pathlib import Path
from unittest import mock

import pytest

from ceg_jax.training.loop import Trainer
from tests.processes import ROOT, on_two_hosts
from tests.tiny import read_lines

WATCHED = {"log.wandb": "endings"}
BLOCK, HEADER = 32768, 7  # a .wandb file is a LevelDB log, after a header of its own


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """Nothing may contact a host: no server, no error reports, and no probing of the machine and its cloud."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for part in ("STATS", "META", "MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB_X_DISABLE_{part}", "true")
    for folder in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{folder}", str(tmp_path))
    yield
    if hasattr(sys.modules.get("wandb"), "teardown"):
        sys.modules["wandb"].teardown()


def launches(folder):
    """Returns each launch's records, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record

    def records(content):
        at, whole = HEADER, b""
        while at < len(content):
            _, size, kind = struct.unpack_from("<IHB", content, at)
            whole += content[at + HEADER : (at := at + HEADER + size)]
            if kind in (1, 4):  # a whole record, or its last part
                yield Record.FromString(whole)
                whole = b""
            at += left if (left := -at % BLOCK) < HEADER else 0

    return [list(records(file.read_bytes())) for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"))]


def of_kind(records, kind):
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def logged(records, stage):
    rows = [values(row.item) for row in of_kind(records, "history")]
    lines = [{key.split("/")[1]: row[key] for key in row if key.startswith(f"{stage}/")} for row in rows]
    return list(filter(None, lines))


@pytest.mark.long
def test_a_continued_run_continues_its_curves_in_one_wandb_run(ceg, world, tmp_path, monkeypatch):
    import wandb

    steps = {"teacher.max_steps": 4, "endings.epochs": 2, "joint.max_steps": 6, "joint.evals_per_epoch": 1}
    run, record = tmp_path / "runs" / "mine", Trainer._record

    def interrupted(self, launched):
        if (self.folder.name, launched.step) == ("joint", 3):
            signal.raise_signal(signal.SIGINT)
        record(self, launched)

    monkeypatch.setattr(Trainer, "_record", interrupted)
    assert "Run the same command again" in ceg(*world.train(run, steps | WATCHED))[2]
    with wandb.init(project="the caller's", dir=tmp_path / "own") as own:
        assert ceg(*world.train(run, steps | WATCHED))[0] == 0
        assert wandb.run is own
        own.log({"still": 1})  # raises if the run has been finished
    assert "is finished already" in ceg(*world.train(run, steps | WATCHED))[2]

    first, second = launches(tmp_path)
    begun, continued = (of_kind(records, "run")[0] for records in (first, second))
    assert begun.run_id == continued.run_id and (begun.project, begun.display_name) == ("endings", "runs/mine")
    assert values(begun.config.update)["joint/max_steps"] == 6
    assert [of_kind(records, "exit")[0].exit_code for records in (first, second)] == [1, 0]
    axes = {metric.glob_name: metric.step_metric for metric in of_kind(second, "metric")}
    for stage in ("teacher", "endings", "joint"):
        assert logged(first + second, stage) == read_lines(run / stage / "metrics.jsonl") != []
        assert axes[f"{stage}/*"] == f"{stage}/step"
    [scores] = logged(second, "test")
    assert scores["ending_perplexity"] == json.loads((run / "test/metrics.json").read_text())["ending_perplexity"]
    assert not any(b"baked" in file.read_bytes() for file in tmp_path.glob("wandb/offline*/**/*") if file.is_file())


@pytest.mark.long
def test_only_the_lead_host_logs(world, tmp_path):
    on_two_hosts(world.train_joint(tmp_path / "run", WATCHED))
    [records] = launches(tmp_path)
    assert [line["step"] for line in logged(records, "joint")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.long
@pytest.mark.parametrize("failing", ["wandb.init", "wandb.Run.log", "wandb.Run.finish"])
def test_a_failure_there_is_one_warning_and_the_run_finishes(ceg, world, tmp_path, failing):
    with mock.patch(failing, side_effect=ConnectionError("It is gone")):
        status, _, log = ceg(*world.train_joint(tmp_path / "run", WATCHED))
    assert status == 0 and (tmp_path / "run/test/metrics.json").exists()
    assert len(re.findall("warning: Weights & Biases failed.*It is gone", log)) == 1


def test_a_missing_package_is_refused_before_any_work(ceg, world, trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    status, _, log = ceg(*world.train(tmp_path / "run", WATCHED))
    assert status == 2 and 'pip install ".[wandb]"' in log and not (tmp_path / "run").exists()
    assert ceg(*world.train(trained))[0] == 0


def test_a_name_that_no_project_can_have_is_refused_before_any_work(ceg, world, tmp_path):
    status, _, log = ceg(*world.train(tmp_path / "run", {"log.wandb": "team/endings"}))
    assert status == 2 and "WANDB_ENTITY" in log and not (tmp_path / "run").exists()


def test_a_run_from_before_the_key_is_still_the_same_run(ceg, tmp_path, monkeypatch):
    for version in ("v1", "v3"):
        shutil.copytree(ROOT / "tests" / "formats" / version, tmp_path / version)
    monkeypatch.chdir(tmp_path / "v3")
    assert "log.wandb" not in Path("run/config.json").read_text()
    assert "is finished already" in ceg("train", "--config=settings.py", "--workdir=run", "--config.log.wandb=a")[2]


def test_a_sweeps_folders_keep_their_names(ceg, tmp_path):
    def folders(*flags):
        return re.findall(r"--workdir=(\S+)", ceg("sweep", "--variants=ceg,blind_teacher", "--dry_run", *flags)[1])

    assert folders("--config.log.wandb=endings") == folders()
    assert any("labels-" in folder for folder in folders())
