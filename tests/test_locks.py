"""One writer for a folder, on a disk without flock and in a bucket."""

import errno
import os
import shutil
import socket

import pytest

from ceg_jax import UserError, storage
from ceg_jax.storage import locks
from ceg_jax.storage.run_folder import RunFolder


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def without_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.3)


def test_without_flock_a_job_that_was_killed_on_another_node_is_succeeded(without_flock, tmp_path):
    with RunFolder(tmp_path / "first").lock():
        left = shutil.copytree(tmp_path / "first", tmp_path / "killed")
    [marker] = [file for file in left.iterdir() if socket.gethostname() in file.read_text()]
    marker.write_text(marker.read_text().replace(socket.gethostname(), "another-node"))
    with RunFolder(left).lock():
        storage.write_bytes(left / "a", b"second")
    assert (left / "a").read_bytes() == b"second"


@pytest.mark.parametrize("without_flock", [errno.ENOSYS], indirect=True)
def test_without_flock_a_live_writer_keeps_its_folder(without_flock, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3.0)
    with locks.lock(tmp_path, ""):
        with pytest.raises(UserError, match="in use"), locks.lock(tmp_path, "in use"):
            pass
        storage.write_bytes(tmp_path / "a", b"first")


def test_without_flock_a_writer_that_was_taken_for_dead_changes_nothing_more(without_flock, tmp_path):
    def fill(place):
        with storage.new_folder(place.with_name("model")):
            pass

    with locks.lock(tmp_path / "other", ""):
        successors = shutil.copy(tmp_path / "other" / locks.LEASE, tmp_path)
    with locks.lock(run := tmp_path / "run", ""):
        storage.write_bytes(run / "a", b"first")
        shutil.move(successors, run / locks.LEASE)
        for change in (lambda place: storage.write_bytes(place, b"stale"), storage.remove, fill):
            with pytest.raises(UserError, match="taken over"):
                change(run / "a")
    assert storage.names(run) == [locks.LEASE, locks.LOCK, "a"] and (run / "a").read_bytes() == b"first"


@pytest.mark.parametrize("key", ["b", "b/run"])
def test_a_later_launch_takes_a_bucket_folder_over_and_the_first_writes_no_more(bucket, key):
    folder = storage.locate(f"gs://{key}")
    bucket.objects[f"{key}/.lock"] = b"a dead launch's"
    with locks.lock(folder, ""):
        storage.write_bytes(folder / "joint" / "a", b"first")
        bucket.objects[f"{key}/.lock"] = b"a later launch's"
        for change in (lambda place: storage.write_bytes(place, b"stale"), storage.remove):
            with pytest.raises(UserError, match="taken over"):
                change(folder / "joint" / "a")
    assert bucket.objects == {f"{key}/.lock": b"a later launch's", f"{key}/joint/a": b"first"}
