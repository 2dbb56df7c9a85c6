"""Faults in a machine's NVIDIA set-up that JAX passes over in silence."""

import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

# The builds of these for CUDA 12 and for CUDA 13 are different packages that install the same files.
SHARED_PATHS = ("cudnn", "nccl", "nvshmem")


def visible_gpus() -> list[str]:
    """Returns the GPUs that this process may use."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in listed.split(",") if gpu.strip()]
    return [path.name.removeprefix("nvidia") for path in Path("/dev").glob("nvidia[0-9]*")]


def unused_gpus(processes: Sequence[tuple[str, list[str], int]]) -> list[str]:
    """Returns a warning, if there is cause. Each process gives its host, the GPUs that it sees and how many it uses."""
    for host in dict.fromkeys(host for host, _, _ in processes):
        seen = len({gpu for name, gpus, _ in processes if name == host for gpu in gpus})
        used = sum(count for name, _, count in processes if name == host)
        if used < seen:
            return [
                f"{host} uses {used} of its {seen} GPUs. Start one process a host or one a GPU, "
                "or give each process its GPUs with --local_device_ids."
            ]
    return []


def clashing_libraries() -> list[str]:
    """Returns a warning, if two packages have written over each other's files."""
    clashing = [name for name in SHARED_PATHS if all(_is_installed(f"nvidia-{name}-cu{cuda}") for cuda in (12, 13))]
    if not clashing:
        return []
    return [
        f"Builds for CUDA 12 and CUDA 13 of {', '.join(clashing)} are installed, and one has overwritten the other. "
        'For JAX beside PyTorch, start a new environment with: pip install ".[cuda13-torch]"'
    ]


def _is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))
