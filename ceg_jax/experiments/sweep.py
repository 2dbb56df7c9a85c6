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
        return run.is_labelled if self.stop_after == "labels" else run.has_teacher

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
    source_of, usual, unread = functools.cache(read_stories), load_settings(config, {}).flat(), set(grid)
    for variant in variants:
        name = f"{config}:{variant}" if variant else config
        alone = load_settings(name, {})
        default = implied_settings(alone.model.family) | usual
        if clashes := _changes(alone, default).keys() & {*overrides, *grid}:
            raise UserError(f"The variant {variant} sets {min(clashes)} itself. Leave out the variant or the override.")
        points = [(point, load_settings(name, {**overrides, **point})) for point in points_of(grid)]
        ignored = {(settings.model.family, key) for _, settings in points for key in settings.unread}
        widest = {key: max((s.flat()[key] for _, s in points), key=_size) for key in CAPS if key in grid}
        for point, settings in points:
            family = family_named(settings.model.family)
            *teaching, labelling = _Labels(name, overrides, default, family, root).launches(point, settings, widest)
            labelled_by = load_settings(name, {**point, **labelling.overrides})
            if reusing := family.reusing(labelled_by, source_of(settings.data.stories), RunFolder(labelling.workdir)):
                launches = {launch.workdir: launch for launch in teaching} | launches | {labelling.workdir: labelling}
            values = {
                k: v for k, v in settings.flat().items() if k in point and (settings.model.family, k) not in ignored
            }
            unread -= values.keys()
            title = point_name(variant or split_name(config)[1] or split_name(config)[0].stem, values)
            for seed in seeds:
                own, folder = {**overrides, **point, **reusing, "seed": str(seed)}, root / title / f"seed-{seed}"
                launches.setdefault(folder, Launch(name, own, folder, title))
    if unread:
        raise UserError(f"No model of this sweep reads {min(unread)}, so its values would all give the same run.")
    return sorted(launches.values(), key=lambda launch: launch.variant is not None)


@dataclass(frozen=True)
class _Labels:
    """Where a variant's runs get theirs."""

    config: str
    overrides: Mapping[str, str]
    default: Mapping[str, Any]
    family: type[Family]
    root: Place

    def launches(self, point: Mapping[str, str], settings: Settings, widest: Mapping[str, int]) -> list[Launch]:
        """A cap takes the first stories, so wider labels serve it too: the narrowest that exist, or else the widest.

        So a run keeps its labels when the grid grows.
        """
        runs = (
            RunFolder(self.root / name) for name in storage.names(self.root) if widest and name.startswith("labels")
        )
        found = [({key: run.read_record()["settings"][key] for key in widest}, run) for run in runs if run.is_labelled]
        for caps, run in sorted(found, key=lambda pair: list(map(_size, pair[0].values()))):
            launches = self._making({**point, **caps})
            if launches[-1].workdir == run.root and all(_size(caps[k]) >= _size(settings.flat()[k]) for k in caps):
                return launches
        return self._making({**point, **widest})

    def _making(self, point: Mapping[str, Any]) -> list[Launch]:
        """The run that labels, after any other whose teacher it takes."""
        teaching = self._launch(point, self.family.shapes_teacher, "teacher")
        labelling = self._launch(point, self.family.shapes_preparation, "labels")
        settings = load_settings(self.config, labelling.overrides)
        taught = self.family.reusing_teacher(settings, RunFolder(teaching.workdir))
        if teaching.workdir == labelling.workdir or not taught:
            return [labelling]
        return [teaching, replace(labelling, overrides={**labelling.overrides, **taught})]

    def _launch(self, point: Mapping[str, Any], shapes: Callable[[str], bool], stop_after: str) -> Launch:
        varied = {key: str(value) for key, value in point.items() if shapes(key) or key.startswith("model.")}
        own = {**self.overrides, **varied}
        changes = _changes(load_settings(self.config, own), self.default)
        name = _labels_name({key: changes[key] for key in changes if key not in self.overrides}, self.family)
        return Launch(self.config, own, self.root / name, None, stop_after)


def _size(cap: int) -> float:
    return cap or math.inf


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
