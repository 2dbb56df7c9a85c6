"""A network or a disk that fails costs no work, and a busy machine changes no figure."""

import errno
import itertools
import os
import time
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from ceg_jax import UserError, storage
from ceg_jax.devices import sharding
from ceg_jax.settings import Compute
from ceg_jax.training import ceiling
from ceg_jax.training.checkpoints import Checkpoints
from ceg_jax.training.history import History
from ceg_jax.training.step import TrainState


@pytest.fixture(autouse=True)
def without_pauses(monkeypatch):
    monkeypatch.setattr("ceg_jax.training.checkpoints.SECONDS_BEFORE_RETRIES", (0, 0))


def saved_twice(folder):
    """Returns a function that restores a checkpoint and gives its step."""
    checkpoints = Checkpoints(folder)
    for step in (1, 2):
        state = TrainState(np.array(step, np.int32), {"weight": np.arange(999, dtype=np.float32)}, ())
        state = sharding.place(state, sharding.state_shardings(state, sharding.make_mesh()))
        checkpoints.save(step, state)
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state)
    return lambda: int(checkpoints.restore(abstract).step)


@pytest.mark.parametrize("error", [ConnectionResetError("dropped"), TimeoutError(), FileNotFoundError(), EOFError()])
def test_one_failed_download_is_tried_again(bucket, error):
    restore, errors = saved_twice(storage.locate("gs://b/checkpoints")), [error]
    before = dict(bucket.objects)

    def once(verb, _):
        if verb == "get" and errors:
            raise errors.pop()

    bucket.fault = once
    assert restore() == 2 and bucket.objects == before


def test_an_outage_that_hides_only_the_newest_checkpoint_changes_nothing(bucket):
    restore = saved_twice(storage.locate("gs://b/checkpoints"))
    before = dict(bucket.objects)

    def outage(verb, key):
        if verb == "get" and "/2/" in key:
            raise ConnectionResetError("the line dropped")

    bucket.fault = outage
    with pytest.raises(UserError, match=r"the line dropped.*Nothing was changed"):
        restore()
    assert bucket.objects == before


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ESTALE, "Stale file handle"),
        MemoryError(),
        ValueError("FAILED_PRECONDITION: Failed to read [OS error 5: EIO Input/output error] [os_error_code='5']"),
    ],
)
def test_a_fault_of_the_machine_is_not_taken_for_damage(tmp_path, error):
    restore, read = saved_twice(tmp_path), ocp.PyTreeCheckpointHandler.restore

    def failing(handler, directory, *arguments, **keywords):
        if directory.name == "2":
            raise Exception("Encountered error while reading array") from error
        return read(handler, directory, *arguments, **keywords)

    with mock.patch.object(ocp.PyTreeCheckpointHandler, "restore", failing), pytest.raises(UserError, match="Nothing"):
        restore()
    assert storage.names(tmp_path) == ["1", "2"]


def test_only_a_file_that_is_gone_is_damage_and_not_one_that_cannot_be_opened(tmp_path):
    restore = saved_twice(tmp_path)
    files = list(tmp_path.glob("2/ocdbt.process_0/d/*"))
    for file in files:
        file.unlink()
        file.symlink_to(file)
    with pytest.raises(UserError, match="Nothing was changed"):
        restore()
    for file in files:
        file.unlink()
    assert restore() == 1 and storage.names(tmp_path) == ["1", "damaged-2"]


def test_a_full_disk_under_the_curves_is_an_error_in_the_training_thread(tmp_path):
    history = History(tmp_path, 0)
    full = mock.patch("tensorboardX.record_writer.RecordWriter.write", side_effect=OSError(errno.ENOSPC, "No space"))
    with full, pytest.raises(OSError, match="No space"):
        history.add({"step": 1, "loss": 1.0})
    history.close()


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 4), ("150000 100000", 1.5)])
def test_the_ceiling_of_a_busy_cpu_is_that_of_an_idle_one(monkeypatch, tmp_path, quota, cores):
    (tmp_path / "quota").write_text(quota)
    monkeypatch.setattr(ceiling, "CPU_QUOTA", tmp_path / "quota")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr(ceiling, "einsum", lambda _, left, *rest: left)
    # Each product takes two seconds of one core, and others' work spreads them over a minute.
    clocks = {"process_time": itertools.count(step=2).__next__, "perf_counter": itertools.count(step=60).__next__}
    monkeypatch.setattr(ceiling, "time", mock.Mock(time, **clocks))
    assert ceiling.matmul_ceiling.__wrapped__(Compute()) == 2048**3 * cores
