"""The mesh, and where each array lives on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ceg_jax.errors import UserError

DATA, FSDP = AXES = ("data", "fsdp")
BY_PACK = PartitionSpec(AXES)


def make_mesh(fsdp: int = 1, devices: list[Any] | None = None) -> Mesh:
    """Lays out these devices, or else all. On a TPU, neighbours in the mesh are then neighbours in its torus."""
    chosen = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
    if len(chosen) % fsdp:
        raise UserError(f"mesh.fsdp is {fsdp}, which does not divide the {len(chosen)} devices.")
    if devices or chosen[0].platform != "tpu":  # in order of host, so that a group of FSDP shares NVLink
        return Mesh(np.array(chosen).reshape(-1, fsdp), AXES)
    slices = len({getattr(device, "slice_index", 0) for device in chosen})
    if len(chosen) // slices % fsdp:
        raise UserError(f"mesh.fsdp is {fsdp}, which does not divide the {len(chosen) // slices} chips of a slice.")
    shape = len(chosen) // slices // fsdp, fsdp
    if slices > 1:
        return Mesh(
            mesh_utils.create_hybrid_device_mesh(shape, (slices, 1), chosen, allow_split_physical_axes=True), AXES
        )
    return Mesh(mesh_utils.create_device_mesh(shape, chosen, allow_split_physical_axes=True), AXES)


def local_mesh() -> Mesh:
    return make_mesh(devices=jax.local_devices())


def platform_of(mesh: Any) -> str:
    """A plan's mesh may be abstract, with only a description of its devices."""
    return (mesh.abstract_device if isinstance(mesh, jax.sharding.AbstractMesh) else mesh.devices.flat[0]).platform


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


def abstract(tree: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    """Returns the shapes of these arrays as they would lie on the mesh."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec)), tree)


def place_by_pack(tree: Any, mesh: Mesh) -> Any:
    return place(tree, jax.tree.map(lambda _: NamedSharding(mesh, BY_PACK), tree))


def own_packs(packs: int, mesh: Mesh) -> np.ndarray:
    """Returns the indices of a step's packs that go to this host's devices. On a TPU they need not be adjacent."""
    is_mine = [device.process_index == jax.process_index() for device in mesh.devices.flat]
    return np.flatnonzero(np.repeat(is_mine, packs // mesh.size))


def place_own_packs(tree: Any, mesh: Mesh) -> Any:
    """Makes one batch of every host's `own_packs`."""
    return jax.make_array_from_process_local_data(NamedSharding(mesh, BY_PACK), tree)


def to_host(tree: Any) -> Any:
    """Whole NumPy arrays. With several hosts, all must call this."""
    return jax.tree.map(
        lambda x: np.asarray(x) if is_local(x) else multihost_utils.process_allgather(x, tiled=True), tree
    )


def copy_to_host(tree: Any) -> Any:
    """Works as `to_host`, but outlasts a step: a CPU gives views of the buffers that the next step overwrites."""
    return jax.tree.map(np.array, to_host(tree)) if jax.default_backend() == "cpu" else to_host(tree)


def replicate_locally(tree: Any) -> Any:
    """Returns a whole copy on each of this host's devices. With several hosts, all must call this."""
    return jax.device_put(
        jax.tree.map(lambda x: x if is_local(x) else to_host(x), tree), NamedSharding(local_mesh(), PartitionSpec())
    )


def is_local(array: Any) -> bool:
    return getattr(array, "is_fully_addressable", True)


@contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise UserError(f"The device ran out of memory. {advice}") from error
