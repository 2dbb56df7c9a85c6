import csv
import functools
import hashlib
import json
import shlex

import numpy as np
import pytest

from ceg_jax import UserError
from ceg_jax.ceg.sweeps import SharedLabels, shapes_labels
from ceg_jax.evaluation.metrics import SCORE_KEYS
from ceg_jax.experiments.sweep import default_variants, summarise
from ceg_jax.pipeline.config import implied_settings, load_settings, parse_overrides, variants_of
from tests import tiny


def test_a_dry_run_has_one_teacher_for_all_variants_but_the_blind_one(ceg, tmp_path):
    status, output, _ = ceg("sweep", "--seeds=1,2", "--dry_run", f"--workdir={tmp_path / 'a sweep'}")
    commands = [shlex.split(line) for line in output.splitlines()]
    assert status == 0 and not list(tmp_path.iterdir())
    assert ["--stop_after=labels" in command for command in commands] == [True] * 2 + [False] * 18
    runs = {
        command[3].removeprefix(f"--workdir={tmp_path / 'a sweep'}/"): load_settings(
            command[2].removeprefix("--config="), parse_overrides(command[4:])
        )
        for command in commands[2:]
    }
    seeing, blind = (command[3].removeprefix("--workdir=") + "/labelled" for command in commands[:2])
    sources = {name.split("/")[0]: settings.data.stories for name, settings in runs.items()}
    assert (sources.pop("bart"), sources.pop("blind_teacher"), set(sources.values())) == ("sample", blind, {seeing})
    assert runs["no_emotion/seed-2"].options.relation_types == "event,location,possession,attribute"
    assert (runs["no_joint/seed-2"].options.memory, runs["no_joint/seed-2"].seed) == ("text", 2)


@pytest.mark.long
def test_a_sweep_continues_shares_its_labels_and_ends_with_a_table(ceg, world, trained, tmp_path):
    changes = {"data.knowledge": "", "teacher.model": trained / "teacher" / "model", "joint.max_steps": 6}
    command = ["sweep", f"--workdir={tmp_path}", "--format=csv", *world.settings(changes)]
    for line in ceg(*command, "--variants=no_joint", "--dry_run")[1].splitlines()[:1]:
        assert ceg(*shlex.split(line)[1:])[0] == 0
    [labels] = tmp_path.glob("labels*/labelled/train.txt")
    written_at = labels.stat().st_mtime_ns

    status, table, _ = ceg(*command, "--variants=ceg", "--seeds=1,2")
    assert status == 0 and labels.stat().st_mtime_ns == written_at and len(list(tmp_path.glob("labels*"))) == 1
    runs = [tmp_path / "ceg" / f"seed-{seed}" for seed in (1, 2)]
    scores = [json.loads((run / "test" / "metrics.json").read_text())["distinct_1"] for run in runs]
    [row] = csv.DictReader(table.splitlines())
    assert (row["Variant"], row["Seeds"]) == ("ceg", "2")
    assert row["DISTINCT-1"] == f"{np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f}"
    assert len({tiny.read_lines(run / "joint" / "metrics.jsonl")[0]["loss"] for run in runs}) == 2


def test_variants_of_other_families_need_no_labels_and_a_new_model_key_needs_no_new_teacher(ceg, tmp_path):
    (tmp_path / "mixed.py").write_text(
        """
from ceg_jax import load_config
VARIANTS = ["ceg", "text", "gpt2", "seq2seq"]
def get_config(variant="ceg"):
    return load_config({"ceg": "joint", "text": "ablation:no_joint"}.get(variant, variant))
"""
    )
    commands = ceg("sweep", f"--config={tmp_path / 'mixed.py'}", "--dry_run")[1].splitlines()
    assert ["--stop_after=labels" in command for command in commands] == [True, False, False, False, False]
    assert ["labels/labelled" in command for command in commands[1:]] == [True, True, False, False]
    assert not shapes_labels("model.a_later_key")


def test_a_machines_config_sweeps_the_fast_recipe_only_if_it_is_named(ceg):
    assert default_variants("gpu_80gb") == default_variants("tpu") == variants_of("ablation")
    assert ":fast" not in ceg("sweep", "--config=gpu_80gb", "--dry_run")[1]
    assert "gpu_80gb:fast" in ceg("sweep", "--config=gpu_80gb", "--variants=fast", "--dry_run")[1]


@pytest.mark.parametrize("config", ["gpt2", "grf", "iega", "seq2seq", "tcvae"])
def test_a_baseline_sweeps_the_variant_of_its_own_name(config):
    assert config in default_variants(config)


def test_a_labels_folder_keeps_the_name_that_version_1_gave_it(tmp_path):
    own = {"model.pretrained": "other", "model.dtype": "bfloat16"}
    labels = SharedLabels(functools.partial(load_settings, "joint"), {}, implied_settings("ceg"), tmp_path)
    [labelling] = labels.preparations(own, load_settings("joint", own), {})
    digest = hashlib.sha256(b'["model.pretrained", "other"]["model.dtype", "bfloat16"]').hexdigest()
    assert labelling.workdir.name == f"labels-{digest[:8]}"


def finished(folder, score, *, seed=1, story="Al ran.", **metrics):
    tiny.write_lines(folder / "config.json", [{"format_version": 3, "settings": {"seed": seed}}])
    tiny.write_lines(folder / "test/predictions.jsonl", [{"story": [story], "target": "He won.", "ending": str(score)}])
    tiny.write_lines(folder / "test/metrics.json", [dict.fromkeys(SCORE_KEYS, score) | metrics])
    return folder


def test_the_spread_is_the_sample_standard_deviation(tmp_path):
    runs = [finished(tmp_path / str(score), score, seed=score) for score in (1, 2, 6)]
    header, rows = summarise({"a": runs, "b": runs[:1]})
    assert [row[:3] for row in rows] == [["a", "3", "3.00 ± 2.65"], ["b", "1", "1.00"]] and "Note" not in header


def test_the_table_says_which_rows_do_not_compare(tmp_path):
    first = finished(tmp_path / "a", 1)

    def note(name, score, **options):
        return summarise({"a": [first], name: [finished(tmp_path / name, score, **options)]})[1][1][-1]

    assert note("twin", 1) == "the very same results as a"
    assert note("other", 2, story="Bo ran.") == "not comparable: its own 1 story"
    assert (
        note("seen", 2, seen_in_training=1, settings={"sample": True}) == "trained on 1 of these stories; sample data"
    )
    with pytest.raises(UserError, match="same seed"):
        summarise({"a": [first, tmp_path / "twin"]})
    with pytest.raises(UserError, match="at bleu_1"):
        note("damaged", 2, bleu_1="high")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--variants=ceg,nope", "no variant nope"),
        ("--seeds=1,x", "not a whole number"),
        ("--config=joint", "VARIANTS"),
        ("--config.model.memory=states", "no_joint sets model.memory itself"),
    ],
)
def test_a_mistake_is_refused_before_any_run_starts(ceg, tmp_path, flag, message):
    status, _, log = ceg("sweep", flag, f"--workdir={tmp_path}")
    assert status == 2 and message in log and not list(tmp_path.iterdir())


def test_a_blind_teacher_is_refused_where_no_teacher_would_run(ceg, world, tmp_path):
    settings = world.settings({"data.stories": world.root / "labelled", "data.knowledge": ""})
    for command in (["sweep", "--variants=ceg,blind_teacher"], ["train", "--config=ablation:blind_teacher"]):
        status, _, log = ceg(*command, f"--workdir={tmp_path}", *settings)
        assert status == 2 and "would change nothing" in log and not list(tmp_path.iterdir())


def test_the_labels_folder_does_not_depend_on_how_the_data_is_named(ceg, world):
    plans = [
        ceg("sweep", "--variants=ceg", "--dry_run", *world.settings({"data.stories": f"{world.root}/{name}"}))[1]
        for name in ("stories", "./stories/")
    ]
    assert [shlex.split(plan)[3] for plan in plans] == ["--workdir=runs/sweep/labels"] * 2
