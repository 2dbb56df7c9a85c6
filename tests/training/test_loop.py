"""The loop's care for a run's work, on a model of one weight."""

import dataclasses
import errno
import itertools
import shutil
import threading
from types import SimpleNamespace
from unittest import mock

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from benchmarks.workload import synthetic
from ceg_jax import UserError
from ceg_jax.batching.batches import Batches, Division
from ceg_jax.ceg.batch import EventPacker
from ceg_jax.devices import sharding
from ceg_jax.nn.loss import Term
from ceg_jax.settings import StageSettings
from ceg_jax.training import loop
from ceg_jax.training.step import Stage
from tests import tiny
from tests.tiny import read_lines


def quadratic(params, batch, _):
    tokens = (batch.ending_labels.targets >= 0).sum()
    return {"ending": Term(tokens * jnp.square(params["weight"]).sum(), tokens)}


START = {"weight": np.linspace(1, 2, 1000, dtype=np.float32)}


def train(trainer, start=START):
    """Each call is a fresh launch."""
    return dataclasses.replace(trainer).train(lambda: start)


def with_step(trainer, loss=quadratic, rate=0.1, batches=None, weights=lambda step: {}, checkpoint_every=2):
    batches = batches or Batches(EventPacker(synthetic(8, 50), Division.of(1)), batch_size=1, epochs=1, seed=0)
    settings = StageSettings(learning_rate=rate, checkpoint_every=checkpoint_every)
    return dataclasses.replace(
        trainer, stage=Stage(tiny.Toy(loss, START, weights), settings, batches, sharding.make_mesh())
    )


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    monkeypatch.setattr("ceg_jax.training.checkpoints.SECONDS_BEFORE_RETRIES", (0, 0))
    return with_step(loop.Trainer(None, tmp_path, lambda story: f"story {story}", lambda batch: 1e-6))


def checkpoints(trainer):
    return sorted(path.name for path in (trainer.folder / "checkpoints").iterdir())


def test_each_step_is_logged_and_old_checkpoints_are_pruned(trainer):
    train(dataclasses.replace(trainer, profile_steps=range(2, 4)))
    lines = read_lines(trainer.folder / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(1, 9))
    assert [line["learning_rate"] for line in lines] == pytest.approx([0.1 * n / 8 for n in range(8, 0, -1)])
    assert lines[0]["loss"] == pytest.approx(np.square(np.linspace(1, 2, 1000)).sum())
    assert {"seconds", "stories", "utilisation", "input_wait_seconds"} < lines[0].keys()
    assert None not in lines[0].values() and "event_loss" not in lines[0]
    assert checkpoints(trainer) == ["6", "8"]
    assert list(trainer.folder.glob("events.out.tfevents*")) and list(
        trainer.folder.glob("plugins/profile/*/*.xplane.pb")
    )


def test_a_checkpoint_is_saved_when_its_time_has_come_whatever_the_step(trainer, monkeypatch):
    trainer, saved = with_step(trainer, checkpoint_every=1000), []
    monkeypatch.setattr(loop.Checkpoints, "save", lambda _, step, state, **how: saved.append(step))
    ticks, record = itertools.count(), loop.Trainer._record
    skipped = []  # each step takes six minutes
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: next(ticks) / 1000 + sum(skipped)))
    monkeypatch.setattr(loop.Trainer, "_record", lambda *arguments: skipped.append(360) or record(*arguments))
    train(trainer)
    assert saved == [4, 8]  # the step after the fifteenth minute carries the request


def test_a_short_last_batch_is_trained_on_and_logged_at_its_size(trainer):
    batches = Batches(EventPacker(synthetic(8, 50), Division.of(3)), batch_size=3, epochs=2, seed=0)
    train(with_step(trainer, batches=batches, rate=0.0))
    lines = read_lines(trainer.folder / "metrics.jsonl")
    assert [line["stories"] for line in lines] == [3, 3, 2] * 2
    assert [line["loss"] for line in lines] == pytest.approx([np.square(np.linspace(1, 2, 1000)).sum()] * 6)


def test_another_score_can_choose_the_step(trainer):
    scores, seen = iter([{"bleu_1": 9.0, "bleu_4": 1.0}, {"bleu_1": 1.0, "bleu_4": 2.0}]), []

    def evaluate(params):
        seen.append(np.array(params["weight"]))
        return loop.DevResult(next(scores), [])

    kept = train(dataclasses.replace(trainer, dev=loop.DevPass(evaluate, 2, "bleu_4"))).params
    assert [np.array_equal(kept["weight"], weight) for weight in seen] == [False, True]


def test_the_lowest_loss_can_choose_the_step(trainer):
    losses = iter([3.0, 1.0, 2.0, 4.0])

    def evaluate(params):
        return loop.DevResult({"bleu_1": 0.0, "loss": next(losses)}, [])

    kept = train(dataclasses.replace(trainer, dev=loop.DevPass(evaluate, 4, "loss")))
    assert (kept.step, kept.dev["loss"]) == (4, 1.0)


def test_the_last_best_of_four_dev_passes_is_kept(trainer):
    scores, seen = iter([1.0, 3.0, 3.0, 2.0]), []

    def evaluate(params):
        seen.append(np.array(params["weight"]))
        return loop.DevResult({"bleu_1": next(scores)}, [])

    kept = train(dataclasses.replace(trainer, dev=loop.DevPass(evaluate, 4, "bleu_1"))).params
    assert [line["step"] for line in read_lines(trainer.folder / "metrics.jsonl") if "dev_bleu_1" in line] == [
        2,
        4,
        6,
        8,
    ]
    assert [np.array_equal(kept["weight"], weight) for weight in seen] == [False, False, True, False]


@pytest.mark.parametrize("ahead", [False, True])
def test_a_loss_that_is_not_finite_stops_the_run_before_a_checkpoint_holds_it(trainer, ahead, monkeypatch):
    monkeypatch.setattr(loop, "_runs_ahead", lambda: ahead)
    poisoned = trainer.stage.batches[3].context.ids

    def loss(params, batch, key):
        factor = jnp.where((batch.context.ids == poisoned).all(), jnp.nan, 1)
        return quadratic({"weight": params["weight"] * factor}, batch, key)

    with pytest.raises(UserError, match=f"not finite at step 3, on: story {trainer.stage.batches.stories(3)[0]}"):
        train(with_step(trainer, loss))
    assert checkpoints(trainer) == ["2"]


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:-900] + bytes(9) + data[-891:]]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(trainer, damage, monkeypatch):
    expected, warnings = train(trainer).params, []
    for file in (trainer.folder / "checkpoints" / "8").glob("**/d/*"):
        file.write_bytes(damage(file.read_bytes()))
    monkeypatch.setattr("ceg_jax.training.checkpoints.log.warning", lambda *message: warnings.append(message))
    np.testing.assert_array_equal(train(trainer).params["weight"], expected["weight"])
    assert len(warnings) == 1 and checkpoints(trainer) == ["6", "8", "damaged-8"]
    assert [line["step"] for line in read_lines(trainer.folder / "metrics.jsonl")] == list(range(1, 9))


def test_a_full_disk_leaves_the_last_checkpoint_good(trainer, tmp_path):
    finalize = ocp.PyTreeCheckpointHandler.finalize

    def full_at_step_six(handler, directory):
        if "6" in directory.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        finalize(handler, directory)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match=r"No space left.*are intact"):
        patch.setattr(ocp.PyTreeCheckpointHandler, "finalize", full_at_step_six)
        train(trainer)
    assert checkpoints(trainer) == ["2", "4"]
    (tmp_path / "unbroken").mkdir()
    unbroken = train(dataclasses.replace(trainer, folder=tmp_path / "unbroken")).params
    np.testing.assert_array_equal(train(trainer).params["weight"], unbroken["weight"])


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_run_with_no_readable_checkpoint_stops_and_keeps_its_log(trainer):
    train(trainer)
    for file in (trainer.folder / "checkpoints").glob("**/d/*"):
        file.write_bytes(b"")
    for _ in range(2):
        with pytest.raises(UserError, match=r"No checkpoint in .* could be read \(step 8: .+; step 6: .+"):
            train(trainer)
    assert checkpoints(trainer) == ["6", "8"] and len(read_lines(trainer.folder / "metrics.jsonl")) == 8


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError(errno.EIO, "Input/output error"), "Input/output error"),
        (ValueError("RESOURCE_EXHAUSTED: no buffer [source locations='a.cc:1']"), r"no buffer\)"),
        (MemoryError(), "ran out of memory"),
    ],
)
def test_a_passing_error_is_named_and_costs_no_checkpoint(trainer, error, cause):
    expected = train(trainer).params
    failing = mock.patch.object(ocp.PyTreeCheckpointHandler, "restore", side_effect=error)
    with failing, pytest.raises(UserError, match=cause):
        train(trainer)
    assert checkpoints(trainer) == ["6", "8"]
    continued = train(trainer, start=None).params
    np.testing.assert_array_equal(continued["weight"], expected["weight"])


@pytest.mark.parametrize("name", ["[v2] bart", "a*b?"])
def test_a_folder_whose_name_looks_like_a_pattern_holds_readable_checkpoints(trainer, name):
    trainer = dataclasses.replace(trainer, folder=trainer.folder / name / "joint")
    expected = train(trainer).params
    continued = train(trainer, start=None).params
    np.testing.assert_array_equal(continued["weight"], expected["weight"])
    assert checkpoints(trainer) == ["6", "8"]


def test_no_older_checkpoint_is_deleted_for_one_that_cannot_be_read_back(trainer, monkeypatch):
    finalize = ocp.PyTreeCheckpointHandler.finalize
    monkeypatch.setattr(
        ocp.PyTreeCheckpointHandler,
        "finalize",
        lambda handler, directory: None if "6" in directory.name else finalize(handler, directory),
    )
    with pytest.raises(UserError, match="6 could not be written"):
        train(trainer)
    assert checkpoints(trainer) == ["2", "4"]


def test_a_huge_finite_loss_stops_the_run_at_once(trainer):
    with pytest.raises(UserError, match=r"diverged: its loss began at 2.33e\+03 and is 1.6e\+14 at step 2"):
        train(with_step(trainer, rate=4e5))


@pytest.mark.parametrize(("rate", "message"), [(5, "after the last step, 1"), (1e39, "not finite after step 1")])
def test_the_last_update_is_checked_and_so_it_is_when_the_run_is_started_again(trainer, rate, message):
    batches = Batches(trainer.stage.batches.packer, batch_size=1, epochs=1, seed=0, max_steps=1)
    for _ in range(2):
        with pytest.raises(UserError, match=message), np.errstate(over="ignore"):
            train(with_step(trainer, batches=batches, rate=rate))


def test_a_weight_that_rises_is_not_divergence(trainer):
    train(with_step(trainer, rate=1e-3, weights=lambda step: {"ending": 10.0**step}))
    first, *_, last = (line["loss"] for line in read_lines(trainer.folder / "metrics.jsonl"))
    assert last > 1e6 * first


def test_a_garbled_end_of_the_log_is_dropped(trainer):
    train(trainer)
    with (trainer.folder / "metrics.jsonl").open("ab") as file:
        file.write(bytes(40) + b"\n")
    train(trainer)
    assert [line["step"] for line in read_lines(trainer.folder / "metrics.jsonl")] == list(range(1, 9))


def test_a_step_that_beats_the_measured_ceiling_raises_it(trainer):
    costs = iter([1e6, *[1e-9] * 8])
    train(dataclasses.replace(trainer, ideal_seconds=lambda batch: next(costs)))
    first, second, *_ = read_lines(trainer.folder / "metrics.jsonl")
    assert first["utilisation"] == 1
    assert second["utilisation"] == pytest.approx(1e-15 * first["seconds"] / second["seconds"], abs=0, rel=1e-6)


def scored(trainer, select_by="bleu_1"):
    """The weights shrink, so the first dev pass, at step 4, has the higher BLEU and the lower loss."""

    def evaluate(params):
        return loop.DevResult({"bleu_1": float(params["weight"][0]), "loss": -float(params["weight"][0])}, ["text"])

    return dataclasses.replace(trainer, dev=loop.DevPass(evaluate, 2, select_by))


@pytest.mark.parametrize("select_by", ["bleu_1", "loss"])
def test_the_best_model_outlasts_the_log(trainer, select_by):
    expected = train(scored(trainer, select_by))
    (trainer.folder / "metrics.jsonl").unlink()
    found = train(scored(trainer, select_by))
    assert (found.step, found.dev) == (4, expected.dev)
    np.testing.assert_array_equal(found.params["weight"], expected.params["weight"])


@pytest.mark.parametrize(
    ("lost", "message"),
    [(["best/4.safetensors"], "best model so far"), (["best/4.json", "metrics.jsonl"], "lost the dev score")],
)
def test_a_run_that_has_lost_its_best_model_is_refused(trainer, lost, message):
    train(scored(trainer))
    for name in lost:
        (trainer.folder / name).unlink(missing_ok=True)
    with pytest.raises(UserError, match=message):
        train(scored(trainer))


def test_lost_best_weights_of_the_last_step_come_from_its_checkpoint(trainer):
    trainer = dataclasses.replace(trainer, dev=scored(trainer).dev._replace(per_epoch=1))
    expected = train(trainer).params["weight"]
    shutil.rmtree(trainer.folder / "best")
    np.testing.assert_array_equal(train(trainer).params["weight"], expected)


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(trainer, monkeypatch):
    trainer, went_on, write = with_step(trainer, checkpoint_every=4), threading.Event(), loop.Checkpoints._write
    expected, record = train(dataclasses.replace(trainer, folder=trainer.folder / "whole")).params, loop.Trainer._record

    def late_write(*arguments):
        assert went_on.wait(30), "training waited for the save"
        write(*arguments)

    def until_step_seven(self, launched):
        record(self, launched)
        if launched.step == 7:
            went_on.set()
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Checkpoints, "_write", late_write)
        patch.setattr(loop.Trainer, "_record", until_step_seven)
        train(trainer)
    assert checkpoints(trainer) == ["4"]
    np.testing.assert_array_equal(train(trainer, start=None).params["weight"], expected["weight"])


def test_a_save_that_fails_in_the_background_stops_the_run_before_the_next_is_due(trainer, monkeypatch):
    def failing(*_):
        raise UserError("The disk is full.")

    def once_it_has_failed(self, step, pause=loop.Trainer._pause):
        pause(self, step)
        self.checkpoints._thread.submit(int).result()

    monkeypatch.setattr(loop.Checkpoints, "_write", failing)
    monkeypatch.setattr(loop.Trainer, "_pause", once_it_has_failed)
    with pytest.raises(UserError, match="disk is full"):
        train(with_step(trainer, checkpoint_every=4))
    assert read_lines(trainer.folder / "metrics.jsonl")[-1]["step"] == 5


@pytest.mark.parametrize(("first", "repeated", "best"), [(3.0, 3.0, 4), (3.1, 2.9, 2)], ids=["a tie", "another score"])
def test_a_dev_pass_whose_weights_were_not_written_is_repeated_and_logged_once(trainer, first, repeated, best):
    scores, save = iter([3.0, first, repeated, 1.0, 1.0]), loop.BestWeights.save
    dev = loop.DevPass(lambda _: loop.DevResult({"bleu_1": next(scores)}, []), 4, "bleu_1")
    trainer = dataclasses.replace(trainer, dev=dev)

    def full_at_step_four(self, line, params):
        if line["step"] == 4:
            raise UserError("Full.")
        save(self, line, params)

    with mock.patch.object(loop.BestWeights, "save", full_at_step_four), pytest.raises(UserError, match="Full"):
        train(trainer)
    assert checkpoints(trainer) == ["2", "4"]
    assert [train(trainer).step for _ in range(2)] == [best, best]
    logged = [line["dev_bleu_1"] for line in read_lines(trainer.folder / "metrics.jsonl") if "dev_bleu_1" in line]
    assert logged == [3.0, repeated, 1.0, 1.0]


def test_a_lone_part_of_a_later_checkpoint_is_removed_so_that_no_other_host_can_complete_it(trainer):
    (part := trainer.folder / "checkpoints" / "4.abc.0-of-2").mkdir(parents=True)
    assert loop.Checkpoints(part.parent).restore(trainer.stage.abstract_state()) is None and not part.exists()
