"""A sweep's runs: each variant, point of the grid and seed. They share teachers and labels wherever they can."""

import functools
import itertools
import logging
import math
import shlex
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ceg_jax import storage
from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.data.json_lines import read_records
from ceg_jax.data.preview import counted
from ceg_jax.data.stories import StorySource, read_stories
from ceg_jax.errors import UserError
from ceg_jax.evaluation.conditions import caveats, checked, read_conditions
from ceg_jax.evaluation.metrics import SCORE_KEYS, score_title
from ceg_jax.evaluation.results import METRICS, PREDICTIONS
from ceg_jax.evaluation.tables import with_notes
from ceg_jax.experiments.effects import effect_of, is_read
from ceg_jax.experiments.grid import Grid, point_name, points_of
from ceg_jax.experiments.seeds import require_seeds, results_in
from ceg_jax.families.base import Family, Inputs
from ceg_jax.families.registry import family_named
from ceg_jax.pipeline.config import implied_settings, load_settings, split_name
from ceg_jax.pipeline.plan import chosen_stories
from ceg_jax.run_folder import RunFolder
from ceg_jax.settings import Settings, is_harmless
from ceg_jax.storage import Place

log = logging.getLogger(__name__)

# Labels that were made under a higher cap hold all that a lower one takes.
CAPS = tuple(
    f"data.max_{name}"
    for name in ("train_stories", "dev_stories", "test_stories", "labelled_stories", "events_per_story")
)
TOKEN_LAYOUT = "model.release_tokens"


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
    source_of, usual = functools.cache(read_stories), load_settings(config, {}).flat()
    layout = {} if TOKEN_LAYOUT in grid else _layout_of_earlier_release(root)
    points = []
    for variant in variants:
        name = f"{config}:{variant}" if variant else config
        alone = load_settings(name, {})
        default = implied_settings(alone.model.family) | usual
        if clashes := _changes(alone, default).keys() & {*overrides, *grid}:
            raise UserError(f"The variant {variant} sets {min(clashes)} itself. Leave out the variant or the override.")
        shared = {**layout, **overrides} if TOKEN_LAYOUT in load_settings(name, overrides).flat() else overrides
        for values in points_of(grid):
            settings = load_settings(name, {**shared, **values})
            points.append(_Point(name, variant, values, settings, source_of(settings.data.stories), shared, default))

    for point in points:  # a family's own refusals name their cause best, so they come first
        point.family.reusing(point.settings, point.source, RunFolder(root))
    launches: dict[Place, Launch] = {}
    distinct = _distinct(points, grid)
    for point in distinct:
        name, family = point.config, point.family
        fellows = [other.settings.flat() for other in distinct if other.variant == point.variant]
        widest = {key: max((each[key] for each in fellows), key=_size) for key in CAPS if key in grid}
        labels = _Labels(name, point.overrides, point.default, family, root)
        *teaching, labelling = labels.launches(point.values, point.settings, widest)
        labelled_by = load_settings(name, {**point.values, **labelling.overrides})
        if reusing := family.reusing(labelled_by, point.source, RunFolder(labelling.workdir)):
            launches = {launch.workdir: launch for launch in teaching} | launches | {labelling.workdir: labelling}
        for seed in seeds:
            own = {**point.overrides, **point.values, **reusing, "seed": str(seed)}
            folder = root / point.title / f"seed-{seed}"
            launches[folder] = Launch(name, own, folder, point.title)
    return sorted(launches.values(), key=lambda launch: launch.variant is not None)


@dataclass(frozen=True)
class _Point:
    """A variant at one point of the grid: a row of the sweep's table."""

    config: str
    variant: str
    values: Mapping[str, str]  # the grid's, as they were typed
    settings: Settings
    source: StorySource
    overrides: Mapping[str, str]
    default: Mapping[str, Any]  # the settings from which the variant departs

    @property
    def family(self) -> type[Family]:
        return family_named(self.settings.model.family)

    @property
    def title(self) -> str:
        (file, named), flat = split_name(self.config), self.settings.flat()
        return point_name(named or file.stem, {key: flat[key] for key in self.values})

    def reads(self, key: str) -> bool:
        has_dev = bool(self.source.split("dev"))
        return is_read(key, self.settings.flat(), self.family, labelled=self.source.labelled, has_dev=has_dev)

    @functools.cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.settings, self.source, chosen_stories(self.settings, self.source))


def _distinct(points: Sequence[_Point], grid: Grid) -> list[_Point]:
    """One point for each different run, with only the values that it reads. Refuses a choice that never matters."""
    foreign = {(point.family, key) for point in points for key in point.settings.unread}
    flats = [point.settings.flat() for point in points]
    varied = {key for flat in flats for key in flat if any(other.get(key) != flat[key] for other in flats)}
    effects = [
        {
            key: effect_of(key, point.inputs, point.family)
            for key in (varied | grid.keys()) - {"seed"}
            if (point.family, key) not in foreign and point.reads(key)
        }
        for point in points
    ]
    for key in grid:
        if not any(key in effect for effect in effects):
            raise UserError(
                f"No model of this sweep reads {key}, given its other settings and its data, or the key changes no "
                "result. Its values would all give the same run, so leave it out of the grid."
            )
    runs = [effects.index(effect) for effect in effects]  # the first point that is the same run
    variants = list(dict.fromkeys(point.variant for point in points))
    places = list(itertools.product(*(range(len(values)) for values in (variants, *grid.values()))))
    for axis, (name, values) in enumerate({"--variants": variants, **grid}.items()):
        slices = [[run for run, at in zip(runs, places, strict=True) if at[axis] == n] for n in range(len(values))]
        for (one, first), (other, second) in itertools.combinations(zip(values, slices, strict=True), 2):
            if first == second:
                raise UserError(
                    f"{name}: {one!r} and {other!r} would give the same run, given the sweep's other settings and the "
                    "size of its data. Leave one of them out."
                )
    read = [
        replace(point, values={key: value for key, value in point.values.items() if key in effect})
        for point, effect in zip(points, effects, strict=True)
    ]
    for point, run in zip(read, runs, strict=True):
        if point.title != read[run].title:
            log.info("%s would be the same run as %s, which stands for both.", point.title, read[run].title)
    return [read[run] for run in dict.fromkeys(runs)]


def _layout_of_earlier_release(root: Place) -> dict[str, str]:
    """A sweep that began with the release's tokens keeps them, or its new runs would not compare with its old."""
    for name in storage.names(root):
        seeds = [root / name / seed for seed in storage.names(root / name) if seed.startswith("seed-")]
        for run in map(RunFolder, [root / name] if name.startswith("labels") else seeds):
            record = run.read_record() if storage.exists(run.record) else None
            if record and record["began_in_version"] < 3 and record["settings"].get(TOKEN_LAYOUT):
                return {TOKEN_LAYOUT: "true"}
    return {}


@dataclass(frozen=True)
class _Labels:
    """Finds the folder that holds a variant's labels."""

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
        records = [(run.read_record()["settings"], run) for run in runs if run.is_labelled]
        found = [({key: stored.get(key, 0) for key in widest}, run) for stored, run in records]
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


def summarise(variants: Mapping[str, Sequence[Place]]) -> tuple[list[str], list[list[str]]]:
    """A table of finished runs. A row has a variant's seeds, and each score's mean and sample standard deviation."""
    tests = {variant: [RunFolder(path).test for path in paths] for variant, paths in variants.items()}
    results = {variant: list(map(results_in, folders)) for variant, folders in tests.items()}
    stories = {
        variant: [(record.texts("story"), record.text("target")) for record in read_records(folders[0] / PREDICTIONS)]
        for variant, folders in tests.items()
    }
    rows = []
    for variant, folders in tests.items():
        require_seeds(variants[variant])
        conditions, twin = (
            list(map(read_conditions, folders)),
            next(v for v in results if results[v] == results[variant]),
        )
        notes = {
            "sample data": conditions[0].settings.sample,
            f"not comparable: its own {counted(len(stories[variant]))}": any(
                s != stories[variant] for s in stories.values()
            ),
            f"the very same results as {twin}": twin != variant,
        }
        note = "; ".join([*caveats(conditions, len(stories[variant])), *filter(notes.get, notes)])
        rows.append(
            [variant, str(len(folders)), *map(_mean_and_spread, zip(*map(_scores, folders), strict=True)), note]
        )
    return with_notes(["Variant", "Seeds", *map(score_title, SCORE_KEYS)], rows)


def _scores(folder: Place) -> list[float]:
    refusal = f"{folder / METRICS} is not the scores of an evaluation"
    stored = checked(storage.read_json(folder / METRICS), dict[str, Any], refusal)
    return list(checked({key: stored.get(key) for key in SCORE_KEYS}, dict[str, float], refusal).values())


def _mean_and_spread(scores: Sequence[float]) -> str:
    return f"{statistics.mean(scores):.2f}" + (f" ± {statistics.stdev(scores):.2f}" if len(scores) > 1 else "")


def _labels_name(changes: Mapping[str, Any], family: type[Family]) -> str:
    """By the variant's and the grid's changes alone: the folder's run refuses other overrides and data itself."""
    shaping = [
        (key, value) for key, value in changes.items() if family.shapes_preparation(key) and not is_harmless(key)
    ]
    return f"labels-{fingerprint(shaping)[:8]}" if shaping else "labels"
