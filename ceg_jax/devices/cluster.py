"""Joining the other hosts of a run, and reporting the devices that it has."""

import logging
import os
import re
import shutil
import socket
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from ceg_jax.devices import nvidia
from ceg_jax.devices.hosts import gather, is_lead
from ceg_jax.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cluster:
    """How to reach the other hosts. What is left unset, JAX reads from Slurm, MPI or the TPU slice."""

    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    local_device_ids: list[int] | None = None

    def join(self) -> None:
        count, rank = self.num_processes, self.process_id
        if "OMPI_COMM_WORLD_SIZE" in os.environ:
            # JAX knows only Open MPI 4. Inside a Slurm job it would take Open MPI 5's helper tasks for the ranks.
            count = int(os.environ["OMPI_COMM_WORLD_SIZE"]) if count is None else count
            rank = int(os.environ["OMPI_COMM_WORLD_RANK"]) if rank is None else rank
            if not (self.coordinator or os.environ.keys() & {"OMPI_MCA_orte_hnp_uri", "JAX_COORDINATOR_ADDRESS"}):
                raise UserError("This mpirun does not tell its ranks where the first is. Give --coordinator=HOST:PORT.")
        on_loopback = (self.coordinator or "").startswith(("127.", "localhost:"))
        jax.config.update("jax_enable_preemption_service", False)  # SIGTERM is ours to handle
        try:
            jax.distributed.initialize(
                self.coordinator,
                count,
                rank,
                _launchers_devices() if self.local_device_ids is None else self.local_device_ids,
                cluster_detection_method="deactivate" if None not in (self.coordinator, count, rank) else None,
                coordinator_bind_address=self.coordinator if on_loopback else None,
            )
        except ValueError as error:
            raise UserError(f"--distributed: {error} Give --coordinator, --num_processes and --process_id.") from error
        _keep_only_a_shared_cache()


def _launchers_devices() -> list[int] | None:
    """Returns the GPUs that this task should take. An empty list is all that it sees, and None leaves it to JAX.

    JAX gives a task the GPU that has its number on the node, whether or not the task can see it.
    """
    environment, seen = os.environ, len(nvidia.visible_gpus())
    if environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:  # before Slurm, whose variables describe mpirun's helpers
        ranks = int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"])
        return [int(environment["OMPI_COMM_WORLD_LOCAL_RANK"])] if 1 < ranks <= seen else []
    tasks = environment.get("SLURM_NTASKS")
    if seen == 1 or (tasks is not None and tasks == environment.get("SLURM_STEP_NUM_NODES")):
        return []
    granted = f"gpu:{environment.get('SLURM_GPUS_PER_TASK', '')},{environment.get('SLURM_TRES_PER_TASK', '')}"
    if found := re.search(r"gpu(?::[^,=]*)?[:=](\d+)(?:,|$)", granted):  # such as gpu:2 or gres/gpu:h100=2
        each, number = int(found[1]), int(environment.get("SLURM_LOCALID", 0))
        return [] if seen <= each else list(range(number * each, (number + 1) * each))  # under --gpu-bind=none
    return None


def _keep_only_a_shared_cache() -> None:
    """Only the lead writes compiled programs. If it alone found one again, it would skip its share of the tuning of
    GPU kernels, and the other hosts would wait for that share until they timed out."""
    folder, enabled = (jax.config.values[key] for key in ("jax_compilation_cache_dir", "jax_enable_compilation_cache"))
    jax.config.update("jax_enable_compilation_cache", False)  # to gather is to compile
    with ExitStack() as stack:
        mark = None
        if folder and "://" not in folder and is_lead():
            with suppress(OSError):
                Path(folder).mkdir(parents=True, exist_ok=True)
                mark = Path(stack.enter_context(tempfile.NamedTemporaryFile(dir=folder)).name).name
        mark = gather(mark)[0]
        shared = all(gather(bool(enabled and folder and ("://" in folder or (mark and Path(folder, mark).exists())))))
    jax.config.update("jax_enable_compilation_cache", shared)
    compilation_cache.reset_cache()  # JAX asks only once whether it is on
    if enabled and folder and not shared and is_lead():
        log.warning(
            "Not every host sees %s, so compiled programs are not kept and a restart compiles again. "
            "Set JAX_COMPILATION_CACHE_DIR to a folder that all hosts see.",
            folder,
        )


def log_devices(mesh: Mesh) -> None:
    platform = jax.default_backend()
    log.info(
        "platform %s (%s), hosts %d, devices %d, mesh data=%d x fsdp=%d",
        platform,
        mesh.devices.flat[0].device_kind,
        jax.process_count(),
        mesh.size,
        *mesh.devices.shape,
    )
    for warning in device_warnings():
        log.warning(warning)


def device_warnings() -> list[str]:
    """GPUs left unused, and libraries that clash. With several hosts, all must call this."""
    platform = jax.default_backend()
    if platform == "cpu" and shutil.which("nvidia-smi") and Path("/dev/nvidiactl").exists():
        return ['This machine has an NVIDIA GPU, but JAX is on the CPU. Install it with: pip install ".[cuda]"']
    if platform != "gpu":
        return []
    processes = gather([socket.gethostname(), nvidia.visible_gpus(), jax.local_device_count()])
    return [*nvidia.unused_gpus(processes), *nvidia.clashing_libraries()]
