"""The loop's care for a run's work, on a model of one weight."""

import dataclasses
import errno
import itertools
import shutil
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from benchmarks.workload import synthetic
from ceg_jax import UserError, sharding
from ceg_jax.batching.batches import Batches, Division
from ceg_jax.families.ceg.packer import EventPacker
from ceg_jax.nn.loss import Losses, Term
from ceg_jax.training import loop
from ceg_jax.training.state import Recipe
from ceg_jax.training.step import make_step
from tests.tiny import read_lines


def quadratic(params, batch, _):
    tokens = (batch.ending_labels.targets >= 0).sum()
    return Losses({"ending": Term(tokens * jnp.square(params["weight"]).sum(), tokens)})


def with_step(job, loss=quadratic, **changes):
    job = dataclasses.replace(job, **changes)
    return dataclasses.replace(job, step=make_step(loss, job.recipe, job.mesh))


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr("ceg_jax.training.checkpoints.SECONDS_BEFORE_RETRIES", (0, 0))
    return loop.Job(
        folder=tmp_path,
        step=make_step(quadratic, Recipe(0.1, 8), sharding.make_mesh()),
        param_shapes={"weight": jax.ShapeDtypeStruct((1000,), jnp.float32)},
        initial_params=lambda: {"weight": np.linspace(1, 2, 1000, dtype=np.float32)},
        batches=Batches(EventPacker(synthetic(8, 50), Division.of(1)), batch_size=1, epochs=1, seed=0),
        recipe=Recipe(0.1, 8),
        mesh=sharding.make_mesh(),
        checkpoint_every=2,
        origin=lambda story: f"story {story}",
        device_seconds=lambda batch: 1e-6,
    )


def checkpoints(job):
    return sorted(path.name for path in (job.folder / "checkpoints").iterdir())


def test_each_step_is_logged_and_old_checkpoints_are_pruned(job):
    loop.train(dataclasses.replace(job, profile_steps=range(2, 4)))
    lines = read_lines(job.folder / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(1, 9))
    assert [line["learning_rate"] for line in lines] == pytest.approx([0.1 * n / 8 for n in range(8, 0, -1)])
    assert lines[0]["loss"] == pytest.approx(np.square(np.linspace(1, 2, 1000)).sum())
    assert {"seconds", "stories", "utilisation", "input_wait_seconds"} < lines[0].keys()
    assert None not in lines[0].values() and "event_loss" not in lines[0]
    assert checkpoints(job) == ["6", "8"]
    assert list(job.folder.glob("events.out.tfevents*")) and list(job.folder.glob("plugins/profile/*/*.xplane.pb"))


def test_a_checkpoint_is_saved_when_its_time_has_come_whatever_the_step(job, monkeypatch):
    job, saved = dataclasses.replace(job, checkpoint_every=1000), []
    monkeypatch.setattr(loop.Checkpoints, "save", lambda _, step, state: saved.append(step))
    ticks, record = itertools.count(), loop._Training._record
    skipped = []  # each step takes six minutes
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: next(ticks) / 1000 + sum(skipped)))
    monkeypatch.setattr(loop._Training, "_record", lambda *arguments: skipped.append(360) or record(*arguments))
    loop.train(job)
    assert saved == [4, 8]  # the step after the fifteenth minute carries the request


def test_a_short_last_batch_is_trained_on_and_logged_at_its_size(job):
    batches = Batches(EventPacker(synthetic(8, 50), Division.of(3)), batch_size=3, epochs=2, seed=0)
    loop.train(with_step(job, batches=batches, recipe=Recipe(0.0, 6)))
    lines = read_lines(job.folder / "metrics.jsonl")
    assert [line["stories"] for line in lines] == [3, 3, 2] * 2
    assert [line["loss"] for line in lines] == pytest.approx([np.square(np.linspace(1, 2, 1000)).sum()] * 6)


def test_another_score_can_choose_the_step(job):
    scores, seen = iter([{"bleu_1": 9.0, "bleu_4": 1.0}, {"bleu_1": 1.0, "bleu_4": 2.0}]), []

    def evaluate(params):
        seen.append(np.array(params["weight"]))
        return loop.DevResult(next(scores), [])

    kept = loop.train(dataclasses.replace(job, evaluate=evaluate, evals_per_epoch=2, select_by="bleu_4")).params
    assert [np.array_equal(kept["weight"], weight) for weight in seen] == [False, True]


def test_the_lowest_loss_can_choose_the_step(job):
    losses = iter([3.0, 1.0, 2.0, 4.0])

    def evaluate(params):
        return loop.DevResult({"bleu_1": 0.0, "loss": next(losses)}, [])

    kept = loop.train(dataclasses.replace(job, evaluate=evaluate, evals_per_epoch=4, select_by="loss"))
    assert (kept.step, kept.dev["loss"]) == (4, 1.0)


def test_the_last_best_of_four_dev_passes_is_kept(job):
    scores, seen = iter([1.0, 3.0, 3.0, 2.0]), []

    def evaluate(params):
        seen.append(np.array(params["weight"]))
        return loop.DevResult({"bleu_1": next(scores)}, [])

    kept = loop.train(dataclasses.replace(job, evaluate=evaluate, evals_per_epoch=4)).params
    assert [line["step"] for line in read_lines(job.folder / "metrics.jsonl") if "dev_bleu_1" in line] == [2, 4, 6, 8]
    assert [np.array_equal(kept["weight"], weight) for weight in seen] == [False, False, True, False]


@pytest.mark.parametrize("ahead", [False, True])
def test_a_loss_that_is_not_finite_stops_the_run_before_a_checkpoint_holds_it(job, ahead, monkeypatch):
    monkeypatch.setattr(loop, "_runs_ahead", lambda: ahead)
    poisoned = job.batches[3].context.ids

    def loss(params, batch, key):
        factor = jnp.where((batch.context.ids == poisoned).all(), jnp.nan, 1)
        return quadratic({"weight": params["weight"] * factor}, batch, key)

    with pytest.raises(UserError, match=f"not finite at step 3, on: story {job.batches.stories(3)[0]}"):
        loop.train(with_step(job, loss))
    assert checkpoints(job) == ["2"]


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:-900] + bytes(9) + data[-891:]]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(job, damage, monkeypatch):
    expected, warnings = loop.train(job).params, []
    for file in (job.folder / "checkpoints" / "8").glob("**/d/*"):
        file.write_bytes(damage(file.read_bytes()))
    monkeypatch.setattr("ceg_jax.training.checkpoints.log.warning", lambda *message: warnings.append(message))
    np.testing.assert_array_equal(loop.train(job).params["weight"], expected["weight"])
    assert len(warnings) == 1 and checkpoints(job) == ["6", "8", "damaged-8"]
    assert [line["step"] for line in read_lines(job.folder / "metrics.jsonl")] == list(range(1, 9))


def test_a_full_disk_leaves_the_last_checkpoint_good(job, tmp_path):
    finalize = ocp.PyTreeCheckpointHandler.finalize

    def full_at_step_six(handler, directory):
        if "6" in directory.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        finalize(handler, directory)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match=r"No space left.*are intact"):
        patch.setattr(ocp.PyTreeCheckpointHandler, "finalize", full_at_step_six)
        loop.train(job)
    assert checkpoints(job) == ["2", "4"]
    (tmp_path / "unbroken").mkdir()
    unbroken = loop.train(dataclasses.replace(job, folder=tmp_path / "unbroken")).params
    np.testing.assert_array_equal(loop.train(job).params["weight"], unbroken["weight"])


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_run_with_no_readable_checkpoint_stops_and_keeps_its_log(job):
    loop.train(job)
    for file in (job.folder / "checkpoints").glob("**/d/*"):
        file.write_bytes(b"")
    for _ in range(2):
        with pytest.raises(UserError, match=r"No checkpoint in .* could be read \(step 8: .+; step 6: .+"):
            loop.train(job)
    assert checkpoints(job) == ["6", "8"] and len(read_lines(job.folder / "metrics.jsonl")) == 8


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError(errno.EIO, "Input/output error"), "Input/output error"),
        (ValueError("RESOURCE_EXHAUSTED: no buffer [source locations='a.cc:1']"), r"no buffer\)"),
        (MemoryError(), "ran out of memory"),
    ],
)
def test_a_passing_error_is_named_and_costs_no_checkpoint(job, error, cause):
    expected = loop.train(job).params
    failing = mock.patch.object(ocp.PyTreeCheckpointHandler, "restore", side_effect=error)
    with failing, pytest.raises(UserError, match=cause):
        loop.train(job)
    assert checkpoints(job) == ["6", "8"]
    continued = loop.train(dataclasses.replace(job, initial_params=None)).params
    np.testing.assert_array_equal(continued["weight"], expected["weight"])


@pytest.mark.parametrize("name", ["[v2] bart", "a*b?"])
def test_a_folder_whose_name_looks_like_a_pattern_holds_readable_checkpoints(job, name):
    job = dataclasses.replace(job, folder=job.folder / name / "joint")
    expected = loop.train(job).params
    continued = loop.train(dataclasses.replace(job, initial_params=None)).params
    np.testing.assert_array_equal(continued["weight"], expected["weight"])
    assert checkpoints(job) == ["6", "8"]


def test_no_older_checkpoint_is_deleted_for_one_that_cannot_be_read_back(job, monkeypatch):
    finalize = ocp.PyTreeCheckpointHandler.finalize
    monkeypatch.setattr(
        ocp.PyTreeCheckpointHandler,
        "finalize",
        lambda handler, directory: None if "6" in directory.name else finalize(handler, directory),
    )
    with pytest.raises(UserError, match="6 could not be written"):
        loop.train(job)
    assert checkpoints(job) == ["2", "4"]


def test_a_huge_finite_loss_stops_the_run_at_once(job):
    with pytest.raises(UserError, match=r"diverged: its loss began at 2.33e\+03 and is 1.6e\+14 at step 2"):
        loop.train(with_step(job, recipe=Recipe(4e5, 8)))


@pytest.mark.parametrize(("rate", "message"), [(5, "after the last step, 1"), (1e39, "not finite after step 1")])
def test_the_last_update_is_checked_and_so_it_is_when_the_run_is_started_again(job, rate, message):
    batches = Batches(job.batches.packer, batch_size=1, epochs=1, seed=0, max_steps=1)
    for _ in range(2):
        with pytest.raises(UserError, match=message), np.errstate(over="ignore"):
            loop.train(with_step(job, batches=batches, recipe=Recipe(rate, 1)))


def test_a_weight_that_rises_is_not_divergence(job):
    step = make_step(quadratic, Recipe(1e-3, 8), job.mesh, weights=lambda step: {"ending": 10.0**step})
    loop.train(dataclasses.replace(job, step=step))
    first, *_, last = (line["loss"] for line in read_lines(job.folder / "metrics.jsonl"))
    assert last > 1e6 * first


def test_a_garbled_end_of_the_log_is_dropped(job):
    loop.train(job)
    with (job.folder / "metrics.jsonl").open("ab") as file:
        file.write(bytes(40) + b"\n")
    loop.train(job)
    assert [line["step"] for line in read_lines(job.folder / "metrics.jsonl")] == list(range(1, 9))


def test_a_step_that_beats_the_measured_ceiling_raises_it(job):
    costs = iter([1e6, *[1e-9] * 8])
    loop.train(dataclasses.replace(job, device_seconds=lambda batch: next(costs)))
    first, second, *_ = read_lines(job.folder / "metrics.jsonl")
    assert first["utilisation"] == 1
    assert second["utilisation"] == pytest.approx(1e-15 * first["seconds"] / second["seconds"], abs=0, rel=1e-6)


def scored(job, select_by="bleu_1"):
    """The weights shrink, so the first dev pass, at step 4, has the higher BLEU and the lower loss."""

    def evaluate(params):
        return loop.DevResult({"bleu_1": float(params["weight"][0]), "loss": -float(params["weight"][0])}, ["text"])

    return dataclasses.replace(job, evaluate=evaluate, evals_per_epoch=2, select_by=select_by)


@pytest.mark.parametrize("select_by", ["bleu_1", "loss"])
def test_the_best_model_outlasts_the_log(job, select_by):
    expected = loop.train(scored(job, select_by))
    (job.folder / "metrics.jsonl").unlink()
    found = loop.train(scored(job, select_by))
    assert (found.step, found.dev) == (4, expected.dev)
    np.testing.assert_array_equal(found.params["weight"], expected.params["weight"])


@pytest.mark.parametrize(
    ("lost", "message"),
    [(["best/4.safetensors"], "best model so far"), (["best/4.json", "metrics.jsonl"], "lost the dev score")],
)
def test_a_run_that_has_lost_its_best_model_is_refused(job, lost, message):
    loop.train(scored(job))
    for name in lost:
        (job.folder / name).unlink(missing_ok=True)
    with pytest.raises(UserError, match=message):
        loop.train(scored(job))


def test_lost_best_weights_of_the_last_step_come_from_its_checkpoint(job):
    job = dataclasses.replace(scored(job), evals_per_epoch=1)
    expected = loop.train(job).params["weight"]
    shutil.rmtree(job.folder / "best")
    np.testing.assert_array_equal(loop.train(job).params["weight"], expected)
