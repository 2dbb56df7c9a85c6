"""The same promises on a disk and in a bucket."""

import itertools
from contextlib import suppress
from pathlib import Path

import pytest

from ceg_jax import UserError, storage
from ceg_jax.data.json_lines import read_records
from ceg_jax.evaluation.curves import _read_log
from ceg_jax.storage.mirror import Mirror
from ceg_jax.training.history import read_up_to


@pytest.fixture(params=["disk", "bucket"])
def root(request, tmp_path):
    return storage.locate(f"{tmp_path if request.param == 'disk' else 'gs://b'}/[v2] bart")


class Killed(BaseException):
    pass


def fill(folder, **files):
    with storage.new_folder(folder) as draft:
        for name, text in files.items():
            (draft / name).write_text(text)


def contents(folder):
    return {name: (folder / name).read_text() for name in storage.names(folder)}


def killed_at_change(number):
    changes = itertools.count()

    def fault(verb, _):
        if verb in ("put", "delete") and next(changes) >= number:
            raise Killed

    return fault


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(root):
    storage.write_bytes(root / "a", b"old")
    with pytest.raises(Killed), storage.replacing_file(root / "a") as file:
        file.write("new")
        raise Killed
    assert contents(root) == {"a": "old"}


def test_a_folder_is_never_overwritten(root):
    fill(root / "model", a="1")
    for taken in (root / "model", root / "model" / "a"):
        with pytest.raises(UserError, match="already exists"):
            fill(taken, b="2")
    assert contents(root / "model") == {"a": "1"}


def test_renaming_and_removing_touch_no_neighbour(root):
    for name in ("1", "12", "[1]"):
        fill(root / name, a=name)
    storage.rename(root / "[1]", "aside")
    storage.remove(root / "1")
    storage.remove(root / "missing")
    assert {name: contents(root / name) for name in storage.names(root)} == {"12": {"a": "12"}, "aside": {"a": "[1]"}}


@pytest.mark.parametrize("change", range(4))
def test_a_folder_killed_on_its_way_into_or_out_of_a_bucket_is_never_taken_for_whole(bucket, change):
    folder = storage.locate("gs://b/model")
    bucket.fault = killed_at_change(change)
    with pytest.raises(Killed):
        fill(folder, a="1", stale="2")
    bucket.fault = None
    assert not storage.is_whole(folder)
    fill(folder, a="3", b="4")
    assert storage.is_whole(folder) and contents(folder) == {"a": "3", "b": "4"}
    bucket.fault = killed_at_change(change)
    with suppress(Killed):
        storage.remove(folder)
    assert storage.is_whole(folder) == (contents(folder) == {"a": "3", "b": "4"})


def test_what_a_user_put_beside_an_unfinished_folders_files_is_not_cleared(bucket):
    bucket.objects |= {"b/model/.unfinished": b'["a"]', "b/model/a": b"", "b/model/notes": b"mine"}
    with pytest.raises(UserError, match="already exists"):
        fill(storage.locate("gs://b/model"), a="1")


def test_an_upload_that_arrives_short_is_refused(bucket, monkeypatch):
    monkeypatch.setattr(bucket, "put_file", lambda self, _, key: self.pipe_file(key, b"ha"))
    with pytest.raises(UserError, match="did not store all"):
        storage.write_bytes(storage.locate("gs://b/a"), b"half")
    assert not bucket.objects


def test_an_outage_is_an_error_and_not_an_absence(bucket):
    folder = storage.locate("gs://b/run")

    def outage(*_):
        raise ConnectionResetError("the line dropped")

    bucket.fault = outage
    for look in (storage.exists, storage.names, storage.is_whole):
        with pytest.raises(UserError, match="gs://b/run: the line dropped"):
            look(folder)


def test_a_growing_file_reaches_the_bucket_as_it_grows_and_outlasts_an_outage(bucket, monkeypatch):
    monkeypatch.setattr("ceg_jax.storage.mirror.SECONDS_BETWEEN_UPLOADS", 0)
    bucket.objects["b/run/log"] = b"one\n"

    def outage(*_):
        raise TimeoutError

    with Mirror(storage.locate("gs://b/run"), ["log"]) as mirror:
        with (mirror.local / "log").open("a") as file:
            file.write("two\n")
        for fault, stored in ((outage, b"one\n"), (None, b"one\ntwo\n")):
            bucket.fault = fault
            mirror.push_if_due()
            assert bucket.objects["b/run/log"] == stored


@pytest.mark.parametrize("name", ["gs:/b/x", Path("s3://b/x"), "gs://", "s3:///x", "az://b/x", "https://b.invalid/x"])
def test_a_url_that_is_not_a_buckets_is_never_taken_for_a_local_path(name):
    with pytest.raises(UserError, match="is not a local path, gs://BUCKET/PATH or s3://BUCKET/PATH"):
        storage.locate(name)


def test_a_missing_client_names_the_extra(monkeypatch):
    def missing(_):
        raise ImportError("Install s3fs to access S3")

    monkeypatch.setattr("upath.core.get_filesystem_class", missing)
    with pytest.raises(UserError, match=r"pip install \"\.\[buckets\]\""):
        storage.locate("s3://b/x")


@pytest.mark.parametrize("depth", [65, 500, 100_000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_deep_nesting_gets_a_message_from_every_reader_of_json(tmp_path, depth, opening, closing):
    (file := tmp_path / "file.json").write_text(f'{{"step": {opening * (depth - 1)}1{closing * (depth - 1)}}}\n')
    for read in (storage.read_json, lambda path: list(read_records(path)), lambda path: _read_log(path, "joint")):
        with pytest.raises(UserError, match=r"nested more than 64 levels|not a line of a training log"):
            read(file)
    assert read_up_to(file, 1) == []


def test_json_of_another_kind_is_refused(tmp_path):
    (file := tmp_path / "config.json").write_text("[" * 64 + "]" * 64)
    assert storage.read_json(file, list)
    with pytest.raises(UserError, match=r"config\.json must hold a JSON object"):
        storage.read_json(file)


def test_googles_client_lists_no_sibling_as_a_folders_own():
    gcsfs = pytest.importorskip("gcsfs.core")

    class Offline(gcsfs.GCSFileSystem):
        async def _call(self, method, path, *names, prefix="", **_):
            if len(names) > 1:  # it asks for one object
                raise FileNotFoundError(names)
            keys = [
                key for key in ("run/1/a", "run/12/a", "run/2", "run/20", "run/30/a") if key.startswith(prefix or "")
            ]
            return {"kind": "storage#objects", "items": [{"name": key, "bucket": "b", "size": "1"} for key in keys]}

    client = Offline(token="anon", project="none", use_listings_cache=False)
    found = [client.find(f"b/{key}") for key in ("run/1", "run/2", "run/3")]
    assert found == [["b/run/1/a"], ["b/run/2"], []]
