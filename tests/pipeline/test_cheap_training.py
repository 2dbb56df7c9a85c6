"""The endings stage, a few events a story, and the start from the teacher: what configs/fast.py is made of."""

import json
import shutil

import jax
import numpy as np
import pytest

from ceg_jax import load_model
from ceg_jax.ceg.pretrained import Pretrained
from ceg_jax.cli import main
from ceg_jax.evaluation.extra_metrics import PERPLEXITY
from ceg_jax.pipeline.config import load_settings, parse_overrides
from ceg_jax.pipeline.experiment import open_run
from ceg_jax.storage.run_folder import RunFolder
from tests import tiny

FEW = {"data.max_labelled_stories": 3, "data.max_events_per_story": 2}


@pytest.fixture(scope="module")
def flags(world, trained):
    def flags(changes=None):
        taught = {"data.knowledge": "", "teacher.model": trained / "teacher" / "model"}
        short = {"endings.epochs": 3, "endings.batch_size": 4, "endings.learning_rate": 0.01, "joint.epochs": 2}
        watched = {"joint.evals_per_epoch": 1, "joint.batch_size": 4, "decode.samples": 0, "decode.batch_size": 0}
        return ["--config=fast", *world.settings(FEW | taught | short | watched | (changes or {}))]

    return flags


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    assert main(["train", f"--workdir={folder}", *flags({"joint.keep_checkpoint": False})]) == 0
    return folder


def plan_of(flags, changes=None):
    return open_run(load_settings("fast", parse_overrides(flags(changes)[1:])))


def assert_same(params, others, *parts):
    for part in parts:
        jax.tree.map(np.testing.assert_array_equal, params[part], others[part])


def test_only_the_drawn_events_of_the_first_stories_are_labelled(run):
    lines = tiny.read_lines(run / "labelled" / "train.txt")
    assert [sum(event is not None for event in line["origin_sentence"]) for line in lines] == [2, 2, 2, 0]
    for line, story in zip(lines, tiny.STORIES, strict=True):  # the teacher knows them by heart
        assert all(own in (None, true) for own, true in zip(line["origin_sentence"], story.events, strict=True))
    assert not any("origin_sentence" in line for line in tiny.read_lines(run / "labelled" / "test.txt"))


def test_endings_are_learnt_from_all_stories_and_the_test_reads_all_events(run):
    assert [line["stories"] for line in tiny.read_lines(run / "endings" / "metrics.jsonl")] == [4] * 3
    assert [line["stories"] for line in tiny.read_lines(run / "joint" / "metrics.jsonl") if "loss" in line] == [3] * 2
    events = [len(line["events"]) for line in tiny.read_lines(run / "test" / "predictions.jsonl")]
    assert events == [len(story.events) for story in tiny.STORIES]
    assert not load_model(run / "endings" / "model").relations
    assert not list(run.glob("*/checkpoints"))


def test_full_labels_give_the_same_examples_as_the_drawn_ones(flags, run, world):
    plans = (plan_of(flags, {"data.stories": folder}) for folder in (run / "labelled", world.root / "labelled"))
    few, full = (plan.estimate("joint").examples for plan in plans)
    assert few.event_counts.tolist() == [2, 2, 2]
    assert few.events.values.tolist() == full.events.values.tolist()


@pytest.mark.parametrize("key", FEW)
def test_labels_that_are_too_few_are_refused(ceg, flags, run, tmp_path, key):
    status, _, log = ceg("train", f"--workdir={tmp_path}", *flags({"data.stories": run / "labelled", key: 4}))
    assert status == 2 and "is null" in log and key in log


def test_labelling_continues_with_the_same_events(ceg, flags, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("test"))
    whole = tiny.read_lines(copy / "labelled" / "train.txt")
    tiny.write_lines(copy / "labelled" / "train.txt", whole[:2])
    assert ceg("train", f"--workdir={copy}", *flags({"decode.batch_size": 1}), "--stop_after=labels")[0] == 0
    assert tiny.read_lines(copy / "labelled" / "train.txt") == whole


def test_the_teacher_gives_the_inference_decoder_and_the_endings_stage_the_rest(flags, run, trained):
    start = plan_of(flags).initial_params(RunFolder(run), None)
    assert_same(start, load_model(trained / "teacher" / "model").params, "inference_decoder")
    rest = ("embedding", "encoder", "generation_decoder", "generation_output")
    assert_same(start, load_model(run / "endings" / "model").params, *rest)


@pytest.mark.parametrize("by_init", [False, True])
def test_the_generation_decoder_never_starts_from_the_teacher(flags, run, trained, world, by_init):
    teacher = load_model(folder := trained / "teacher" / "model").params
    changes = {"joint.init": folder, "model.inference_init": "pretrained"} if by_init else {"endings.epochs": 0}
    start = plan_of(flags, changes).initial_params(RunFolder(run), teacher if by_init else None)
    assert_same(start, teacher, "embedding", "encoder", "inference_decoder")
    pretrained = Pretrained.open(str(world.root / "bart")).params(tiny.spec().config)
    assert_same(start, pretrained, "generation_decoder", "generation_output")


def test_labelled_stories_without_a_teacher_record_the_start_that_they_had(flags, run):
    plan = plan_of(flags, {"data.stories": run / "labelled", "teacher.model": ""})
    assert plan.settings.options.inference_init == "pretrained"


def test_a_teacher_of_another_size_cannot_start_the_inference_decoder(ceg, flags, tmp_path):
    tiny.write_bart(tmp_path / "bart", d_model=16)
    status, _, log = ceg("train", f"--workdir={tmp_path / 'run'}", *flags({"model.pretrained": tmp_path / "bart"}))
    assert status == 2 and "model.inference_init=teacher" in log


def test_a_finished_endings_stage_is_kept_and_its_keys_are_fixed(ceg, flags, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("joint", "test"))
    shutil.rmtree(copy / "model")
    status, _, log = ceg("train", f"--workdir={copy}", *flags({"endings.epochs": 4}))
    assert status == 2 and "endings.epochs was 3" in log
    status, _, log = ceg("train", f"--workdir={copy}", *flags())
    assert status == 0 and "Training the endings model" not in log
    assert_same(load_model(copy / "model").params, load_model(run / "model").params, "encoder")


def test_a_step_whose_stories_drew_no_event_of_the_models_relations_has_no_event_loss(flags, world):
    labelled = {"data.stories": world.root / "labelled", "data.max_labelled_stories": 0}
    plan = plan_of(flags, labelled | {"model.relation_types": "mind", "data.max_events_per_story": 1})
    examples = plan.estimate("joint").examples
    assert set(examples.event_counts) == {0, 1}
    batch = plan.spec.packer(examples, 1).batch(np.flatnonzero(examples.event_counts == 0)[:1])
    terms = jax.jit(plan.spec.loss)(tiny.params(plan.spec.config), batch, None)
    assert float(terms["event"].mean) == 0 < float(terms["ending"].mean)


def test_the_dev_loss_is_the_tests_log_perplexity_and_chooses_the_model(run):
    dev = [line for line in tiny.read_lines(run / "joint" / "metrics.jsonl") if "loss" not in line]
    training = json.loads((run / "model" / "model.json").read_text())["training"]
    assert len(dev) == 2 and training["dev"]["loss"] == min(line["dev_loss"] for line in dev)
    # The tiny dev and test stories are the same.
    perplexity = json.loads((run / "test" / "metrics.json").read_text())[PERPLEXITY]
    assert np.exp(training["dev"]["loss"]) == pytest.approx(perplexity, rel=1e-4)


def test_tensorboard_gets_endings_and_events_as_plain_text(run):
    written = b"".join(file.read_bytes() for file in (run / "joint").glob("events.out.tfevents*"))
    assert all(text in written for text in (b"    Ann baked bread.\n", b"\n    Ending: ", b"\n    2 needs: "))


def test_a_plan_counts_every_stage(ceg, flags, tmp_path):
    def flop(stages, changes=None):
        assert ceg("plan", *flags(changes), f"--stages={stages}", f"--output={tmp_path}")[0] == 0
        planned = json.loads((tmp_path / "plan.json").read_text())["stages"]
        return {name: (stage["steps"], stage["flop"]) for name, stage in planned.items()}

    few, whole = flop("labelling,endings,joint"), flop("labelling,joint", dict.fromkeys(FEW, 0))
    assert few["endings"][0] == 3
    # 6 events of 24 are trained on, and of the 72 in all three splits, the same 6 are labelled.
    assert 0.15 < few["joint"][1] / whole["joint"][1] < 0.5
    assert 0.05 < few["labelling"][1] / whole["labelling"][1] < 0.2
