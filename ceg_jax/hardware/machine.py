"""The devices that a plan is for: those present, or GPUs known only by their description."""

import math
import os
import time
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import Mesh

from ceg_jax.devices import sharding
from ceg_jax.errors import UserError
from ceg_jax.hardware import gpu_compiler
from ceg_jax.hardware.gpus import GPUS
from ceg_jax.hardware.roofline import Rates
from ceg_jax.settings import Compute
from ceg_jax.training.ceiling import matmul_ceiling

GPUS_A_HOST = 8  # at most
MEMORY_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
DEFAULT_MEMORY_FRACTION = 0.75  # JAX takes this much of a GPU, and never more


@dataclass(frozen=True)
class Machine:
    devices: list[Any]
    usable_bytes: int  # of each device
    rates: Rates

    @classmethod
    def described(cls, name: str, count: int) -> "Machine":
        """Programs compile for it, and cannot run. `gpu_compiler.enable` comes first."""
        gpu, fraction = GPUS[name], _memory_fraction()
        each = max(size for size in range(1, GPUS_A_HOST + 1) if count % size == 0)
        with gpu_compiler.loading():
            topology = topologies.get_topology_desc(
                name, "cuda", target_config=gpu.target_config(), topology=f"1x{count // each}x{each}"
            )
        return cls(topology.devices, int(gpu.memory_bytes * fraction), gpu.rates)

    @classmethod
    def present(cls, compute: Compute, count: int | None = None) -> "Machine":
        devices = jax.devices()[:count]
        if count and len(devices) < count:
            raise UserError(f"--devices is {count}, and JAX has {len(devices)} here. Name other GPUs with --device.")
        host_share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(devices)
        known = [gpu.rates for gpu in GPUS.values() if gpu.kind == devices[0].device_kind]
        usable = (devices[0].memory_stats() or {}).get("bytes_limit", host_share)
        return cls(devices, usable, known[0] if known else _measured_rates(compute))

    @property
    def kind(self) -> str:
        return self.devices[0].device_kind

    @property
    def hosts(self) -> int:
        return len({device.process_index for device in self.devices})

    def mesh(self, fsdp: int = 1) -> Mesh:
        return sharding.make_mesh(fsdp, self.devices)

    def mesh_of_a_host(self) -> Mesh:
        return sharding.make_mesh(devices=[device for device in self.devices if device.process_index == 0])


def _memory_fraction() -> float:
    text = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(MEMORY_FRACTION)
    try:
        return float(text or DEFAULT_MEMORY_FRACTION)
    except ValueError:
        raise UserError(f"{MEMORY_FRACTION} is {text!r}; it must be a number, such as 0.9.") from None


def _measured_rates(compute: Compute) -> Rates:
    """Times large products and copies. The links' rate is unknown, so they cost only their memory traffic."""
    negate = jax.jit(jnp.negative, donate_argnums=0)
    array, seconds = jnp.ones(2**26 if jax.default_backend() == "cpu" else 2**28), []
    for _ in range(5):
        start = time.perf_counter()
        array = negate(array).block_until_ready()
        seconds.append(time.perf_counter() - start)
    flops = matmul_ceiling(compute) * jnp.dtype(compute.dtype).itemsize / 2
    return Rates(flops, memory=2 * array.nbytes / min(seconds), link=math.inf)
