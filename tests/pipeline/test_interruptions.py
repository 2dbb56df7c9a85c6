"""Real processes are killed and signalled, and the run must come out as if nothing had happened."""

import signal

import pytest

from ceg_jax.cli import main
from ceg_jax.storage.run_folder import checkpoint_steps
from tests.processes import finish, kill_two_hosts_in_a_save, on_two_hosts, start
from tests.tiny import read_lines

SHORT = {
    "teacher.max_steps": 6,
    "teacher.checkpoint_every": 2,
    "joint.max_steps": 6,
    "joint.checkpoint_every": 2,
    "joint.evals_per_epoch": 1,
    "decode.batch_size": 2,
}
A_STEP = "ceg_jax.training.loop.Trainer._record"
KILLS = {
    "the teacher": (A_STEP, 4),
    "labelling": ("ceg_jax.ceg.stages.release_line", 4),
    "a save": ("orbax.checkpoint.PyTreeCheckpointHandler.finalize", 2),
    "joint training": (A_STEP, 2),
    "the dev pass": ("ceg_jax.family.generation.score_endings", 3),
    "the test": ("ceg_jax.pipeline.scoring.prediction_line", 4),
}


@pytest.fixture(scope="module")
def unbroken(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert main(world.train(folder, SHORT)) == 0
    return results(folder)


def results(run):
    names = ["teacher/model/weights.safetensors", "model/weights.safetensors", "test/predictions.jsonl"]
    files = {name: (run / name).read_bytes() for name in [*names, "labelled/train.txt", "labelled/test.txt"]}
    for stage in ("teacher", "joint"):
        lines = read_lines(run / stage / "metrics.jsonl")
        files[stage] = [(line["step"], line.get("loss"), line.get("dev_bleu_1")) for line in lines]
    return files


@pytest.mark.long
def test_a_run_killed_in_every_phase_ends_bit_for_bit_as_an_unbroken_one(ceg, world, unbroken, tmp_path):
    command = world.train(tmp_path / "run", SHORT)
    for point in KILLS.values():
        finish(start(command, signal_at=("SIGKILL", *point)), status=-signal.SIGKILL)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert ceg(*world.train(moved, SHORT))[0] == 0
    assert results(moved) == unbroken
    assert [step for step, loss, _ in unbroken["joint"] if loss] == [1, 2, 3, 4, 5, 6]


def test_sigterm_and_ctrl_c_save_at_once_and_say_how_to_continue(ceg, world, unbroken, tmp_path):
    command = world.train(tmp_path, SHORT)
    for name, call, step in (("SIGTERM", 3, "3"), ("SIGINT", 2, "5")):
        [output] = finish(start(command, signal_at=(name, A_STEP, call)))
        assert "Run the same command again to continue" in output
        assert "Traceback" not in output and "\r" not in output
        assert max(path.name for path in (tmp_path / "teacher" / "checkpoints").iterdir()) == step
    assert ceg(*command)[0] == 0
    assert results(tmp_path) == unbroken


def test_queueing_a_step_ahead_as_on_an_accelerator_changes_nothing(ceg, world, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr("ceg_jax.training.loop._runs_ahead", lambda: True)
    assert ceg(*world.train(tmp_path, SHORT))[0] == 0
    assert results(tmp_path) == unbroken


SHARDED = {"mesh.fsdp": 2}


@pytest.mark.long
def test_two_hosts_killed_in_a_save_of_their_shards_continue_bit_for_bit(world, tmp_path):
    on_two_hosts(world.train_joint(tmp_path / "unbroken", SHARDED))
    command, checkpoints = world.train_joint(tmp_path / "run", SHARDED), tmp_path / "run/joint/checkpoints"
    kill_two_hosts_in_a_save(command, save=2)
    assert list(checkpoints.glob("4.*.0-of-2")) and checkpoint_steps(checkpoints) == [2]
    lead, _ = on_two_hosts(command)
    assert "Continuing the joint model from step 2" in lead and "warning" not in lead
    for name in ("model/weights.safetensors", "test/predictions.jsonl"):
        assert (tmp_path / "run" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
    sizes = [sum(file.stat().st_size for file in part.glob("**/d/*")) for part in checkpoints.iterdir()]
    assert len(sizes) == 2 and min(sizes) > 0.8 * max(sizes)
