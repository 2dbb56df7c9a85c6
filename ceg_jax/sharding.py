"""Devices, hosts and where each array lives."""

import json
import logging
import math
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ceg_jax import nvidia
from ceg_jax.errors import UserError

log = logging.getLogger(__name__)

DATA, FSDP = AXES = ("data", "fsdp")
BY_PACK = PartitionSpec(AXES)


@dataclass(frozen=True)
class Cluster:
    """How to reach the other hosts. What is left unset, JAX reads from Slurm, MPI or the TPU slice."""

    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    local_device_ids: list[int] | None = None

    def join(self) -> None:
        explicit = None not in (self.coordinator, self.num_processes, self.process_id)
        on_loopback = (self.coordinator or "").startswith(("127.", "localhost:"))
        device_ids = self.local_device_ids
        if device_ids is None and _one_process_a_host() and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
            device_ids = []  # no limit; left unset, JAX gives each task of Slurm or MPI a single GPU
        jax.config.update("jax_enable_preemption_service", False)  # SIGTERM is ours to handle
        try:
            jax.distributed.initialize(
                self.coordinator,
                self.num_processes,
                self.process_id,
                device_ids,
                cluster_detection_method="deactivate" if explicit else None,
                coordinator_bind_address=self.coordinator if on_loopback else None,
            )
        except ValueError as error:
            raise UserError(f"--distributed: {error} Give --coordinator, --num_processes and --process_id.") from error
        _keep_only_a_shared_cache()


def _one_process_a_host() -> bool:
    slurm_tasks = os.environ.get("SLURM_NTASKS")
    under_slurm = slurm_tasks is not None and slurm_tasks == os.environ.get("SLURM_STEP_NUM_NODES")
    return under_slurm or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"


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


def make_mesh(fsdp: int = 1, devices: list[Any] | None = None) -> Mesh:
    devices = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
    if len(devices) % fsdp:
        raise UserError(f"mesh.fsdp is {fsdp}, which does not divide the {len(devices)} devices.")
    return Mesh(np.array(devices).reshape(-1, fsdp), AXES)


def local_mesh() -> Mesh:
    return make_mesh(devices=jax.local_devices())


def platform_of(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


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


def state_shardings(shapes: Any, mesh: Mesh) -> Any:
    """Splits each matrix over the fsdp axis, along its longest axis that divides."""

    def sharding(array: Any) -> NamedSharding:
        divisible = [axis for axis, size in enumerate(array.shape) if size % mesh.shape["fsdp"] == 0]
        if mesh.shape["fsdp"] == 1 or len(array.shape) < 2 or not divisible:
            return NamedSharding(mesh, PartitionSpec())
        axis = max(divisible, key=lambda axis: array.shape[axis])
        return NamedSharding(mesh, PartitionSpec(*[None] * axis, "fsdp"))

    return jax.tree.map(sharding, shapes)


def place(tree: Any, shardings: Any) -> Any:
    """Puts arrays that every host holds whole onto the devices."""
    return jax.tree.map(lambda x, to: jax.make_array_from_callback(x.shape, to, x.__getitem__), tree, shardings)


def place_by_pack(tree: Any, mesh: Mesh) -> Any:
    return place(tree, jax.tree.map(lambda _: NamedSharding(mesh, BY_PACK), tree))


def own_packs(packs: int, mesh: Mesh) -> slice:
    """Which of a step's packs go to this host's devices. A mesh keeps each host's devices together."""
    mine = np.flatnonzero([device.process_index == jax.process_index() for device in mesh.devices.flat])
    each = packs // mesh.size
    return slice(int(mine[0]) * each, (int(mine[-1]) + 1) * each)


def place_own_packs(tree: Any, mesh: Mesh) -> Any:
    """Makes one batch of every host's `own_packs`."""
    return jax.make_array_from_process_local_data(NamedSharding(mesh, BY_PACK), tree)


def to_host(tree: Any) -> Any:
    """Whole NumPy arrays. With several hosts, all must call this."""
    return jax.tree.map(
        lambda x: np.asarray(x) if is_local(x) else multihost_utils.process_allgather(x, tiled=True), tree
    )


def replicate_locally(tree: Any) -> Any:
    """A whole copy on each of this host's devices. With several hosts, all must call this."""
    return jax.device_put(
        jax.tree.map(lambda x: x if is_local(x) else to_host(x), tree), NamedSharding(local_mesh(), PartitionSpec())
    )


def is_local(array: Any) -> bool:
    return getattr(array, "is_fully_addressable", True)


def is_lead() -> bool:
    """The one host that writes logs and files."""
    return jax.process_index() == 0


def on_lead(work: Callable[[], Any]) -> Any:
    """Runs `work` on the lead host alone. Every host waits, and gets its result (as JSON) or its refusal."""
    if jax.process_count() == 1:
        return work()
    try:
        mine = {"result": work() if is_lead() else None}
    except (UserError, OSError) as error:
        mine = {"error": str(error)}
    lead = gather(mine)[0]
    if "error" in lead:
        raise UserError(lead["error"])
    return lead["result"]


def gather(value: Any) -> list[Any]:
    """Every host's value, in order of host. It travels as JSON."""
    if jax.process_count() == 1:
        return [value]
    mine = json.dumps(value).encode()
    sizes = multihost_utils.process_allgather(np.int32(len(mine)))
    room = 2 ** math.ceil(math.log2(max(sizes.max(), 1)))  # few sizes, so few compilations
    padded = multihost_utils.process_allgather(np.frombuffer(mine.ljust(room), np.uint8))
    return [json.loads(row.tobytes()) for row in padded]


@contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise UserError(f"The device ran out of memory. {advice}") from error
