"""`ceg sweep --grid`."""

import csv
import shlex
from pathlib import Path

import pytest

from ceg_jax.pipeline.config import load_settings, parse_overrides
from ceg_jax.run_folder import RunFolder
from tests import tiny


def planned(ceg, *flags):
    """Each run's folder, the stage after which it stops, and its settings."""
    status, output, log = ceg("sweep", "--dry_run", "--workdir=sweep", *flags)
    assert status == 0, log
    found = {}
    for _, _, config, workdir, *rest in map(shlex.split, output.splitlines()):
        stop = rest.pop(0).partition("=")[2] if rest[0].startswith("--stop_after") else None
        settings = load_settings(config.partition("=")[2], parse_overrides(rest))
        found[workdir.removeprefix("--workdir=sweep/")] = stop, settings
    return found


def test_sizes_of_training_data_share_the_labels_of_the_largest(ceg):
    runs = planned(ceg, "--grid=data.max_train_stories=8, 16,4", "--seeds=1")
    teacher, labels, *sizes = runs
    assert [stop for stop, _ in runs.values()] == ["teacher", "labels", None, None, None]
    assert sizes == [f"ablation-data.max_train_stories_{size}/seed-1" for size in (8, 16, 4)]
    assert runs[labels][1].teacher.model == f"sweep/{teacher}/teacher/model"
    assert [settings.data.max_train_stories for _, settings in runs.values()] == [0, 16, 8, 16, 4]
    assert {runs[size][1].data.stories for size in sizes} == {f"sweep/{labels}/labelled"}
    assert [stop for stop, _ in planned(ceg, "--grid=data.max_train_stories=8,0").values()] == ["labels", None, None]


@pytest.mark.parametrize(
    ("grid", "stops"),
    [
        ("joint.learning_rate=1e-4,0.0001,2e-4", ["labels", None, None]),
        ("teacher.epochs=1,2", ["labels", "labels", None, None]),
        ("decode.max_new_tokens=20,50", ["labels", "labels", None, None]),
        ("decode.max_new_tokens=20,30", ["teacher", "labels", "labels", None, None]),
        ("model.memory=none,text,states", ["labels", None, None, None]),
        ("model.family=seq2seq,ceg", ["labels", None, None]),
    ],
)
def test_only_what_differs_is_prepared_again(ceg, grid, stops):
    runs = planned(ceg, "--config=joint", f"--grid={grid}")
    assert [stop for stop, _ in runs.values()] == stops
    teachers = [settings for stop, settings in runs.values() if stop and not settings.teacher.model]
    assert len(teachers) == (2 if grid.startswith("teacher") else 1) and next(iter(runs)) == "labels"


def test_a_grid_crosses_its_keys_with_the_variants_whatever_the_flags_order(ceg):
    flags = [
        '--grid=model.relation_types="event,emotion",location',
        "--grid=joint.epochs=1,2",
        "--variants=ceg,no_joint",
    ]
    runs = planned(ceg, *flags)
    assert runs.keys() == planned(ceg, *flags[::-1]).keys()
    found = {(s.options.relation_types, s.joint.epochs, s.options.memory) for stop, s in runs.values() if not stop}
    assert found == {(t, e, m) for t in ("event,emotion", "location") for e in (1, 2) for m in ("states", "text")}


def test_a_grid_that_grows_keeps_the_labels_that_exist(ceg, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def labels_by_size(sizes):
        runs = planned(ceg, f"--grid=data.max_train_stories={sizes}")
        for name, (stop, settings) in runs.items():
            if stop == "labels":
                RunFolder(Path("sweep") / name).write_record(settings.flat(), {})
                for split in ("train", "dev", "test"):
                    tiny.write_lines(Path("sweep") / name / "labelled" / f"{split}.txt", [])
        return {s.data.max_train_stories: s.data.stories for stop, s in runs.values() if not stop}

    first, grown = labels_by_size("8,16"), labels_by_size("4,8,16,20")
    assert {grown[size] for size in (4, 8, 16)} == set(first.values()) and grown[20] != grown[16]
    assert labels_by_size("8,18") == {8: first[8], 18: grown[20]}


def test_a_grid_takes_the_keys_of_a_family_that_a_flag_names(ceg):
    runs = planned(ceg, "--config=joint", "--config.model.family=seq2seq", "--grid=model.layers=1,2")
    assert [settings.options.layers for _, settings in runs.values()] == [1, 2]


def test_paths_give_distinct_folders_inside_the_sweep(ceg):
    runs = planned(ceg, "--config=gpt2", "--grid=model.pretrained=../a/b,../a_b")
    assert [len(Path(name).parts) for name in runs] == [2, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid=joint.epochs"], "give KEY=A,B"),
        (['--grid=model.relation_types="event'], "give KEY=A,B"),
        (["--grid=joint.epoch=1,2"], "Did you mean joint.epochs"),
        (["--grid=data.max_train_stories=1,many"], "data.max_train_stories is 'many'"),
        (["--config=gpt2", "--grid=teacher.epochs=1,2"], "No model of this sweep reads teacher.epochs"),
        (["--grid=model.relation_types=evnt,emotion"], "evnt"),
        (["--grid=seed=1,2"], "--seeds"),
        (["--grid=joint.epochs=1", "--grid=joint.epochs=2"], "twice"),
        (["--grid=joint.epochs=1,2", "--config.joint.epochs=2"], "is in the grid"),
        (["--grid=model.memory=text", "--variants=bart"], "bart sets model.memory itself"),
    ],
)
def test_a_mistake_is_refused_before_any_run_starts(ceg, tmp_path, flags, message):
    status, _, log = ceg("sweep", *flags, f"--workdir={tmp_path}")
    assert status == 2 and message in log and not list(tmp_path.iterdir())


@pytest.mark.long
def test_a_grid_runs_with_one_teacher(ceg, world, tmp_path):
    settings = world.settings({"teacher.max_steps": 2, "joint.epochs": 1})
    command = ["sweep", "--config=joint", "--grid=data.max_train_stories=2,3", f"--workdir={tmp_path}", "--format=csv"]
    status, table, log = ceg(*command, *settings)
    assert status == 0, log
    names = [row["Variant"] for row in csv.DictReader(table.splitlines())]
    seen = [tiny.read_lines(tmp_path / name / "seed-44/joint/metrics.jsonl")[0]["stories"] for name in names]
    assert seen == [2, 3]
    assert [len(list(tmp_path.rglob(part))) for part in ("teacher", "labelled")] == [1, 1]
