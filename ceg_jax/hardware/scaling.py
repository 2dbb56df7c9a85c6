"""Plans of the joint stage on several numbers of devices and at several batch sizes, and which of them to choose."""

import copy
import csv
import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax

from ceg_jax import storage
from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.data.tables import read_table
from ceg_jax.evaluation.conditions import checked
from ceg_jax.evaluation.tables import render_table
from ceg_jax.family.run import Run
from ceg_jax.hardware.machine import Machine, memory_fraction
from ceg_jax.hardware.plan import Memo, plan_stages
from ceg_jax.hardware.plan_report import duration
from ceg_jax.settings import Settings
from ceg_jax.storage import Place
from ceg_jax.version import __version__

log = logging.getLogger(__name__)

TABLE, FIGURE = "scaling.csv", "scaling.png"
LEAST_EFFICIENCY = 0.7  # of the best speed that a device reaches at any size
NEARLY_AS_FAST = 0.9  # a smaller batch is closer to the config's own, so it may be a little slower


@dataclass(frozen=True)
class Point:
    """A row of scaling.csv. It has the columns by which `benchmarks.scaling` names its measurements."""

    device: str
    size: str
    dtype: str
    remat: bool
    micro_batch_size: int
    fsdp: int
    hosts: int
    devices: int
    batch_size: int
    learning_rate: float
    stories_per_second: float
    stage_seconds: float
    peak_gb: float
    fits: bool
    estimate_of: str  # a fingerprint of all else that the estimate depends on


def at_batch_size(settings: Settings, batch_size: int) -> Settings:
    """The learning rate follows the square root of the batch, which is the usual rule for Adam."""
    rate = settings.joint.learning_rate * math.sqrt(batch_size / settings.joint.batch_size)
    return settings.changed({"joint.batch_size": batch_size, "joint.learning_rate": f"{rate:.3g}"})


def plan_points(
    run: Run, machines: Sequence[Machine], batch_sizes: Sequence[int], folder: Place | None, memo: Memo
) -> list[Point]:
    """Writes the table after each point. It keeps the table's earlier points, and plans none of them again."""
    versions = __version__, jax.__version__, memory_fraction()
    identity = "run " + fingerprint([versions, run.settings.flat(), run.fingerprints()])
    stored = _read_points(folder / TABLE) if folder else []
    known = {(point.estimate_of, point.device, point.devices, point.batch_size): point for point in stored}
    sizes, points = list(itertools.product(machines, batch_sizes)), []
    for number, (machine, batch_size) in enumerate(sizes, 1):
        key = identity, machine.kind, machine.count, batch_size
        note = ", which is planned already" if key in known else ""
        log.info(f"Size {number} of {len(sizes)}: {machine.count} x {machine.kind} at a batch of {batch_size}{note}.")
        if key not in known:
            known[key] = _plan_point(resized(run, batch_size), machine, memo, identity)
            if folder:
                _write_points(folder / TABLE, list(known.values()))
        points.append(known[key])
    return points


def resized(run: Run, batch_size: int) -> Run:
    """The copy shares all that the run has read, none of which depends on its batch."""
    changed = copy.copy(run)
    changed.settings = at_batch_size(run.settings, batch_size)
    return changed


def recommended(points: Sequence[Point]) -> Point | None:
    """Returns the fastest point that fits and wastes little of its devices, or a smaller one nearly as fast."""
    fitting = [point for point in points if point.fits]
    efficient = [point for point in fitting if _efficiency(point, fitting) >= LEAST_EFFICIENCY]
    fastest = max((point.stories_per_second for point in efficient), default=0)
    close = [point for point in efficient if point.stories_per_second >= NEARLY_AS_FAST * fastest]
    return min(close, key=lambda point: (point.devices, point.batch_size), default=None)


def describe_points(points: Sequence[Point]) -> str:
    rows = [
        [
            str(p.devices),
            str(p.batch_size),
            duration(p.stage_seconds),
            f"{_efficiency(p, points):.0%}",
            f"{p.peak_gb:.2f}",
            "yes" if p.fits else "NO",
        ]
        for p in points
    ]
    table = render_table(
        ["devices", "batch", "least time of the joint stage", "efficiency", "memory, GB", "fits"], rows
    )
    if not (best := recommended(points)):
        return f"{table}\n\nNone of these fits."
    return (
        f"{table}\n\nRecommended: {best.devices} x {best.device}, with --config.joint.batch_size={best.batch_size} "
        f"--config.joint.learning_rate={best.learning_rate:g}. The rate follows the square root of the batch, and its "
        "effect on the scores is not measured."
    )


def _plan_point(run: Run, machine: Machine, memo: Memo, identity: str) -> Point:
    [stage] = plan_stages(run, machine, ["joint"], memo)
    model, joint, cost = run.settings.model, run.settings.joint, stage.cost
    epochs = cost.steps / math.ceil((stories := len(run.trains_on("joint"))) / joint.batch_size)
    weights = sum(array.size for array in jax.tree.leaves(run.spec.param_shapes()))
    return Point(
        machine.kind,
        f"{model.family} of {weights / 1e6:.0f}M",
        model.dtype,
        model.remat,
        joint.micro_batch_size,
        run.settings.mesh.fsdp,
        machine.hosts,
        machine.count,
        joint.batch_size,
        joint.learning_rate,
        stories_per_second=float(f"{epochs * stories / cost.least_seconds:.5g}"),
        stage_seconds=float(f"{cost.least_seconds:.5g}"),
        peak_gb=round(cost.peak_bytes / 1e9, 2),
        fits=not stage.advice,
        estimate_of=identity,
    )


def _efficiency(point: Point, among: Sequence[Point]) -> float:
    return point.stories_per_second / point.devices / max(other.stories_per_second / other.devices for other in among)


def _read_points(file: Place) -> list[Point]:
    columns, points = [field.name for field in dataclasses.fields(Point)], []
    for row in read_table(file, columns) if storage.exists(file) else ():
        cells = {name: row[name].replace(",", ".") for name in columns}  # a spreadsheet may write decimal commas
        points.append(checked(cells, Point, f"{row.origin} is not a row that `ceg plan` wrote"))
    return points


def _write_points(file: Place, points: Sequence[Point]) -> None:
    with storage.replacing_file(file) as text:
        csv.writer(text).writerows(
            [[field.name for field in dataclasses.fields(Point)], *map(dataclasses.astuple, points)]
        )
