"""A sweep's runs: each variant, point of the grid and seed. They share what they prepare wherever they can."""

import functools
import itertools
import logging
import shlex
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ceg_jax import storage
from ceg_jax.baselines.former_choice import with_former_choice
from ceg_jax.ceg.stages import CegRun
from ceg_jax.ceg.sweeps import CAPS, SharedLabels, cap_size, reusing_labels
from ceg_jax.data.json_lines import read_records
from ceg_jax.data.preview import counted
from ceg_jax.data.stories import StorySource, read_stories
from ceg_jax.errors import UserError
from ceg_jax.evaluation.conditions import caveats, checked, read_conditions
from ceg_jax.evaluation.metrics import SCORE_KEYS, score_title
from ceg_jax.evaluation.results import METRICS, PREDICTIONS
from ceg_jax.evaluation.seeds import results_in
from ceg_jax.evaluation.tables import with_notes
from ceg_jax.experiments.effects import effect_of, is_read
from ceg_jax.experiments.grid import Grid, point_name, points_of
from ceg_jax.experiments.seeds import require_seeds
from ceg_jax.family.run import Run
from ceg_jax.pipeline.config import SHIPPED, implied_settings, load_settings, split_name, variants_of
from ceg_jax.pipeline.experiment import run_type
from ceg_jax.settings import Settings
from ceg_jax.storage import Place
from ceg_jax.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

TOKEN_LAYOUT = "model.release_tokens"


@dataclass(frozen=True)
class Launch:
    """One call of `ceg train`."""

    config: str
    overrides: Mapping[str, str]
    workdir: Place
    variant: str | None  # None for a run that only prepares others'
    stop_after: str | None = None
    point: Mapping[str, Any] = field(default_factory=dict)  # the values of the grid that it reads

    @property
    def arguments(self) -> list[str]:
        stop = [] if self.variant else [f"--stop_after={self.stop_after}"]
        return ["train", f"--config={self.config}", f"--workdir={self.workdir}", *stop, *self.settings]

    @property
    def settings(self) -> list[str]:
        return [f"--config.{key}={value}" for key, value in self.overrides.items()]

    @property
    def is_done(self) -> bool:
        return RunFolder(self.workdir).has_reached(self.stop_after)

    @property
    def command(self) -> str:
        return shlex.join(["ceg", *self.arguments])


def default_variants(config: str) -> list[str]:
    """A machine's config also offers other shipped recipes as variants. They are no ablations, so are left out."""
    file = split_name(config)[0].resolve()
    recipes = {other.stem for other in file.parent.glob("*.py")} if file.parent == SHIPPED.resolve() else set()
    return [name for name in variants_of(config) if name not in recipes - {file.stem}]


def plan_sweep(
    config: str,
    variants: Sequence[str],
    seeds: Sequence[int],
    overrides: Mapping[str, str],
    root: Place,
    grid: Grid | None = None,
) -> list[Launch]:
    """Lists the runs that prepare, which keep the config's seed, and then the others.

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
        if clashes := alone.changes_from(default).keys() & {*overrides, *grid}:
            raise UserError(f"The variant {variant} sets {min(clashes)} itself. Leave out the variant or the override.")
        shared = {**layout, **overrides} if TOKEN_LAYOUT in load_settings(name, overrides).flat() else overrides
        for values in points_of(grid):
            settings = load_settings(name, {**shared, **values})
            points.append(_Point(name, variant, values, settings, source_of(settings.data.stories), shared, default))

    for point in points:  # CEG's own refusals name their cause best, so they come first
        if isinstance(point.run, CegRun):
            reusing_labels(point.settings, point.source, RunFolder(root))
    launches: dict[Place, Launch] = {}
    distinct = _distinct(points, grid)
    for point in distinct:
        name, reusing = point.config, {}
        if isinstance(point.run, CegRun):
            fellows = [other.settings.flat() for other in distinct if other.variant == point.variant]
            widest = {key: max((each[key] for each in fellows), key=cap_size) for key in CAPS if key in grid}
            labels = SharedLabels(functools.partial(load_settings, name), point.overrides, point.default, root)
            *earlier, last = (
                Launch(name, each.overrides, each.workdir, None, each.stop_after)
                for each in labels.preparations(point.values, point.settings, widest)
            )
            labelled_by = load_settings(name, {**point.values, **last.overrides})
            if reusing := reusing_labels(labelled_by, point.source, RunFolder(last.workdir)):
                launches = {launch.workdir: launch for launch in earlier} | launches | {last.workdir: last}
        begun = (RunFolder(root / point.title / seed) for seed in storage.names(root / point.title))
        shared = with_former_choice({**point.overrides, **point.values, **reusing}, begun)
        for seed in seeds:
            own = {**shared, "seed": str(seed)}
            folder = root / point.title / f"seed-{seed}"
            launches[folder] = Launch(name, own, folder, point.title, point=point.parsed)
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

    @functools.cached_property
    def run(self) -> Run:
        return run_type(self.settings.model.family)(self.settings, self.source)

    @property
    def parsed(self) -> dict[str, Any]:
        return {key: self.settings.flat()[key] for key in self.values}

    @property
    def title(self) -> str:
        file, named = split_name(self.config)
        return point_name(named or file.stem, self.parsed)

    def reads(self, key: str) -> bool:
        has_dev = bool(self.source.split("dev"))
        return is_read(key, self.settings.flat(), labelled=self.source.labelled, has_dev=has_dev)


def _distinct(points: Sequence[_Point], grid: Grid) -> list[_Point]:
    """Returns one point for each different run, with only the values that it reads.

    Refuses a choice that never matters.
    """
    foreign = {(point.settings.model.family, key) for point in points for key in point.settings.unread}
    flats = [point.settings.flat() for point in points]
    varied = {key for flat in flats for key in flat if any(other.get(key) != flat[key] for other in flats)}
    effects = [
        {
            key: effect_of(key, point.run)
            for key in (varied | grid.keys()) - {"seed"}
            if (point.settings.model.family, key) not in foreign and point.reads(key)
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
