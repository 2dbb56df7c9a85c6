"""Every check of a machine, and the report that a user pastes into a bug report."""

import logging
import os
import platform
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import jax

from ceg_jax.devices.cluster import device_warnings
from ceg_jax.evaluation.tables import render_table
from ceg_jax.hardware.agreement import Agreement, Comparison
from ceg_jax.hardware.plan_report import duration, gigabytes
from ceg_jax.hardware.timing import Timer, Timing
from ceg_jax.version import __version__

log = logging.getLogger(__name__)

PACKAGES = (
    "jax",
    "flax",
    "optax",
    "orbax",
    "libtpu",
    "torch",
    "nvidia-cudnn",
    "nvidia-nccl",
    "nvidia-cublas",
)
# Only these, since a report is made public and other variables may hold secrets.
VARIABLES = ("XLA_", "JAX_PLATFORMS", "JAX_DEFAULT_MATMUL_PRECISION", "CUDA_VISIBLE_DEVICES", "NVIDIA_TF32_OVERRIDE")


@dataclass
class Report:
    comparisons: list[Comparison] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    unfinished: str = ""  # the part that is running

    @property
    def passed(self) -> bool:
        return not self.errors and all(comparison.passed for comparison in self.comparisons)

    def __str__(self) -> str:
        verdict = "Every check passed." if self.passed else "A CHECK FAILED."
        sections = [
            "\n".join(_machine()),
            self.comparisons and _comparison_table(self.comparisons),
            self.timings and _timing_table(self.timings),
            *self.errors,
            f"The check did not get past {self.unfinished}." if self.unfinished else verdict,
        ]
        return "\n\n".join(section for section in sections if isinstance(section, str))


def check_machine(save: Callable[[Report], None]) -> Report:
    """A part that fails is noted, and the rest go on.

    The report is saved before each, in case a driver crashes.
    """
    report, agreement = Report(), Agreement()
    parts: list[tuple[str, list[Any], Callable[[], Iterator[Any]]]] = [
        ("comparing losses and gradients", report.comparisons, agreement.training),
        ("comparing the fused kernels, if any", report.comparisons, agreement.kernels),
        ("comparing decoded tokens", report.comparisons, agreement.decoding),
        ("saving and restoring", report.comparisons, agreement.checkpoints),
        ("timing training", report.timings, lambda: Timer().training()),
        ("timing decoding", report.timings, lambda: Timer().decoding()),
    ]
    for name, results, part in parts:
        log.info("%s.", name.capitalize())
        report.unfinished = name
        save(report)
        try:
            results.extend(part())
        except Exception:  # finding these is the point
            report.errors.append(f"Error in {name}:\n{traceback.format_exc().strip()[-4000:]}")
    report.unfinished = ""
    save(report)
    return report


def _machine() -> Iterator[str]:
    device = jax.local_devices()[0]
    yield f"devices: {jax.device_count()} x {device.device_kind} ({' '.join(device.client.platform_version.split())})"
    if memory := device.memory_stats():
        yield f"memory: {gigabytes(memory['peak_bytes_in_use'])} GB used at most, of {gigabytes(memory['bytes_limit'])}"
    yield f"host: {platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    versions = {(found.name or "").replace("_", "-"): found.version for found in metadata.distributions()}
    yield f"packages: ceg-jax {__version__}, " + ", ".join(
        f"{name} {versions[name]}" for name in sorted(versions) if name.startswith(PACKAGES)
    )
    yield from (f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(VARIABLES))
    yield from (f"warning: {warning}" for warning in device_warnings())


def _comparison_table(comparisons: list[Comparison]) -> str:
    rows = [[c.name, f"{c.difference:.1e}", f"{c.tolerance:.1e}", "ok" if c.passed else "MISS"] for c in comparisons]
    return render_table(["check", "difference", "tolerance", "result"], rows)


def _timing_table(timings: list[Timing]) -> str:
    header = ["a batch of", "stories", "measured", "least, estimated", "of the ceiling", "compiling", "planned GB"]
    rows = [
        [
            timing.name,
            str(timing.stories),
            duration(timing.seconds),
            duration(timing.least_seconds),
            f"{timing.ceiling_seconds / timing.seconds:.0%}",
            duration(timing.compile_seconds),
            gigabytes(timing.planned_bytes),
        ]
        for timing in timings
    ]
    return render_table(header, rows)
