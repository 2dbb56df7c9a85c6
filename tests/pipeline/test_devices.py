"""One run, on many shapes of hardware. It starts from the trained models, so that its text is not near a tie."""

import shutil
import socket
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

from ceg_jax.cli import main
from ceg_jax.storage.run_folder import checkpoint_steps
from tests import tiny
from tests.processes import finish, on_two_hosts, start


@pytest.fixture(scope="module")
def command(world, trained):
    settings = {
        "data.knowledge": "",
        "teacher.model": trained / "teacher" / "model",
        "joint.init": trained / "model",
        "joint.max_steps": 4,
        "joint.learning_rate": 1e-3,
        "model.dropout": 0,
        "data.max_test_stories": 3,
    }
    return lambda folder, changes=None: world.train(folder, settings | (changes or {}))


@pytest.fixture(scope="module")
def alone(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert main(command(folder)) == 0
    return folder


def weights(run):
    return safetensors.numpy.load_file(run / "model" / "weights.safetensors")


def assert_same_run(run, expected, initial):
    for name in ("labelled/train.txt", "labelled/test.txt", "test/predictions.jsonl"):
        assert (run / name).read_text() == (expected / name).read_text()
    ours, theirs = (
        [(line["loss"], line["gradient_norm"]) for line in tiny.read_lines(folder / "joint" / "metrics.jsonl")]
        for folder in (run, expected)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    ours, theirs, before = map(weights, (run, expected, initial))
    for name in (name for name in theirs if not name.endswith("key/bias")):  # their true gradient is zero
        # By norm, since Adam amplifies rounding in the odd weight whose gradient is nearly zero.
        assert np.linalg.norm(ours[name] - theirs[name]) <= 0.005 * np.linalg.norm(theirs[name] - before[name]), name


def test_eight_devices_share_four_stories_and_their_checkpoint_restores_on_one(ceg, command, alone, trained, tmp_path):
    [output] = finish(start(command(tmp_path, {"mesh.fsdp": 4, "model.remat": True}), devices=8))
    assert "platform cpu (cpu), hosts 1, devices 8, mesh data=2 x fsdp=4" in output.splitlines()[0]
    assert "padded and masked" in output
    assert_same_run(tmp_path, alone, trained)
    shutil.rmtree(tmp_path / "model")
    shutil.rmtree(tmp_path / "test")
    assert "Continuing the joint model from step 4" in ceg(*command(tmp_path))[2]
    assert_same_run(tmp_path, alone, trained)


@pytest.mark.long
def test_two_hosts_stop_together_on_one_signal_and_continue_on_another_mesh(command, alone, trained, tmp_path):
    signal_at = ("SIGTERM", "ceg_jax.training.loop.Trainer._record", 1)
    lead, other = on_two_hosts(command(tmp_path, {"joint.micro_batch_size": 1}), signal_at)
    assert "Run the same command again" in lead and "Run the same command again" not in other
    assert checkpoint_steps(tmp_path / "joint" / "checkpoints") == [2]
    lead, other = on_two_hosts(command(tmp_path, {"mesh.fsdp": 2}))
    assert "hosts 2" in lead and "BLEU-1" in lead and "BLEU-1" not in other
    assert_same_run(tmp_path, alone, trained)


@pytest.mark.long
def test_two_hosts_keep_a_checkpoint_that_one_of_them_fails_to_read_once(ceg, command, alone, trained, tmp_path):
    arguments = command(tmp_path, {"joint.checkpoint_every": 2})
    with mock.patch("ceg_jax.family.run.save_model", side_effect=OSError):
        assert ceg(*arguments)[0] == 2
    lead, _ = on_two_hosts(arguments, ("EIO", "orbax.checkpoint.PyTreeCheckpointHandler.restore", 1))
    assert "damaged" not in lead and "Continuing the joint model from step 4" in lead
    assert_same_run(tmp_path, alone, trained)


@pytest.mark.long
def test_two_hosts_that_do_not_share_their_folder_are_refused_before_they_train(world, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = ["--distributed", f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--num_processes=2"]
    flags = ["--config.data.max_train_stories=2", "--stop_after=teacher", *cluster]
    hosts = [start([*world.train(tmp_path / str(host)), *flags, f"--process_id={host}"]) for host in range(2)]
    assert all("Host 1 does not see" in output for output in finish(*hosts, status=2))
