"""A grid of settings: `ceg sweep --grid=KEY=A,B`."""

import csv
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.errors import UserError

Grid = Mapping[str, Sequence[str]]

_LONGEST_VALUE = 24  # in a folder's name


def parse_grid(arguments: Sequence[str]) -> Grid:
    """Values are a row of CSV, so one that holds a comma goes between double quotes."""
    grid: dict[str, list[str]] = {}
    for argument in arguments:
        key, _, row = argument.partition("=")
        key = key.strip().removeprefix("config.")
        try:
            values = next(csv.reader([row], skipinitialspace=True, strict=True))
        except csv.Error:
            values = []
        if not values:
            raise UserError(f'--grid={argument}: give KEY=A,B, with a value that holds a comma as "A,B".')
        if key == "seed":
            raise UserError("Seeds are averaged over, so they are not part of the grid. Give them with --seeds.")
        if key in grid:
            raise UserError(f"--grid has {key} twice. Give all its values at once, with commas between.")
        grid[key] = values
    return grid


def points_of(grid: Grid) -> list[dict[str, str]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def point_name(variant: str, point: Mapping[str, Any]) -> str:
    """Names a point's folder. The keys are sorted, so that the order of the flags does not matter."""
    return "-".join([variant, *(f"{key}_{_as_name(str(point[key]))}" for key in sorted(point))])


def _as_name(value: str) -> str:
    plain = re.sub(r"[^\w.+-]+", "_", value)[-_LONGEST_VALUE:]
    return plain if plain == value else f"{plain}_{fingerprint([value])[:6]}"
