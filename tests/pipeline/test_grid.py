"""`ceg sweep --grid`."""

import csv
import shlex
from pathlib import Path

import pytest

from ceg_jax.cli import launching
from ceg_jax.pipeline.config import load_settings, parse_overrides
from ceg_jax.storage.run_folder import FORMAT_VERSION, RunFolder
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
        ("joint.learning_rate=1e-4,2e-4", ["labels", None, None]),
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


@pytest.mark.parametrize(
    "flags",
    [
        "--grid=teacher.epochs=1,2 --config.data.stories={world}/labelled",
        "--grid=teacher.epochs=1,2 --config.model.memory=none",
        "--grid=teacher.learning_rate=1,2 --config.teacher.model=saved",
        "--grid=model.inference_init=pretrained,teacher --config.data.stories={world}/labelled",
        "--grid=model.relation_types=event,emotion --config.model.memory=none",
        "--grid=decode.top_p=0.5,0.9",
        "--grid=decode.temperature=0.5,1",
        "--grid=decode.seed=1,2",
        "--grid=decode.seed=1,2 --config=seq2seq",
        "--grid=decode.length_penalty=1,2",
        "--grid=endings.learning_rate=1e-4,2e-4",
        "--grid=endings.epochs=1,2 --config.joint.init=saved",
        "--grid=joint.select_by=loss,bleu_1 --config.joint.evals_per_epoch=0",
        "--grid=joint.keep_checkpoint=true,false",
        "--grid=joint.micro_batch_size=1,2",
    ],
)
def test_a_grid_over_a_key_that_no_run_reads_is_refused(ceg, world, flags):
    status, _, log = ceg("sweep", "--dry_run", *flags.format(world=world.root).split())
    assert status == 2 and f"No model of this sweep reads {flags.split('=')[1]}" in log


@pytest.mark.parametrize(
    "flags",
    [
        "--grid=joint.learning_rate=1e-4,0.0001,2e-4",
        "--grid=data.max_train_stories=8,1000,2000",
        "--grid=data.max_test_stories=0,1000",
        "--grid=data.max_train_stories=8,16 --config.data.max_labelled_stories=4",
        "--grid=data.max_labelled_stories=0,1000",
        "--grid=data.max_events_per_story=0,100",
        "--grid=model.keep_events=100,200",
        "--grid=joint.max_steps=0,100000",
        "--grid=joint.epochs=1,2 --config.joint.max_steps=3",
        "--grid=teacher.epochs=1,2 --config.teacher.max_steps=3",
        "--grid=joint.batch_size=1000,2000",
        '--grid=model.relation_types="event,emotion","emotion,event"',
        "--grid=model.pretrained={world}/bart,{world}/./bart/",
        "--grid=model.dropout=none,0.1 --config.model.pretrained={world}/bart",
        "--grid=data.knowledge=,sample",
        "--grid=data.exclude_eval_stories=true,false --config=seq2seq",
        "--grid=model.vocabulary=50000,60000 --config=seq2seq",
        "--variants=ceg,no_emotion --config.model.memory=none",
    ],
)
def test_two_values_that_give_one_run_are_refused(ceg, world, flags):
    status, _, log = ceg("sweep", "--dry_run", *flags.format(world=world.root).split())
    assert status == 2 and "would give the same run, given" in log


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("--grid=decode.seed=1,2 --config=tcvae", 2),
        ("--grid=decode.length_penalty=1,2 --config.decode.beams=2", 2),
        ("--grid=data.max_train_stories=8,16 --config.data.max_labelled_stories=4 --config.endings.epochs=1", 2),
        ("--grid=decode.samples=0,4 --grid=decode.top_p=0.5,0.9", 3),
        ("--grid=model.memory=none,states --grid=teacher.epochs=1,2", 3),
        ("--grid=endings.epochs=0,1 --grid=endings.batch_size=2,4", 3),
        ("--grid=data.max_train_stories=4,16 --grid=joint.batch_size=4,8", 3),
    ],
)
def test_each_different_run_gets_one_row(ceg, flags, rows):
    assert [stop for stop, _ in planned(ceg, *flags.split()).values()].count(None) == rows


def test_the_fast_recipe_has_one_teacher_whose_weights_start_each_seed(ceg):
    runs = planned(ceg, "--config=fast", "--seeds=1,2")
    assert list(runs) == ["labels", "ceg/seed-1", "ceg/seed-2", "bart/seed-1", "bart/seed-2"]
    found = {name: (s.data.stories, s.teacher.model, s.endings.epochs) for name, (stop, s) in runs.items() if not stop}
    assert found["ceg/seed-1"] == found["ceg/seed-2"] == ("sweep/labels/labelled", "sweep/labels/teacher/model", 1)
    assert found["bart/seed-1"] == ("sample", "", 1)


@pytest.mark.parametrize("key", ["data.max_labelled_stories", "data.max_events_per_story"])
def test_fewer_labels_are_taken_from_the_most(ceg, key):
    runs = planned(ceg, "--config=fast", f"--grid={key}=2,8")
    assert [(stop, settings.flat()[key]) for stop, settings in runs.values()][1:] == [
        ("labels", 8),
        (None, 2),
        (None, 8),
    ]
    assert {settings.teacher.model for _, settings in list(runs.values())[1:]} == {"sweep/labels/teacher/model"}


@pytest.mark.parametrize(
    ("grid", "teachers"),
    [("endings.epochs=0,1", 1), ("model.inference_init=pretrained,teacher", 1), ("model.release_tokens=false,true", 2)],
)
def test_of_the_fast_recipes_keys_only_the_token_layout_needs_another_teacher(ceg, grid, teachers):
    runs = planned(ceg, "--config=fast", f"--grid={grid}")
    assert [stop for stop, _ in runs.values()] == ["labels"] * teachers + [None] * 2
    assert all(
        bool(s.teacher.model) == (s.options.inference_init == "teacher") for stop, s in runs.values() if not stop
    )


def test_a_sweep_that_an_earlier_release_began_keeps_its_token_layout(ceg, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_lines(Path("sweep/ceg/seed-1/config.json"), [{"format_version": 2, "settings": {"seed": 1}}])
    runs = planned(ceg, "--variants=ceg,bart", "--seeds=1,2")
    assert next(iter(runs)) == "labels" and all(settings.options.release_tokens for _, settings in runs.values())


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
                RunFolder(Path("sweep") / name).write_record(settings.flat(), {}, {}, FORMAT_VERSION)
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
def test_the_fast_recipe_trains_on_a_part_of_shared_labels(ceg, world, tmp_path, monkeypatch):
    monkeypatch.setattr(launching, "call", lambda arguments: (ceg(*arguments)[0], False))  # shares what it compiles
    settings = world.settings({"teacher.max_steps": 2, "joint.epochs": 1, "decode.samples": 0})
    flags = ["--config=fast", "--grid=data.max_events_per_story=1,2", f"--workdir={tmp_path}", "--format=csv"]
    status, table, log = ceg("sweep", *flags, *settings)
    assert status == 0 and len(table.splitlines()) == 3, log
    assert len(list(tmp_path.glob("*/seed-44/test/metrics.json"))) == 2
    assert [len(list(tmp_path.rglob(part))) for part in ("teacher", "labelled")] == [1, 1]


@pytest.mark.long
def test_a_grid_runs_with_one_teacher(ceg, world, tmp_path):
    settings = world.settings({"teacher.max_steps": 2, "joint.epochs": 1})
    command = ["sweep", "--config=joint", "--grid=data.max_train_stories=2,3", f"--workdir={tmp_path}", "--format=csv"]
    status, table, log = ceg(*command, *settings)
    assert status == 0, log
    names = [row["Variant"] for row in csv.DictReader(table.splitlines())]
    seen = [tiny.read_lines(tmp_path / name / "seed-44/joint/metrics.jsonl")[0]["stories"] for name in names]
    assert seen == [2, 3]
    assert (tmp_path / "data.max_train_stories.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "data.max_train_stories.png").read_bytes().startswith(b"\x89PNG")
    assert [len(list(tmp_path.rglob(part))) for part in ("teacher", "labelled")] == [1, 1]
