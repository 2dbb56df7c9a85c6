"""Draws the tables of `benchmarks.scaling` and of `ceg plan` on one figure: `python -m benchmarks.plot A.csv B.csv`."""

import argparse
from pathlib import Path

from benchmarks.flags import run_command
from ceg_jax.hardware.scaling_figure import draw_scaling


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path, metavar="CSV")
    parser.add_argument("--output", type=Path, default=Path("scaling.png"), help="(%(default)s)")
    args = parser.parse_args()
    draw_scaling(args.tables, args.output)


if __name__ == "__main__":
    run_command(main)
