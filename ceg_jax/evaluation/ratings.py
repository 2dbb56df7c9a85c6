"""Reading raters' sheets back, and summing them up for each system."""

import json
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

from ceg_jax import storage
from ceg_jax.data.endings import GENERATION
from ceg_jax.data.preview import counted, printable
from ceg_jax.data.tables import Row, read_table
from ceg_jax.errors import UserError
from ceg_jax.evaluation.agreement import exact_agreement, ordinal_alpha
from ceg_jax.evaluation.extra_metrics import mean_of
from ceg_jax.evaluation.results import PREDICTIONS
from ceg_jax.evaluation.sheets import COLUMNS, MODEL_COLUMN, SCALES, Item, Key
from ceg_jax.evaluation.significance import Tested, paired_bootstrap
from ceg_jax.storage import Place

logger = logging.getLogger(__name__)

Ratings = dict[tuple[str, str], int]  # one rater's, by item id and scale

MODEL_RATED = "model-rated_"  # starts the name of a judge's scale
_RATING = re.compile(r"([123])([.,]0+)?")  # a column formatted with decimals is saved as 2.00 or 2,00
# Two people may agree on every rating by chance, but not on this many, nor on all but a fiftieth of more.
_BEYOND_CHANCE = 20


@dataclass(frozen=True, slots=True)
class _Sheet:
    path: Place
    ratings: Ratings
    rater: str  # from a column of that name, if it has one, or else the model
    model: str  # the judge, if no person rated it


@dataclass(frozen=True, slots=True)
class Summary:
    """The outcome on one scale."""

    means: dict[str, Tested]  # by system; empty if no story has all its endings rated
    stories: int
    alpha: float | None
    exact_agreement: float | None


def read_sheets(paths: Sequence[Place], key: Key) -> tuple[list[Ratings], list[str]]:
    """Reads one sheet for each rater. If the raters are models, it also returns their names."""
    sheets = [_read_sheet(path, key) for path in paths]
    for one, other in combinations(sheets, 2):
        if bool(one.model) != bool(other.model):
            raise UserError(
                f"{(one if one.model else other).path} is model-rated, and {(other if one.model else one).path} is "
                "not. A model's ratings are never pooled with people's, so read each kind with a command of its own."
            )
        if storage.is_same(one.path, other.path):
            raise UserError(f"{other.path} is given twice, which would count as two raters who always agree.")
        is_named = one.rater and other.rater
        if is_named and one.rater == other.rater and one.ratings.keys() & other.ratings.keys():
            raise UserError(f"{one.path} and {other.path} name the same rater, and rate the same items. Give only one.")
        if not is_named and _is_copy(one.ratings, other.ratings):
            raise UserError(
                f"{one.path} and {other.path} hold the same ratings, or nearly, as copies of one sheet do. They would "
                "count as two raters who agree. If two people did fill them in, give each sheet a column headed "
                "`rater` with that person's name."
            )
    return [sheet.ratings for sheet in sheets], list(dict.fromkeys(sheet.model for sheet in sheets if sheet.model))


def summarise(raters: Sequence[Ratings], key: Key, scale: str, baseline: int = 0, seed: int = 0) -> Summary:
    """Averages over an ending's raters and then over stories, so that every story weighs the same."""
    units, whole = _units(raters, key, scale), list(_whole_stories(raters, key, scale).values())
    rated = [mean_of([story[system] for story in whole]) for system in key.systems]
    tests = paired_bootstrap([own.statistics[None] for own in rated], rated[0].score, baseline, seed) if whole else []
    means = {system: test for system, [test] in zip(key.systems, tests, strict=False)}
    return Summary(means, len(whole), ordinal_alpha(units), exact_agreement(units))


def write_rated_systems(raters: Sequence[Ratings], key: Key, judges: Sequence[str], folder: Place) -> int:
    """Writes each system's endings of the wholly rated stories, with their ratings as `scores`. Counts the stories."""
    scales = {MODEL_RATED * bool(judges) + scale: _whole_stories(raters, key, scale) for scale in SCALES}
    stories = sorted(set.intersection(*map(set, scales.values())))
    if not key.lines:
        raise UserError(
            "An earlier release wrote this key. For --output, make it anew with the same `ceg sheet` flags."
        )
    if not stories:
        raise UserError("No story has all its endings rated on both scales, so there is nothing for --output.")
    names = {system: re.sub(r"^\.|[^\w.+ ()-]", "_", system) for system in key.systems}
    if len({name.casefold() for name in names.values()}) < len(names):
        raise UserError(f"Two of {', '.join(names)} would share a folder. Name them otherwise in `ceg sheet`.")
    who = f"model-rated by {' and '.join(judges)}" if judges else f"rated by {counted(len(raters), 'person', 'people')}"
    note = f"{who} from 1 to 3, on {len(stories)} of the sheet's {counted(len({item.story for item in key.items}))}"
    with storage.new_folder(folder) as draft:
        for system, name in names.items():
            lines = [key.lines[system][story] for story in stories]
            scores = [{scale: whole[story][system] for scale, whole in scales.items()} for story in stories]
            rated = (line | {"scores": line.get("scores", {}) | own} for line, own in zip(lines, scores, strict=True))
            storage.write_bytes(draft / name / PREDICTIONS, "".join(json.dumps(line) + "\n" for line in rated).encode())
            record = key.conditions[system]
            record = record | {"settings": record["settings"] | {"sample": key.is_sample, "rated": note}}
            storage.write_json(draft / name / GENERATION, record)
    return len(stories)


def _units(raters: Sequence[Ratings], key: Key, scale: str) -> list[list[int]]:
    return [[rater[item.id, scale] for rater in raters if (item.id, scale) in rater] for item in key.items]


def _whole_stories(raters: Sequence[Ratings], key: Key, scale: str) -> dict[int, dict[str, float]]:
    """Returns each system's mean rating, by story. Means over different stories could not be compared."""
    stories: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for item, unit in zip(key.items, _units(raters, key, scale), strict=True):
        if unit:
            stories[item.story].update(dict.fromkeys(item.systems, fmean(unit)))
    return {number: story for number, story in stories.items() if len(story) == len(key.systems)}


def _is_copy(one: Ratings, other: Ratings) -> bool:
    """Also finds an earlier save of a sheet, and a copy with a few corrections."""
    shared = one.keys() & other.keys()
    is_telling = len(shared) >= min(len(one), len(other), _BEYOND_CHANCE)
    return is_telling and sum(one[cell] != other[cell] for cell in shared) <= len(shared) // 50


def _read_sheet(path: Place, key: Key) -> _Sheet:
    items = {item.id: item for item in key.items}
    origins: dict[str, str] = {}
    ratings: Ratings = {}
    rater, models = "", set()
    for row in read_table(path, COLUMNS):
        item = items.get(row["item"].casefold())
        if item is None:
            raise UserError(f"{row.origin}: the key has no item {row['item']!r}. Is it this sheet's key?")
        if item.id in origins:
            raise UserError(f"{row.origin}: {item.id} is also at {origins[item.id]}. Each rater needs a file.")
        origins[item.id] = row.origin
        _require_same_text(row, item)
        rater = rater or (row["rater"].casefold() if "rater" in row else "")
        ratings.update({(item.id, scale): _rating(row, scale) for scale in SCALES if row[scale]})
        if any(row[scale] for scale in SCALES):
            models.add(row[MODEL_COLUMN] if MODEL_COLUMN in row else "")  # noqa: SIM401 (a Row has no get)
        if len(models) > 1:
            raise UserError(f"{row.origin}: {MODEL_COLUMN} differs from the rows above. Each rater needs a file.")
    if not ratings:
        raise UserError(f"{path} has no ratings. Was it saved after it was filled in?")
    if unrated := [name for name in items if any((name, scale) not in ratings for scale in SCALES)]:
        logger.warning(
            "%s lacks a rating for %d of %d items, first for %s.", path, len(unrated), len(items), unrated[0]
        )
    [model] = models
    return _Sheet(path, ratings, rater or model, model)


def _rating(row: Row, scale: str) -> int:
    found = _RATING.fullmatch(row[scale])
    if not found:
        raise UserError(f"{row.origin}: {scale} is {row[scale][:40]!r}. A rating is 1, 2 or 3, or is left empty.")
    return int(found[1])


def _require_same_text(row: Row, item: Item) -> None:
    """Every sheet has the same ids, so only the text shows a wrong key, or a sort that left a column behind."""
    for column, expected in (("context", item.context), ("ending", item.ending)):
        if _letters(row[column]) != _letters(printable(expected)):
            raise UserError(
                f"{row.origin}: the {column} of {item.id} should be {expected[:80]!r}. "
                "Either the key is another sheet's, or the text was edited, or only some columns were sorted."
            )


def _letters(text: str) -> str:
    """Returns what survives a spreadsheet, which may curl quotes, drop a leading apostrophe and garble accents."""
    return re.sub(r"[^A-Za-z0-9]", "", unicodedata.normalize("NFC", text)).lower()
