"""The systems that a user names: runs, outputs of `ceg evaluate` and files of endings, all for the same stories."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ceg_jax import storage
from ceg_jax.data.endings import ENDINGS, read_prediction_lines, read_predictions
from ceg_jax.data.preview import printable
from ceg_jax.data.records import Prediction, Story
from ceg_jax.errors import UserError
from ceg_jax.evaluation.conditions import Conditions, read_conditions
from ceg_jax.storage import Place
from ceg_jax.storage.run_folder import FORMAT_VERSION

logger = logging.getLogger(__name__)

COPY_NAME, FIXED_NAME = "copy of last sentence", "fixed sentence"
FIXED_ENDING = "She was happy to have the best of a day."  # of common words; chosen on ROCStories' dev split

_SEED_FOLDER = re.compile(r"seed[-_= ]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Location:
    name: str
    path: Place
    seeds: Sequence[Place] = ()  # where only some of its folder's count

    @property
    def is_run(self) -> bool:
        return is_run(self.path)

    @property
    def is_unfinished(self) -> bool:
        return any(run.is_run and not (run.path / "test" / "metrics.json").is_file() for run in self.runs)

    @property
    def runs(self) -> list["Location"]:
        """The seeds, if it is a folder of them, or else itself."""
        if self.seeds:
            return [Location(self.name, path) for path in self.seeds]
        is_group = self.path.is_dir() and not self.is_run and not _endings_in(self.path)
        seeds = filter(None, map(_SEED_FOLDER.fullmatch, storage.names(self.path) if is_group else ()))
        return [Location(self.name, self.path / seed[0]) for seed in sorted(seeds, key=lambda s: int(s[1]))] or [self]


@dataclass(frozen=True, slots=True)
class System:
    name: str
    predictions: Sequence[Prediction]
    is_sample: bool = False  # its stories are the bundled sample's
    other_seeds: Sequence[Sequence[Prediction]] = ()  # `predictions` is the first seed's
    folders: Sequence[Place] = ()  # of each seed's evaluation; none for a file of the user's own
    available: int = 0  # the stories before --limit
    conditions: Sequence[Conditions] = ()  # of each of `folders`
    is_floor: bool = False

    @property
    def runs(self) -> list[Sequence[Prediction]]:
        return [self.predictions, *self.other_seeds]


@dataclass(frozen=True, slots=True)
class Data:
    """The stories that --data chose."""

    stories: Sequence[Story]
    available: int  # before --limit
    is_sample: bool


def is_run(folder: Place) -> bool:
    """An outside system may keep a config.json of its own beside its endings or its seeds."""
    return (folder / "config.json").is_file() and (
        (folder / "test" / "metrics.json").is_file()
        or not (_endings_in(folder) or any(map(_SEED_FOLDER.fullmatch, storage.names(folder))))
    )


def locate(arguments: Sequence[str] | Mapping[str, str]) -> list[Location]:
    """Reads each PATH or NAME=PATH. A system without a name gets as much of its path as tells it from the others."""
    if isinstance(arguments, Mapping):
        given = [(name, _existing(path, path)) for name, path in arguments.items()]
    else:
        given = [_name_and_path(argument) for argument in arguments]
    chosen = Counter(name for name, _ in given if name)
    if repeated := [name for name, count in chosen.items() if count > 1]:
        raise UserError(f"Two systems are named {repeated[0]!r}. Give each its own name.")
    unnamed = {_telling_parts(path) for name, path in given if not name}
    taken, locations = set(chosen), []
    for name, path in given:
        for run in Location(name, path).runs:
            if run.is_run:
                storage.read_versioned_json(run.path / "config.json", FORMAT_VERSION)
        if not name:
            name = stem = _shortest_name(_telling_parts(path), unnamed)
            number = 1
            while name in taken:
                number += 1
                name = f"{stem} ({number})"
            taken.add(name)
        locations.append(Location(name, path))
    return locations


def read_systems(
    locations: Sequence[Location], data: Data | None, limit: int = 0, as_written: bool = False
) -> list[System]:
    """Reads the first `limit` endings of each system, refusing systems whose stories differ."""
    runs = [[(run, _read_system(run, data, limit, as_written)) for run in location.runs] for location in locations]
    told = [
        (str(run.path), [Story(line.story, line.target) for line in system.predictions])
        for seeds in runs
        for run, system in seeds
    ]
    for other in told[1:]:
        _require_same_stories(*told[0], *other)
    return [
        replace(
            seeds[0][1],
            other_seeds=[system.predictions for _, system in seeds[1:]],
            folders=[folder for _, system in seeds for folder in system.folders],
            conditions=[each for _, system in seeds for each in system.conditions],
        )
        for seeds in runs
    ]


def with_floors(systems: Sequence[System], *, copy: bool, fixed: bool) -> list[System]:
    """Adds the systems that show what a score gives for no understanding at all."""
    floors = []
    for name in [COPY_NAME] * copy + [FIXED_NAME] * fixed if systems else ():
        if any(system.name == name for system in systems):
            raise UserError(f"--{name.split()[0]} adds a system named {name!r}. Give yours another name.")
        lines = [
            Prediction(line.story, line.target, line.story[-1] if name == COPY_NAME else FIXED_ENDING)
            for line in systems[0].predictions
        ]
        floors.append(System(name, lines, systems[0].is_sample, is_floor=True))
    return [*systems, *floors]


def _name_and_path(argument: str) -> tuple[str, Place]:
    name, separator, rest = argument.partition("=")
    # A path may hold "=" itself, as in runs/lr=1e-4. The shell leaves a "~" after the "=" alone.
    named = separator and "://" not in name and not Path(argument).exists()
    return (name.strip(), _existing(rest, argument)) if named else ("", _existing(argument, argument))


def _existing(name: str, argument: str) -> Place:
    if not name or not (path := storage.locate(name)).exists():
        raise UserError(f"{argument}: no such file or folder.")
    return path


def _telling_parts(path: Place) -> tuple[str, ...]:
    """Returns the path's parts, less those that every output shares."""
    path = path.resolve() if path.name in ("", "..") else path.absolute()
    if path.name == "predictions.jsonl":
        path = path.parent
    if path.name == "test" and (path.parent / "config.json").is_file():
        path = path.parent
    return (*path.parent.parts, path.stem if path.is_file() else path.name)


def _shortest_name(parts: tuple[str, ...], everyone: set[tuple[str, ...]]) -> str:
    length = 1
    while any(other != parts and other[-length:] == parts[-length:] for other in everyone):
        length += 1
    return Path(*parts[-length:]).as_posix()


def _read_system(location: Location, data: Data | None, limit: int, as_written: bool) -> System:
    path = _endings_file(location)
    if data:
        predictions = read_predictions(
            path, data.stories, available=data.available, system=location.name, as_written=as_written
        )
        available = data.available
    else:
        whole = read_prediction_lines(path, system=location.name, as_written=as_written)
        predictions, available = whole[: limit or None], len(whole)
    folders = [path.parent] if path.name == "predictions.jsonl" or location.path.is_dir() else []
    conditions = list(map(read_conditions, folders))
    is_sample = bool(data and data.is_sample) or any(each.settings.sample for each in conditions)
    return System(location.name, predictions, is_sample, folders=folders, available=available, conditions=conditions)


def _endings_file(location: Location) -> Place:
    path = location.path
    if not path.is_dir():
        return path
    if location.is_unfinished:
        raise UserError(f"{path} has no test/metrics.json, so it is not a finished run. Train it to the end first.")
    if location.is_run:
        return path / "test" / "predictions.jsonl"
    if not (files := _endings_in(path)):
        raise UserError(
            f"{path} is neither a run nor an output of `ceg evaluate`: it has no predictions.jsonl. An outside "
            f"system's folder holds that or {ENDINGS}, or folders seed-1, seed-2 and so on that do."
        )
    if len(files) > 1:
        logger.warning("%s is not read, because %s is beside it.", files[1], files[0].name)
    return files[0]


def _endings_in(folder: Place) -> list[Place]:
    return [file for file in (folder / "predictions.jsonl", folder / ENDINGS) if file.is_file()]


def _require_same_stories(first: str, expected: Sequence[Story], second: str, found: Sequence[Story]) -> None:
    rule = "Systems are compared only on the same stories, in the same order"
    for number, (one, other) in enumerate(zip(expected, found, strict=False), 1):
        if one != other:
            pairs = zip((*one.context, one.ending, None), (*other.context, other.ending, None), strict=False)
            here, there = (printable(text or "")[:200] for text in next(pair for pair in pairs if pair[0] != pair[1]))
            raise UserError(f'Story {number} differs: {first} has "{here}" where {second} has "{there}". {rule}.')
    if len(expected) != len(found):
        raise UserError(
            f"{first} has {len(expected):,} stories and {second} has {len(found):,}. "
            f"{rule}; --limit={min(len(expected), len(found))} takes those that they share."
        )
