"""Runs in a real S3 server. Each launch is a process with an empty disk, but for the cache of compiled programs."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from upath import UPath

from tests import tiny
from tests.buckets import client_environment, seaweedfs
from tests.pipeline.test_interruptions import A_STEP, SHARDED, SHORT, results
from tests.processes import ROOT, finish, kill_two_hosts_in_a_save, on_two_hosts, start

pytestmark = [pytest.mark.slow, pytest.mark.buckets]

KILLS = (  # each with what its launch must have found in the bucket
    (A_STEP, 4, "Training the teacher"),
    ("ceg_jax.ceg.stages.release_line", 7, "Continuing the teacher model from step 2"),
    ("ceg_jax.family.generation.score_endings", 3, "labelling dev"),
    ("s3fs.S3FileSystem.put_file", 4, "Continuing the joint model from step 2"),  # within a checkpoint's upload
    ("ceg_jax.pipeline.scoring.prediction_line", 4, "Continuing the joint model from step 2"),
)
REMOTE = tiny.World(UPath("s3://stories/world"))


@pytest.fixture(scope="module")
def server(world, tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("seaweedfs"), "stories") as (port, client):
        for file in filter(Path.is_file, world.root.rglob("*")):
            client.put_file(str(file), f"stories/world/{file.relative_to(world.root).as_posix()}")
        yield port, client


@pytest.fixture
def empty_machine(server, tmp_path):
    def options(**changes):
        disk = tempfile.mkdtemp(dir=tmp_path)
        places = {"HOME": disk, "TMPDIR": disk, "PYTHONPATH": os.pathsep.join(map(str, (ROOT, *sys.path)))}
        return {"cwd": disk, "env": client_environment(server[0]) | places | changes}

    return options


def download(client, key, folder):
    for name in client.find(key):
        (file := folder / name.removeprefix(f"{key}/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(client.cat_file(name))
    return folder


def test_a_run_killed_in_every_phase_continues_on_empty_disks_and_ends_bit_for_bit(
    ceg, world, server, empty_machine, tmp_path
):
    assert ceg(*world.train(tmp_path / "unbroken", SHORT))[0] == 0
    run = "s3://stories/[v2] bart"
    command = REMOTE.train(run, SHORT)
    for function, call, found in KILLS:
        killed = start(command, signal_at=("SIGKILL", function, call), **empty_machine())
        [output] = finish(killed, status=-signal.SIGKILL)
        assert found in output and "warning" not in output
    assert "labelling" not in output
    finish(start(command, **(last := empty_machine())))
    assert not list(Path(last["cwd"]).iterdir())
    copy = download(server[1], "stories/[v2] bart", tmp_path / "copy")
    assert results(copy) == results(tmp_path / "unbroken")
    assert [path.name for path in (copy / "joint" / "checkpoints").iterdir()] == ["6"]

    flags = [f"--data={run}/labelled", "--output=s3://stories/scores", "--max_new_tokens=12", "--batch_size=2"]
    finish(start(["evaluate", f"--model={run}/model", *flags], **empty_machine()))
    assert server[1].cat_file("stories/scores/predictions.jsonl") == (copy / "test/predictions.jsonl").read_bytes()


def test_a_run_in_the_bucket_extends_as_one_on_disk_does(ceg, world, server, empty_machine, tmp_path):
    assert ceg(*world.train(tmp_path / "short", SHORT))[0] == 0
    further = ["train", "--config.joint.max_steps=8"]
    assert ceg(*further, f"--extend={tmp_path / 'short'}", f"--workdir={tmp_path / 'long'}")[0] == 0
    finish(start(REMOTE.train("s3://stories/short", SHORT), **empty_machine()))
    command = [*further, "--extend=s3://stories/short", "--workdir=s3://stories/long"]
    [output] = finish(start(command, **empty_machine()))
    assert "from step 6" in output and "labelling" not in output
    on_disk, in_the_bucket = tmp_path / "long", download(server[1], "stories/long", tmp_path / "copy")
    for name in ("model/weights.safetensors", "test/predictions.jsonl", "labelled/train.txt"):
        assert (in_the_bucket / name).read_bytes() == (on_disk / name).read_bytes()


def test_two_hosts_stop_and_continue_through_the_bucket(server, empty_machine):
    command = [*REMOTE.train("s3://stories/two", {"teacher.max_steps": 3}), "--stop_after=teacher"]
    lead, _ = on_two_hosts(command, ("SIGTERM", A_STEP, 1), **empty_machine())
    assert "Run the same command again" in lead
    lead, _ = on_two_hosts(command, **empty_machine())
    assert "Continuing the teacher model from step 2" in lead
    log = server[1].cat_file("stories/two/teacher/metrics.jsonl")
    assert [json.loads(line)["step"] for line in log.splitlines()] == [1, 2, 3]


def test_two_hosts_killed_in_a_save_of_their_shards_continue_bit_for_bit(server, empty_machine):
    on_two_hosts(REMOTE.train_joint("s3://stories/unbroken", SHARDED), **empty_machine())
    command, client = REMOTE.train_joint("s3://stories/sharded", SHARDED), server[1]
    kill_two_hosts_in_a_save(command, save=2, **empty_machine())
    parts = [name.rpartition("/")[2] for name in client.ls("stories/sharded/joint/checkpoints", refresh=True)]
    assert sorted((name[0], name[-6:]) for name in parts) == [("2", "0-of-2"), ("2", "1-of-2"), ("4", "0-of-2")]
    lead, _ = on_two_hosts(command, **empty_machine())
    assert "Continuing the joint model from step 2" in lead
    for name in ("model/weights.safetensors", "test/predictions.jsonl"):
        assert client.cat_file(f"stories/sharded/{name}") == client.cat_file(f"stories/unbroken/{name}")


@pytest.mark.parametrize(
    "keys", [{"AWS_SECRET_ACCESS_KEY": "wrong"}, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}]
)
def test_wrong_or_missing_keys_get_one_message(empty_machine, keys):
    [output] = finish(start(REMOTE.train("s3://stories/keys"), **empty_machine(**keys)), status=2)
    assert output.startswith("error: s3://stories/keys: ") and len(output.splitlines()) == 1
