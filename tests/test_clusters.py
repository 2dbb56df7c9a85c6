"""What a real cluster's launcher, libraries and disks would do to a run."""

import os
import socket
import subprocess
import sys
from unittest import mock

import jax
import pytest
from jax._src import distributed

from ceg_jax.devices import nvidia, runtime
from ceg_jax.devices.cluster import Cluster
from ceg_jax.errors import UserError
from tests.processes import ROOT, finish

SLURM = {
    f"SLURM_{k}": v for k, v in {"JOB_ID": 1, "STEP_NODELIST": "localhost", "STEP_NUM_NODES": 2, "PROCID": 1}.items()
}
MPI = {f"OMPI_COMM_WORLD_{k}": v for k, v in {"SIZE": 16, "RANK": 11, "LOCAL_SIZE": 8, "LOCAL_RANK": 3}.items()}


@pytest.fixture
def launch(monkeypatch):
    """Returns the task's rank, the number of tasks and its GPUs. JAX's own detection runs, without its network."""
    settings = {"jax_cuda_visible_devices": "all"}
    monkeypatch.setattr(distributed, "_jax", mock.Mock())
    monkeypatch.setattr(distributed.clusters.ClusterEnv, "_cluster_types", [distributed.clusters.SlurmCluster])
    monkeypatch.setattr(distributed, "global_state", distributed.State())
    monkeypatch.setattr(distributed.xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr("ceg_jax.devices.cluster._keep_only_a_shared_cache", lambda: None)

    def join(environment, **flags):
        for name, value in ({"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"} | environment).items():
            monkeypatch.setenv(name, str(value))
        Cluster(**flags).join()
        state = distributed.global_state
        return state.process_id, state.num_processes, settings["jax_cuda_visible_devices"]

    return join


@pytest.mark.parametrize(
    ("tasks", "more", "flag", "expected"),
    [
        (2, {}, None, "all"),
        (16, {}, None, "3"),
        (2, {}, [2, 3], "2,3"),
        (16, {"CUDA_VISIBLE_DEVICES": "0"}, None, "all"),
        (8, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": 2}, None, "all"),
        (8, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_TRES_PER_TASK": "cpu=4,gres/gpu:h100=2"}, None, "all"),
        (8, {"SLURM_GPUS_PER_TASK": "a100:2"}, None, "6,7"),
    ],
    ids=["one a node", "one a GPU", "by hand", "--gpus-per-task=1", "--gpus-per-task=2", "as TRES", "--gpu-bind=none"],
)
def test_a_slurm_task_takes_the_gpus_that_are_its_own(launch, tasks, more, flag, expected):
    environment = SLURM | {"SLURM_NTASKS": tasks, "SLURM_LOCALID": 3} | more
    assert launch(environment, local_device_ids=flag) == (1, tasks, expected)


@pytest.mark.parametrize("around", [{}, SLURM | {"SLURM_NTASKS": 2, "SLURM_LOCALID": 0}], ids=["alone", "in Slurm"])
def test_a_rank_of_open_mpi_5_takes_one_gpu_and_needs_only_the_coordinator(launch, around):
    with pytest.raises(UserError, match="Give --coordinator=HOST:PORT"):
        launch(MPI | around)
    assert launch(MPI | around, coordinator="127.0.0.1:1234") == (11, 16, "3")


def test_a_rank_that_was_given_gpus_of_its_own_takes_them_all(launch):
    assert launch(MPI | {"CUDA_VISIBLE_DEVICES": "6,7"}, coordinator="127.0.0.1:1234") == (11, 16, "all")


@pytest.mark.parametrize("command", [["check"], ["train", "--config=joint"]])
def test_a_pod_needs_the_flag_before_any_work(ceg, monkeypatch, tmp_path, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    status, _, error = ceg(*command)
    assert status == 2 and "Add --distributed" in error and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("folder", "is_local"), [("gs://b/compiled", False), ("/compiled", True)])
def test_xlas_own_cache_is_off_when_programs_are_kept_in_a_bucket(monkeypatch, folder, is_local):
    monkeypatch.setattr(jax, "config", config := mock.Mock(values={"jax_compilation_cache_dir": folder}))
    runtime.configure()
    assert config.update.mock_calls == (
        [] if is_local else [mock.call("jax_persistent_cache_enable_xla_caches", "none")]
    )


def test_gpus_that_no_process_of_a_host_uses_get_a_warning():
    eight = list("01234567")
    assert not nvidia.unused_gpus([("a", eight, 8), *[("b", eight, 1)] * 8, ("c", ["0"], 1), ("c", ["1"], 1)])
    assert "b uses 2 of its 8 GPUs" in nvidia.unused_gpus([("a", eight, 8), ("b", eight, 1), ("b", eight, 1)])[0]


def test_libraries_installed_for_two_cudas_get_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for package in ("nvidia_cudnn_cu12", "nvidia_cudnn_cu13", "nvidia_nccl_cu13"):
        (tmp_path / f"{package}-1.0.dist-info").mkdir()
        (tmp_path / f"{package}-1.0.dist-info" / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
    assert "of cudnn are installed" in nvidia.clashing_libraries()[0]


def test_each_platform_gets_only_its_own_compiler_options(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    runtime.configure()
    assert not os.environ["XLA_FLAGS"] and not runtime.compiler_options("tpu")
    assert {name.split("_")[1] for name in runtime.GPU_OPTIONS} == {"gpu"}
    assert runtime.compiler_options("gpu").keys().isdisjoint(runtime.CPU_OPTIONS)


TWO_HOSTS = """
import sys, jax, numpy as np
from ceg_jax.devices.cluster import Cluster
Cluster(sys.argv[1], 2, int(sys.argv[2])).join()
jax.jit(lambda x: x @ x)(np.eye(3))
"""


@pytest.mark.long
@pytest.mark.parametrize("shared", [True, False])
def test_compiled_programs_are_kept_only_where_every_host_finds_them(tmp_path, shared):
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", TWO_HOSTS, coordinator, str(host)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=ROOT,
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / ("0" if shared else str(host)))},
        )
        for host in range(2)
    ]
    lead, _ = finish(*hosts)
    assert any((tmp_path / "0").iterdir()) == shared
    assert ("Not every host sees" in lead) != shared
