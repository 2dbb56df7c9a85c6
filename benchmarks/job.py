"""One measurement. Each runs in a process of its own, so that it has the device and the memory to itself."""

import dataclasses
import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MATMULS = 40


@dataclass(frozen=True)
class Job:
    side: str  # ours, release-style or tuned
    task: str  # train, decode, label (the events alone), or a baseline to train
    workload: str  # a saved Examples
    size: str
    batch_size: int
    steps: int
    dtype: str = "float32"
    beams: int = 1
    samples: int = 0
    micro_batch_size: int = 0
    remat: bool = False
    devices: int = 1
    fsdp: int = 1

    def stories(self, available: int) -> np.ndarray:
        """[steps, batch size], the same for every side."""
        return np.arange(self.steps * self.batch_size).reshape(self.steps, -1) % available


@dataclass(frozen=True)
class Result:
    seconds: list[float]  # of each step
    compile_seconds: float
    peak_bytes: int
    device: str
    dtype: str
    flops: list[float] | None = None  # that each training step needs
    matmul_rates: Sequence[float] = ()  # FLOP/s of one device, in each of several large products
    input_wait_seconds: float = 0.0


class Failed(Exception):
    pass


def measure(job: Job, scratch: Path) -> Result:
    module = "benchmarks.ours" if job.side == "ours" else "benchmarks.peers"
    # A compilation cache of its own, so that the first round shows what compiling costs.
    done = subprocess.run(
        [sys.executable, "-m", module],
        input=json.dumps(dataclasses.asdict(job)),
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(scratch / "compiled")},
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[1],
    )
    if done.returncode:
        raise Failed((done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1])
    return Result(**json.loads(done.stdout.splitlines()[-1]))


def serve(run: Callable[[Job], Result]) -> None:
    """The other end of `measure`."""
    print(json.dumps(dataclasses.asdict(run(Job(**json.load(sys.stdin))))))


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def backend() -> tuple[str, int]:
    """JAX's platform and device count, asked in another process so that this one leaves the devices free."""
    code = "import jax; print(jax.default_backend(), jax.device_count())"
    platform, count = subprocess.check_output([sys.executable, "-c", code], text=True).split()[-2:]
    return platform, int(count)
