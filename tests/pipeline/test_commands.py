"""The commands that run a saved model, on the one that knows the tiny stories by heart."""

import csv
import dataclasses
import functools
import io
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
import sacrebleu

from ceg_jax import load_model
from ceg_jax.ceg.model import CEG
from ceg_jax.ceg.relations import PAPER_RELATIONS
from ceg_jax.cli import main
from ceg_jax.family.saved import load_params, load_spec, save_model
from ceg_jax.pipeline.cloze import Accuracy
from tests import tiny

CAP = "--max_new_tokens=12"


def test_evaluate_writes_what_the_runs_own_test_wrote_and_the_losses(ceg, world, trained, tmp_path):
    data = f"--data={world.root / 'labelled'}"
    status, table, messages = ceg("evaluate", f"--model={trained / 'model'}", data, f"--output={tmp_path}", CAP)
    assert status == 0 and "100.0000" in table and "losses: 1/1 batches" in messages
    assert (tmp_path / "predictions.jsonl").read_text() == (trained / "test" / "predictions.jsonl").read_text()
    model, metrics = load_model(trained / "model"), json.loads((tmp_path / "metrics.json").read_text())
    expected = model.loss(model.params, model.batch(tiny.STORIES))
    assert metrics["event_loss"] == pytest.approx(float(expected.event.mean), abs=1e-5)
    assert metrics["stories"] == 4 and metrics["settings"]["decode"]["max_new_tokens"] == 12
    status, table, _ = ceg("compare", trained, tmp_path, "--format=csv")
    assert status == 0 and [float(row["bleu_1"]) for row in csv.DictReader(table.splitlines())] == [100, 100]
    assert ceg("report", trained, f"--output={tmp_path / 'page.html'}")[0] == 0
    assert "The crowd cheered." in (tmp_path / "page.html").read_text()


def test_also_gives_the_endings_that_each_setting_gives_alone(ceg, world, trained, tmp_path):
    common = [f"--model={trained / 'model'}", f"--data={world.root / 'stories'}", f"--output={tmp_path}", CAP]
    assert ceg("evaluate", *common, "--also=samples=4,temperature=3")[0] == 0
    alone = load_model(trained / "model").generate(tiny.STORIES, events="generated", samples=4, temperature=3.0)
    sampled = tiny.read_lines(tmp_path / "samples_4-temperature_3.0" / "predictions.jsonl")
    assert [(line["ending"], tuple(line["samples"])) for line in sampled] == [(p.ending, p.samples) for p in alone]
    assert (tmp_path / "predictions.jsonl").read_text() == (trained / "test" / "predictions.jsonl").read_text()
    status, _, log = ceg("evaluate", *common, "--also=event_beams=2")
    assert status == 2 and "give NAME=NUMBER" in log


def test_evaluate_gives_the_known_scores_of_grfs_endings(ceg, shared, tmp_path):
    stories = shared / "data/rocstories"
    _, table, _ = ceg(
        "evaluate", f"--predictions={stories / 'grf_test_endings.txt'}", f"--data={stories}", f"--output={tmp_path}"
    )
    known = "4081 26.0785 10.9456 5.9768 3.5992 9.0135 37.7907 62.2085 76.9441"
    assert [line.split()[-1] for line in table.splitlines()[2:] if "lowercased" not in line] == known.split()


def test_generate_prints_the_events_by_sentence_and_relation_and_the_ending(ceg, trained):
    status, output, _ = ceg("generate", f"--model={trained / 'model'}", "--story=Ann baked bread. It burned.", CAP)
    lines = [line.split() for line in output.splitlines()]
    assert status == 0 and ["1", "needs", "flour"] in lines and ["2", "feels", "sad"] in lines
    assert output.strip().endswith("Ending: She opened a window.")


def test_explain_gives_the_fall_in_log_probability_without_each_event(ceg, trained, tmp_path):
    """With memory `text`, hiding an event is the same as the training pass of a model that lacks its relation."""
    story, spec = tiny.STORIES[2], load_spec(trained / "model")
    params = load_params(trained / "model", spec)
    spec = dataclasses.replace(spec, config=dataclasses.replace(spec.config, memory="text"))
    save_model(tmp_path / "model", spec, params)
    flags = [f"--story={story.context[0]}", "--explain", f"--output={tmp_path}", CAP]
    status, output, _ = ceg("generate", f"--model={tmp_path / 'model'}", *flags)
    [written] = tiny.read_lines(tmp_path / "predictions.jsonl")
    assert status == 0 and tuple(written["events"]) == story.events

    def log_probability(relations):
        model = dataclasses.replace(spec, relations=relations)
        batch = tiny.batch(model, [dataclasses.replace(story, ending=written["ending"])])
        logits = jax.jit(functools.partial(CEG(model.config).apply, method=CEG.logits))({"params": params}, batch)[1]
        targets = batch.ending_labels.targets[0]
        return sum(jax.nn.log_softmax(logits[0, n])[targets[n]] for n in range(1, (targets >= 0).sum() - 1))

    without = [log_probability(tuple(r for r in tiny.RELATIONS if r != hidden)) for hidden in tiny.RELATIONS]
    np.testing.assert_allclose(written["drops"], log_probability(tiny.RELATIONS) - np.array(without), atol=1e-4)
    printed = [float(line.split()[0]) for line in output.splitlines() if line.lstrip().startswith(("+", "-0", "-1"))]
    assert np.ptp(written["drops"]) > 0.001
    assert printed == pytest.approx(sorted(written["drops"], reverse=True), abs=1e-4)


def test_cloze_picks_the_ending_that_the_model_learnt(ceg, trained, tmp_path):
    context, learnt = tiny.STORIES[3].context, tiny.STORIES[3].ending
    header = [*(f"InputSentence{n}" for n in (1, 2, 3, 4)), "RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2"]
    endings = [(learnt, "Night burned.", 1), ("Gum fell.", learnt, 2), ("Zq.", learnt, 2), (learnt, "It found.", 2)]
    with (tmp_path / "cloze.csv").open("w") as file:
        csv.writer(file).writerows(
            [[*header, "AnswerRightEnding"], *([*context, context[-1], *row] for row in endings)]
        )
    flags = [f"--model={trained / 'model'}", f"--data={tmp_path / 'cloze.csv'}", "--format=csv", CAP]
    status, table, _ = ceg("cloze", *flags)
    assert status == 0 and [row["Accuracy"] for row in csv.DictReader(table.splitlines())] == ["75.0", "75.0"]


def test_the_cloze_interval_is_wilsons():
    found = Accuracy.of([True] * 130 + [False] * 70)
    assert (found.value, found.low, found.high) == pytest.approx((65, 58.16, 71.27), abs=0.01)


@pytest.mark.parametrize(("model", "items"), [("teacher/model", 3), ("model", 2)])
def test_score_events_gives_sacrebleu_for_each_dimension(ceg, trained, tmp_path, model, items):
    spec = load_spec(trained / model)
    renamed = tuple(dataclasses.replace(r, name=p.name) for r, p in zip(tiny.RELATIONS, PAPER_RELATIONS, strict=False))
    spec = dataclasses.replace(spec, relations=renamed, label_relations=renamed)
    save_model(tmp_path / "model", spec, load_params(trained / model, spec))
    story = [*tiny.STORIES[1].context, tiny.STORIES[1].ending]
    asked = [(0, 1, "a long walk home"), (1, 2, "cold and tired"), (2, 1, "sleep")]
    with (tmp_path / "key.csv").open("w") as file:
        table = csv.DictWriter(
            file, ["story", "selected_sentence", *(f"{n}_specificNL" for n in range(1, 11))], "escaped"
        )
        table.writeheader()
        for sentence, dimension, event in asked:
            cell = {f"{dimension}_specificNL": f"{event} >Causes> it****other >Causes> it"}
            table.writerow({"story": "****".join(story), "selected_sentence": story[sentence]} | cell)
    flags = [f"--key={tmp_path / 'key.csv'}", f"--output={tmp_path / 'events.jsonl'}", "--format=csv", CAP]
    status, output, _ = ceg("score-events", f"--model={tmp_path / 'model'}", *flags)
    events = [line["event"] for line in tiny.read_lines(tmp_path / "events.jsonl")]
    assert status == 0 and len(events) == items and events[:2] == ["a long walk", "cold and tired"]
    expected = sacrebleu.corpus_bleu(events, [[event for *_, event in asked[:items]], ["other"] * items]).score
    rows = list(csv.DictReader(output.splitlines()))
    assert [(row["Dimension"], int(row["Items"])) for row in rows] == [("1", items - 1), ("2", 1), ("all", items)]
    assert rows[-1]["sacreBLEU"] == f"{expected:.2f}"


def test_a_teacher_is_not_asked_for_endings(ceg, trained):
    status, _, log = ceg("generate", f"--model={trained / 'teacher' / 'model'}", "--story=It burned.")
    assert status == 2 and "This model is a teacher" in log


@pytest.mark.parametrize("command", ["evaluate", "generate"])
@pytest.mark.parametrize("part", ["", "test", "model"])
def test_no_output_goes_into_a_runs_own_folders(ceg, world, trained, tmp_path, command, part):
    (tmp_path / "config.json").write_text("{}")
    flags = [f"--model={trained / 'model'}", f"--data={world.root / 'stories'}", f"--output={tmp_path / part}"]
    status, _, log = ceg(command, *flags)
    assert status == 2 and "belongs to a run" in log and len(list(tmp_path.iterdir())) == 1


def test_a_tilde_in_a_flag_is_the_home_folder(ceg, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "endings.txt").write_text("It ended.\n")
    assert ceg("evaluate", "--predictions=~/endings.txt", "--data=sample", "--limit=1", "--output=~/scores")[0] == 0
    assert (tmp_path / "scores" / "metrics.json").exists()


@pytest.mark.parametrize("flag", [["--model="], ["--model", ""]])
def test_an_empty_flag_is_refused(ceg, flag):
    status, _, log = ceg("evaluate", *flag, "--data=sample")
    assert status == 2 and "--model is empty" in log


def test_output_that_the_locale_cannot_encode_is_escaped(trained, monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["compare", f"Zoë={trained}"]) == 0
    assert rb"Zo\xeb" in screen.buffer.getvalue()


def test_help_imports_nothing_heavy():
    code = """
import contextlib, sys
from ceg_jax.cli import COMMANDS, main
for command in [[], *([name] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
print({"jax", "spacy", "torch", "datasets"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("set()\n")
