"""The devices that a plan is for: those present, or accelerators known only by their description."""

import math
import os
import time
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from ceg_jax.devices import sharding
from ceg_jax.errors import UserError
from ceg_jax.hardware import gpu_compiler
from ceg_jax.hardware.accelerators import GPUS, TPUS
from ceg_jax.hardware.roofline import Rates
from ceg_jax.settings import Compute
from ceg_jax.training.ceiling import matmul_ceiling

GPUS_A_HOST, TPUS_A_HOST = 8, 4  # at most
MEMORY_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
DEFAULT_MEMORY_FRACTION = 0.75  # JAX takes this much of a GPU, and never more


@dataclass(frozen=True)
class Machine:
    kind: str
    count: int
    hosts: int
    usable_bytes: int  # of each device
    rates: Rates
    devices: list[Any]  # empty for a described TPU, for which nothing can be compiled without its library

    @classmethod
    def described(cls, name: str, count: int) -> "Machine":
        """Programs compile for a described GPU, and cannot run. `gpu_compiler.enable` comes first."""
        if tpu := TPUS.get(name):
            if count > tpu.most_on_one_host and count % TPUS_A_HOST:
                raise UserError(f"A slice of several hosts has {TPUS_A_HOST} chips on each, so it cannot have {count}.")
            hosts = 1 if count <= tpu.most_on_one_host else count // TPUS_A_HOST
            return cls(tpu.kind, count, hosts, int(tpu.memory_bytes), tpu.rates, [])
        gpu, fraction = GPUS[name], memory_fraction()
        each = max(size for size in range(1, GPUS_A_HOST + 1) if count % size == 0)
        with gpu_compiler.loading():
            topology = topologies.get_topology_desc(
                name, "cuda", target_config=gpu.target_config(), topology=f"1x{count // each}x{each}"
            )
        return cls(gpu.kind, count, count // each, int(gpu.memory_bytes * fraction), gpu.rates, topology.devices)

    @classmethod
    def present(cls, compute: Compute, count: int | None = None) -> "Machine":
        devices = jax.local_devices()[:count]
        if count and len(devices) < count:
            raise UserError(f"--devices is {count}, and JAX has {len(devices)} here. Name others with --device.")
        kind = devices[0].device_kind
        host_share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(devices)
        known = {gpu.kind: gpu.rates for gpu in GPUS.values()} | {tpu.kind: tpu.rates for tpu in TPUS.values()}
        usable = (devices[0].memory_stats() or {}).get("bytes_limit", host_share)
        return cls(kind, len(devices), 1, usable, known.get(kind) or _measured_rates(compute), devices)

    def mesh(self, fsdp: int = 1, *, of_one_host: bool = False) -> Any:
        count = self.count // self.hosts if of_one_host else self.count
        if self.devices:
            return sharding.make_mesh(fsdp, [d for d in self.devices if not (of_one_host and d.process_index)])
        if count % fsdp:
            raise UserError(f"mesh.fsdp is {fsdp}, which does not divide the {count} devices.")
        chip = AbstractDevice(self.kind, 1, "tpu")
        return AbstractMesh((count // fsdp, fsdp), sharding.AXES, (AxisType.Auto,) * 2, abstract_device=chip)


def memory_fraction() -> float:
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
