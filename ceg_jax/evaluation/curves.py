"""Training curves: read from runs' logs, drawn as SVG."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ceg_jax.data.lines import read_lines
from ceg_jax.errors import UserError
from ceg_jax.settings import STAGES
from ceg_jax.storage import Place, parse_json

MAX_POINTS = 300  # the paper's recipe takes 180,000 steps
LOG = "metrics.jsonl"
_OUTSIDE = "outside"  # stands for the stage of a log that another program wrote
_DEV = "Dev BLEU-1"
_INK, _GRID = "#5d6673", "#e6e8ec"


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    curves: Mapping[str, np.ndarray]  # by run: [points, 2] of step and value


def read_charts(runs: Mapping[str, Place]) -> list[Chart]:
    """Returns the charts for which at least one run has figures."""
    curves: dict[str, dict[str, np.ndarray]] = {}
    for name, folder in runs.items():
        logs = {stage: _read_log(folder / stage / LOG, stage) for stage in STAGES}
        logs[_OUTSIDE] = _read_log(folder / LOG, _OUTSIDE)
        for title, points in (entry for log in logs.values() for entry in log.items()):
            curves.setdefault(title, {})[name] = _thinned(np.array(sorted(points)))
    return [
        Chart(title, curves[title])
        for title in sorted(curves, key=lambda t: (t != _title(STAGES[0], "loss"), t == _DEV))
    ]


def draw(chart: Chart, colours: Mapping[str, str]) -> bytes:
    """Returns an SVG without title or legend: the page sets those as text."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    figure = Figure(figsize=(3.4, 2.1), layout="constrained")
    axes = figure.subplots()
    for name, points in chart.curves.items():
        axes.plot(*points.T, color=colours[name], linewidth=1.5, marker="o" if len(points) <= 32 else "", markersize=3)
    axes.set_xlabel("step", color=_INK, fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(5))
    axes.tick_params(colors=_INK, labelsize=9, length=0)
    axes.grid(color=_GRID)
    axes.spines[:].set_visible(False)
    svg = io.BytesIO()
    with rc_context({"svg.hashsalt": "ceg"}):  # with no date either, the same runs give the same page
        figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
    return svg.getvalue()


def _title(stage: str, key: str) -> str | None:
    """Names the chart that a key of the log is drawn in: each term of the model's loss has its own."""
    if stage == _OUTSIDE and key == "loss":
        return "Ending loss"
    if stage not in ("joint", _OUTSIDE):
        return f"{stage.capitalize()} stage loss" if key == "loss" else None
    if key.endswith("_loss"):
        return key.replace("_", " ").capitalize()
    return _DEV if key == "dev_bleu_1" else None


def _read_log(path: Place, stage: str) -> dict[str, list[tuple[float, float]]]:
    points: dict[str, list[tuple[float, float]]] = {}
    for number, line in enumerate(read_lines(path) if path.exists() else (), 1):
        try:
            record: Any = parse_json(line)
            # Where a line has both, ending_loss is the ending's, and loss is a sum of terms.
            keys = sorted(record.keys(), key=lambda key: key != "loss")
            for title, value in {_title(stage, key): record[key] for key in keys}.items():
                if title and value is not None and math.isfinite(value):
                    points.setdefault(title, []).append((float(record["step"]), value))
        except (ValueError, AttributeError, KeyError, TypeError) as error:
            if line.strip() and line.endswith("\n"):  # a run in progress may be halfway through its last line
                raise UserError(
                    f'{path}, row {number}: this is not a line of a training log, such as {{"step": 1, "loss": 2.5}}.'
                ) from error
    return points


def _thinned(points: np.ndarray) -> np.ndarray:
    """Means over neighbouring steps, which also calms the noise of small batches."""
    return np.array([part.mean(axis=0) for part in np.array_split(points, min(len(points), MAX_POINTS))])
