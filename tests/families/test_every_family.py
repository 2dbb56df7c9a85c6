"""What every family must be able to do."""

import csv
import dataclasses
import json
from unittest import mock

import jax
import numpy as np
import pytest

from ceg_jax import Story, UserError, load_model
from ceg_jax.family.saved import load_spec
from ceg_jax.hardware import machine
from ceg_jax.hardware.roofline import Rates
from ceg_jax.pipeline.scoring import mean_losses
from tests import tiny
from tests.processes import finish, on_two_hosts, start

ENDINGS = [story.ending for story in tiny.STORIES]


def log(run):
    return tiny.read_lines(run / "joint" / "metrics.jsonl")


def losses(run):
    return [(line["loss"], line["gradient_norm"]) for line in log(run) if "loss" in line]


def test_it_learns_the_stories_and_its_run_compares_and_reports(ceg, family, run, tmp_path):
    assert [line["ending"] for line in tiny.read_lines(run / "test" / "predictions.jsonl")] == ENDINGS
    assert json.loads((run / "model" / "model.json").read_text())["family"] == family
    assert not (run / "teacher").exists()
    status, table, _ = ceg("compare", run, "--copy", "--format=csv")
    assert status == 0 and float(next(csv.DictReader(table.splitlines()))["bleu_1"]) == 100
    assert ceg("report", run, f"--output={tmp_path / 'page.html'}")[0] == 0
    page = (tmp_path / "page.html").read_text()
    assert "Ending loss" in page and ("Drift loss" in page) == (family == "mine:Calm")


def test_the_logged_loss_is_the_weighted_sum_of_the_logged_terms(family, run):
    for line in log(run):
        weights = {
            "grf": {"gate_loss": 3},
            "tcvae": {"ending_loss": 0},
            "mine:Calm": {"drift_loss": 0.01 * min(line["step"] / 100, 1)},
        }.get(family, {})
        terms = [weights.get(key, 1) * (value or 0) for key, value in line.items() if key.endswith("_loss")]
        assert line["loss"] == pytest.approx(sum(terms), rel=1e-5)


@pytest.mark.parametrize(
    ("dtype", "decoding"),
    [("bfloat16", {}), ("float32", {"beams": 2, "batch_size": 3}), ("float32", {"samples": 3, "temperature": 0.3})],
    ids=["bfloat16", "beams and a short last batch", "samples"],
)
def test_every_way_of_decoding_writes_what_it_learnt(run, dtype, decoding):
    found = load_model(run / "model", dtype=dtype).generate(
        tiny.STORIES, events="generated", max_new_tokens=12, **decoding
    )
    assert [prediction.ending for prediction in found] == ENDINGS
    assert {len(prediction.samples) for prediction in found} == {decoding.get("samples", 0)}


def test_generate_and_cloze_take_its_model(ceg, run, tmp_path, monkeypatch):
    flags = [f"--model={run / 'model'}", "--max_new_tokens=12"]
    assert ceg("generate", *flags, "--story=Cy found a coin.")[1].strip().endswith("Ending: He bought gum.")
    context, learnt = tiny.STORIES[3].context, tiny.STORIES[3].ending
    columns = [f"InputSentence{n}" for n in (1, 2, 3)]
    monkeypatch.setattr("ceg_jax.data.cloze.CONTEXT", columns)  # after a fourth sentence, IE+GA can only guess
    header = [*columns, "RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2"]
    endings = [(learnt, "Night burned.", 1), ("Gum fell.", learnt, 2), ("Zq.", learnt, 2), (learnt, "It found.", 2)]
    with (tmp_path / "cloze.csv").open("w") as file:
        csv.writer(file).writerows([[*header, "AnswerRightEnding"], *([*context, *e] for e in endings)])
    status, table, _ = ceg("cloze", *flags, f"--data={tmp_path / 'cloze.csv'}", "--format=csv")
    assert status == 0 and [row["Accuracy"] for row in csv.DictReader(table.splitlines())] == ["75.0", "75.0"]


def test_a_storys_loss_needs_its_context_and_not_its_neighbours(run):
    model, spec = load_model(run / "model"), load_spec(run / "model")

    def ending(stories):
        term = jax.jit(model.loss)(model.params, model.batch(stories)).ending
        return np.array([term.nats, term.tokens])

    # Endings that it has not learnt, so that the loss is well above its rounding.
    swapped = [dataclasses.replace(s, ending=other) for s, other in zip(tiny.STORIES, ENDINGS[::-1], strict=True)]
    whole = ending(swapped)
    np.testing.assert_allclose(ending(swapped[:1]) + ending(swapped[:0:-1]), whole, rtol=1e-4)
    assert mean_losses(spec, model.params, swapped)["ending_loss"] == pytest.approx(whole[0] / whole[1], rel=1e-4)
    assert whole[0] > 5 * ending(tiny.STORIES)[0]


def test_a_gate_opens_on_the_concepts_that_the_ending_uses(family, run):
    if family != "grf":
        pytest.skip("it has no gate")
    model, spec = load_model(run / "model"), load_spec(run / "model")
    outcome = jax.jit(spec.outcome)(model.params, batch := model.batch(tiny.STORIES))
    targets = map(spec.tokenizer.token, batch.text.labels.targets[outcome.is_target])
    assert sorted(targets) == [" crowd", " friend", " gum", " house", " window"]
    assert outcome.gates[outcome.is_target].min() > 0 > outcome.gates[outcome.is_gated & ~outcome.is_target].max()


def test_an_overlong_story_is_refused_by_name(run):
    with pytest.raises(UserError, match=r"row 9: the story has \d+ tokens"):
        load_model(run / "model").generate(Story(("zq " * 5000,), origin="row 9"))


def test_a_stopped_run_continues_bit_for_bit_through_its_dev_passes(ceg, settings, tmp_path):
    flags = settings({"joint.epochs": 3, "joint.evals_per_epoch": 1})
    assert ceg("train", f"--workdir={tmp_path / 'whole'}", *flags)[0] == 0
    with mock.patch("ceg_jax.training.loop.stop_requested", return_value=True):
        assert "Run the same command again" in ceg("train", f"--workdir={tmp_path / 'cut'}", *flags)[2]
    assert "Continuing the joint model from step 1" in ceg("train", f"--workdir={tmp_path / 'cut'}", *flags)[2]
    assert [line["step"] for line in log(tmp_path / "cut") if "dev_bleu_1" in line] == [1, 2, 3]
    assert losses(tmp_path / "cut") == losses(tmp_path / "whole")
    assert len({(tmp_path / name / "model" / "weights.safetensors").read_bytes() for name in ("cut", "whole")}) == 1


def test_its_plan_counts_its_steps_and_its_decoding(ceg, family, settings, run, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_measured_rates", lambda compute: Rates(1e11, 1e10, 1e9))
    status, _, notes = ceg("plan", f"--output={tmp_path}", *settings())
    stages = json.loads((tmp_path / "plan.json").read_text())["stages"]
    assert status == 0 and "No teacher stage" in notes
    assert {name: stage["steps"] for name, stage in stages.items()} == {"joint": 200, "decoding": 1}
    step = load_spec(run / "model").flops(load_model(run / "model").batch(tiny.STORIES))
    assert stages["joint"]["flop"] == pytest.approx(200 * step, rel=0.01)
    # In forward passes of a step. A plan's endings are about twice as long as these, and GPT-2 keeps three beams.
    # Training has more to do in GRF, for its padding, and in T-CVAE, for its posterior.
    passes = {"ceg": 1.6, "gpt2": 3.7, "seq2seq": 1.5, "grf": 1.7, "iega": 1.4, "tcvae": 0.65, "mine:Calm": 2}
    assert stages["decoding"]["flop"] / (step / 3) == pytest.approx(passes[family], rel=0.05)


@pytest.mark.long
def test_bfloat16_gives_float32s_loss_on_endings_that_it_has_not_learnt(run):
    """A learnt ending's loss is near zero, where rounding is much of it."""
    swapped = [dataclasses.replace(s, ending=other) for s, other in zip(tiny.STORIES, ENDINGS[::-1], strict=True)]
    models = (load_model(run / "model", dtype=dtype) for dtype in ("float32", "bfloat16"))
    full, half = (float(jax.jit(model.loss)(model.params, model.batch(swapped)).ending.mean) for model in models)
    assert half == pytest.approx(full, rel=0.01)


@pytest.mark.long
def test_meshes_hosts_micro_batches_and_bfloat16_follow_the_plain_run(ceg, settings, run, tmp_path):
    """From the learnt model, on a batch of three and a short one."""

    def command(name, changes=None):
        short = {"joint.init": run / "model", "joint.epochs": 2, "joint.batch_size": 3, "joint.learning_rate": 1e-3}
        return ["train", f"--workdir={tmp_path / name}", *settings(short | {"model.dropout": 0} | (changes or {}))]

    assert ceg(*command("plain"))[0] == ceg(*command("half", {"model.dtype": "bfloat16"}))[0] == 0
    assert ceg(*command("micro", {"joint.micro_batch_size": 2, "model.remat": True}))[0] == 0
    finish(start(command("mesh", {"mesh.fsdp": 2}), devices=4))
    on_two_hosts(command("hosts"))
    for name, tolerance in {"micro": 2e-3, "mesh": 2e-3, "hosts": 2e-3, "half": 0.1}.items():
        np.testing.assert_allclose(losses(tmp_path / name), losses(tmp_path / "plain"), rtol=tolerance, err_msg=name)
        assert [line["ending"] for line in tiny.read_lines(tmp_path / name / "test" / "predictions.jsonl")] == ENDINGS
