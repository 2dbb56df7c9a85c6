"""The commands and the Python API on gs:// names, which lead to a bucket in memory."""

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

from ceg_jax import UserError, load_model, storage
from ceg_jax.ceg.config import ModelConfig
from ceg_jax.ceg.pretrained import Pretrained
from ceg_jax.data.stories import read_stories
from tests import tiny


@pytest.fixture(autouse=True)
def nothing_is_written_here(tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    yield
    assert not list(here.iterdir())


def test_a_model_is_saved_to_a_bucket_and_loads_from_it(trained, bucket):
    load_model(trained / "model").save("gs://b/model")
    assert bucket.objects["b/model/weights.safetensors"] == (trained / "model" / "weights.safetensors").read_bytes()
    np.testing.assert_array_equal(*(load_model(at).params["embedding"] for at in ("gs://b/model/", trained / "model")))
    with pytest.raises(UserError, match="gs://b/model already exists"):
        load_model("gs://b/model").save("gs://b/model")
    with pytest.raises(UserError, match="gs://b/other: no such folder"):
        load_model("gs://b/other")


def test_a_run_whose_upload_failed_continues_from_the_bucket_bit_for_bit(ceg, world, bucket, tmp_path):
    run, changes = storage.locate("gs://b/[v2] bart"), {"joint.evals_per_epoch": 1}
    for failing, continued in (("checkpoints/6/manifest", ""), ("model/model.json", "from step 4")):

        def outage(verb, key, failing=failing):
            if verb == "put" and failing in key:
                raise ConnectionResetError("the line dropped")

        bucket.fault = outage
        status, _, log = ceg(*world.train_joint(run, changes))
        assert status == 2 and "the line dropped" in log and continued in log
    bucket.fault = None
    with pytest.raises(UserError, match="is incomplete"):
        load_model(f"{run}/model")
    assert ceg(*world.train_joint(run, changes))[0] == ceg(*world.train_joint(tmp_path / "run", changes))[0] == 0
    for name in ("model/weights.safetensors", "test/predictions.jsonl"):
        assert (run / name).read_bytes() == (tmp_path / "run" / name).read_bytes()
    ours, theirs = (
        [(line["step"], line.get("loss")) for line in tiny.read_lines(folder / "joint" / "metrics.jsonl")]
        for folder in (run, tmp_path / "run")
    )
    assert ours == theirs and storage.names(run / "joint" / "checkpoints") == ["6"]
    assert any("tfevents" in name for name in storage.names(run / "joint"))


def test_a_launch_with_other_settings_does_not_displace_the_running_one(ceg, world, trained, bucket):
    bucket.upload(trained, "b/run")
    del bucket.objects["b/run/test/metrics.json"]
    bucket.objects["b/run/.lock"] = b"the running one's"
    before = dict(bucket.objects)
    status, _, log = ceg(*world.train("gs://b/run", {"seed": 1}))
    assert status == 2 and "holds another run" in log and bucket.objects == before


def test_a_teacher_is_exported_within_a_bucket_and_opens_there_as_a_bart(ceg, trained, bucket):
    bucket.upload(trained / "teacher" / "model", "b/teacher")
    assert ceg("export", "--model=gs://b/teacher", "--output=gs://b/bart")[0] == 0
    bart, teacher = Pretrained.open("gs://b/bart"), load_model(trained / "teacher" / "model")
    np.testing.assert_array_equal(bart.params(ModelConfig(bart.bart))["embedding"], teacher.params["embedding"])


def test_every_input_of_a_run_may_lie_in_a_bucket(ceg, world, trained, bucket):
    bucket.upload(world.root, "b/[1]")
    remote, saved = tiny.World(storage.locate("gs://b/[1]")), "gs://b/[1]/run/teacher/model"
    status, _, log = ceg(*remote.train("gs://b/[1]/run", {"model.pretrained": world.root / "bart"}))
    assert status == 0 and "is finished already" in log  # so what it read has the fingerprints of the local files
    changes = {"data.knowledge": "", "teacher.model": saved, "joint.init": "gs://b/[1]/run/model"}
    assert ceg(*remote.train("gs://b/again", changes), "--stop_after=labels")[0] == 0
    assert bucket.objects["b/again/labelled/train.txt"] == (trained / "labelled" / "train.txt").read_bytes()
    status, _, log = ceg(*remote.train("gs://b/again", {"data.stories": "gs://b/nowhere.csv"}))
    assert status == 2 and "gs://b/nowhere.csv: no such file" in log


def test_tables_and_parquet_are_read_from_a_bucket(bucket, tmp_path):
    table = pyarrow.table({"text": [" ".join((*story.context, story.ending)) for story in tiny.STORIES]})
    pyarrow.parquet.write_table(table, tmp_path / "stories.parquet")
    pyarrow.csv.write_csv(table, tmp_path / "stories.csv")
    bucket.upload(tmp_path, "b/[1]")
    for source in ("gs://b/[1]", "gs://b/[1]/stories.parquet", "s3://b/[1]/stories.csv"):
        assert [story.ending for story in read_stories(source).split("all")] == [s.ending for s in tiny.STORIES]


def test_runs_in_a_bucket_are_compared_reported_and_put_on_a_sheet(ceg, trained, bucket):
    bucket.upload(trained, "b/lr=1")
    bucket.upload(trained / "test", "b/scores")
    systems = ["gs://b/lr=1", "mine=gs://b/scores"]
    status, table, _ = ceg("compare", *systems, "--format=csv")
    assert status == 0 and [row.split(",")[0] for row in table.splitlines()[1:]] == ["lr=1", "mine"]
    assert ceg("report", *systems, "--output=gs://b/page.html")[0] == 0
    assert b"The crowd cheered." in bucket.objects["b/page.html"]
    assert ceg("sheet", *systems, "--output=gs://b/sheet.csv", "--key=gs://b/key.json")[0] == 0
    assert b"The crowd cheered." in bucket.objects["b/sheet.csv"] and "b/key.json" in bucket.objects
