"""Draws the CSVs of `benchmarks.scaling`: `python -m benchmarks.plot scaling.csv`."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.flags import run_command
from benchmarks.scaling import SETTINGS
from ceg_jax.data.tables import read_table, whole_number
from ceg_jax.errors import UserError

Curves = dict[str, dict[int, float]]  # by label, then by the number of devices


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path, metavar="CSV")
    parser.add_argument("--output", type=Path, default=Path("scaling.png"), help="(%(default)s)")
    args = parser.parse_args()
    strong, weak = throughputs(args.tables)
    if not strong:
        raise UserError("There is no successful measurement to draw.")
    panels = {
        "Stories a second": {**_several(strong), **_several(weak)} or strong,
        "Strong scaling efficiency (fixed batch)": efficiency(_several(strong)),
        "Weak scaling efficiency (fixed batch a device)": efficiency(_several(weak)),
    }
    figure = Figure(figsize=(16, 5), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for label, points in curves.items():
            axes.plot(*zip(*sorted(points.items()), strict=True), marker="o", label=label.replace("$", r"\$"))
        counts = sorted({count for points in strong.values() for count in points})
        axes.set_xscale("log", base=2)
        axes.set(title=title, xlabel="devices", xticks=counts, xticklabels=counts, ylim=(0, None))
        if curves:
            axes.legend(fontsize="x-small")
    figure.savefig(args.output)


def throughputs(tables: Iterable[Path]) -> tuple[Curves, Curves]:
    """Stories a second at each fixed batch, and at each fixed batch a device. Repeats give their median."""
    found: tuple[dict, dict] = (defaultdict(lambda: defaultdict(list)), defaultdict(lambda: defaultdict(list)))
    for row in (row for table in tables for row in read_table(table, (*SETTINGS, "stories_per_second"))):
        if not row["stories_per_second"]:
            continue
        try:
            rate = float(row["stories_per_second"].replace(",", "."))  # it is written with no thousands separator
        except ValueError:
            raise UserError(f"{row.origin}: stories_per_second is not a number.") from None
        devices, batch_size = whole_number(row, "devices"), whole_number(row, "batch_size")
        model = f"{row['device']}, {row['size']}, {row['dtype']}, fsdp {row['fsdp']}"
        model += ", remat" * (row["remat"].lower() == "true")
        model += f", micro {row['micro_batch_size']}" * bool(whole_number(row, "micro_batch_size"))
        found[0][f"{model}, {batch_size} a step"][devices].append(rate)
        found[1][f"{model}, {batch_size / devices:g} a device"][devices].append(rate)
    strong, weak = (
        {label: {n: statistics.median(rates) for n, rates in points.items()} for label, points in curves.items()}
        for curves in found
    )
    return strong, weak


def efficiency(curves: Curves) -> Curves:
    """Throughput a device, over that with the fewest devices."""
    return {
        label: {n: (rate / n) / (points[min(points)] / min(points)) for n, rate in points.items()}
        for label, points in curves.items()
    }


def _several(curves: Curves) -> Curves:
    return {label: points for label, points in curves.items() if len(points) > 1}


if __name__ == "__main__":
    run_command(main)
