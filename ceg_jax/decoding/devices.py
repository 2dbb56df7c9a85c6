"""Running decoding's programs on this host's devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from ceg_jax import runtime, sharding
from ceg_jax.nn.tensors import Params


class Devices:
    def __init__(self, params: Params, mesh: Mesh) -> None:
        """`params` must be whole on every device of `mesh`."""
        self.params, self.mesh = params, mesh

    def call(self, program: Callable[..., Any], *packed: Any, **static: Any) -> Any:
        """program(params, *packed, **static). Every array in and out starts with the packs' axis."""
        results = compiled(program, self.mesh, **static)(self.params, packed)
        # On a CPU, NumPy's view of a result that found no memory aborts the process. Waiting raises an error instead.
        return jax.block_until_ready(results) if sharding.platform_of(self.mesh) == "cpu" else results


@functools.cache
def compiled(program: Callable[..., Any], mesh: Mesh, **static: Any) -> Any:
    """Each device runs `program` on its own packs, with nothing to exchange and no other device to wait for."""

    def on_device(params: Params, packed: tuple[Any, ...]) -> Any:
        return program(params, *packed, **static)

    on_device.__name__ = program.__name__
    by_pack = sharding.BY_PACK
    return jax.jit(
        jax.shard_map(on_device, mesh=mesh, in_specs=(PartitionSpec(), by_pack), out_specs=by_pack, check_vma=False),
        compiler_options=runtime.compiler_options(sharding.platform_of(mesh)),
    )
