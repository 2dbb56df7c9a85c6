"""A sweep's runs: each variant, point of the grid and seed. They share teachers and labels wherever they can."""

import functools
import math
import shlex
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ceg_jax import storage
from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.data.stories import read_stories
from ceg_jax.errors import UserError
from ceg_jax.evaluation.metrics import SCORE_KEYS
from ceg_jax.experiments.grid import Grid, point_name, points_of
from ceg_jax.families.base import Family
from ceg_jax.families.registry import family_named
from ceg_jax.pipeline.config import implied_settings, load_settings, split_name
from ceg_jax.run_folder import RunFolder
from ceg_jax.settings import Settings, is_harmless
from ceg_jax.storage import Place

CAPS = ("data.max_train_stories", "data.max_dev_stories", "data.max_test_stories")


@dataclass(frozen=True)
class Launch:
    """One call of `ceg train`."""

    config: str
    overrides: Mapping[str, str]
    workdir: Place
    variant: str | None  # None for a run that only prepares others'
    stop_after: str = "labels"  # if it does

    @property
    def arguments(self) -> list[str]:
        stop = [] if self.variant else [f"--stop_after={self.stop_after}"]
        return ["train", f"--config={self.config}", f"--workdir={self.workdir}", *stop, *self.settings]

    @property
    def settings(self) -> list[str]:
        return [f"--config.{key}={value}" for key, value in self.overrides.items()]

    @property
    def is_done(self) -> bool:
        run = RunFolder(self.workdir)
        if self.variant:
            return run.is_finished
        return run.is_labelled if self.stop_after == "labels" else storage.is_whole(run.teacher / "model")

    @property
    def command(self) -> str:
        return shlex.join(["ceg", *self.arguments])


def plan_sweep(
    config: str,
    variants: Sequence[str],
    seeds: Sequence[int],
    overrides: Mapping[str, str],
    root: Place,
    grid: Grid | None = None,
) -> list[Launch]:
    """The runs that prepare, then the others. A seed changes the joint model; the teacher keeps the config's.

    A variant without a name is the config itself.
    """
    grid = grid or {}
    if twice := grid.keys() & overrides.keys():
        raise UserError(f"{min(twice)} is in the grid, so --config.{min(twice)} cannot set it too.")
    launches: dict[Place, Launch] = {}
    source_of, usual = functools.cache(read_stories), load_settings(config, {}).flat()
    # A cap takes the first stories, so the labels of the widest serve them all. 0 is no cap.
    widest = {
        key: max((load_settings(config, {key: cap}).flat()[key] or math.inf, cap) for cap in grid[key])[1]
        for key in CAPS
        if key in grid
    }
    for variant in variants:
        name = f"{config}:{variant}" if variant else config
        alone = load_settings(name, {})
        default = implied_settings(alone.model.family) | usual
        if clashes := _changes(alone, default).keys() & {*overrides, *grid}:
            raise UserError(f"The variant {variant} sets {min(clashes)} itself. Leave out the variant or the override.")
        for point in points_of(grid):
            settings = load_settings(name, {**overrides, **point})
            family, source = family_named(settings.model.family), source_of(settings.data.stories)
            *teaching, labelling = _preparing(name, overrides, point | widest, default, family, root)
            if reusing := family.reusing(settings, source, RunFolder(labelling.workdir)):
                launches = {launch.workdir: launch for launch in teaching} | launches | {labelling.workdir: labelling}
            values = {key: value for key, value in settings.flat().items() if key in point}
            title = point_name(variant or split_name(config)[1] or split_name(config)[0].stem, values)
            for seed in seeds:
                own, folder = {**overrides, **point, **reusing, "seed": str(seed)}, root / title / f"seed-{seed}"
                launches.setdefault(folder, Launch(name, own, folder, title))
    return sorted(launches.values(), key=lambda launch: launch.variant is not None)


def _preparing(
    config: str,
    overrides: Mapping[str, str],
    point: Mapping[str, str],
    default: Mapping[str, Any],
    family: type[Family],
    root: Place,
) -> list[Launch]:
    """The run that labels a point's stories, after any other whose teacher it takes."""

    def launch(shapes: Callable[[str], bool], stop_after: str) -> Launch:
        varied = {key: value for key, value in point.items() if shapes(key) or key.startswith("model.")}
        folder = root / _labels_name(_changes(load_settings(config, varied), default), family)
        return Launch(config, {**overrides, **varied}, folder, None, stop_after)

    teaching, labelling = launch(family.shapes_teacher, "teacher"), launch(family.shapes_preparation, "labels")
    taught = family.reusing_teacher(load_settings(config, labelling.overrides), RunFolder(teaching.workdir))
    if teaching.workdir == labelling.workdir or not taught:
        return [labelling]
    return [teaching, replace(labelling, overrides={**labelling.overrides, **taught})]


def _changes(settings: Settings, default: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.flat().items() if value != default.get(key, value)}


def summarise(results: Mapping[str, Sequence[Mapping[str, Any]]]) -> list[list[str]]:
    """A row for each variant: its seeds, and each score's mean and sample standard deviation over them."""

    def cell(scores: list[float]) -> str:
        return f"{statistics.mean(scores):.2f}" + (f" ± {statistics.stdev(scores):.2f}" if len(scores) > 1 else "")

    return [
        [variant, str(len(runs)), *(cell([run[key] for run in runs]) for key in SCORE_KEYS)]
        for variant, runs in results.items()
    ]


def _labels_name(changes: Mapping[str, Any], family: type[Family]) -> str:
    """By the variant's and the grid's changes alone: the folder's run refuses other overrides and data itself."""
    shaping = [
        (key, value) for key, value in changes.items() if family.shapes_preparation(key) and not is_harmless(key)
    ]
    return f"labels-{fingerprint(shaping)[:8]}" if shaping else "labels"
