"""The blind sheet that raters fill in, and the key that says whose ending each row holds."""

import csv
import json
import logging
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from ceg_jax import storage
from ceg_jax.data.endings import prediction_line
from ceg_jax.data.tables import read_table
from ceg_jax.errors import UserError
from ceg_jax.evaluation.conditions import Conditions, caveats, checked
from ceg_jax.evaluation.systems import System
from ceg_jax.evaluation.tables import spreadsheet_text
from ceg_jax.storage import Place

log = logging.getLogger(__name__)

KEY_FORMAT_VERSION = 1
SCALES = ("reasonableness", "fluency")
COLUMNS = ("item", "context", "ending", *SCALES)
MODEL_COLUMN = "rated_by_model"  # marks each row that a judge rated
NO_ENDING = "(no ending)"
_INSTRUCTIONS = (
    "Rate each ending on both scales: 1 (poor) or 2 (fair) or 3 (good). Change nothing else. Save as CSV UTF-8.",
    "Reasonableness: does the ending suit the story's context?",
    "Fluency: is the ending grammatical and easy to read?",
)


@dataclass(frozen=True, slots=True)
class Item:
    """A row of the sheet."""

    id: str
    story: int  # its place in the systems' files, from 1
    context: str
    ending: str
    systems: tuple[str, ...]  # every system that wrote this very ending


@dataclass(frozen=True, slots=True)
class Key:
    systems: tuple[str, ...]
    items: tuple[Item, ...]
    seed: int
    is_sample: bool
    caveats: dict[str, list[str]] = field(default_factory=dict)  # by system
    # What a table of the rated stories needs, by system: each story's line of predictions.jsonl, and their record.
    lines: dict[str, dict[int, dict[str, Any]]] = field(default_factory=dict)
    conditions: dict[str, dict[str, Any]] = field(default_factory=dict)


class BlindItem(NamedTuple):
    """A row of the sheet, as a rater sees it."""

    id: str
    context: str
    ending: str


def draw_key(systems: Sequence[System], stories: int, seed: int) -> Key:
    """Draws the stories in a random order, and shuffles the endings within each, so that a context is read once."""
    for system in (system for system in systems if system.other_seeds):
        log.warning("The sheet has only the first of %s's %d seeds.", system.name, len(system.runs))
    draw = random.Random(seed)
    available = len(systems[0].predictions)
    items: list[Item] = []
    for index in draw.sample(range(available), min(stories, available)):
        context = _single_spaced(" ".join(systems[0].predictions[index].story))
        writers: dict[str, list[str]] = {}
        for system in systems:
            ending = _single_spaced(system.predictions[index].ending) or NO_ENDING
            writers.setdefault(ending, []).append(system.name)
        for ending in draw.sample(list(writers), len(writers)):
            # The word keeps a spreadsheet from reading the id as a number or a date.
            items.append(Item(f"item{len(items) + 1:04}", index + 1, context, ending, tuple(writers[ending])))
    names = tuple(system.name for system in systems)
    marks = {system.name: caveats(system.conditions, min(stories, available)) for system in systems}
    drawn = sorted({item.story for item in items})
    lines = {s.name: {n: json.loads(prediction_line(s.predictions[n - 1])) for n in drawn} for s in systems}
    conditions = {s.name: next(iter(s.conditions), Conditions()).model_dump() for s in systems}
    return Key(names, tuple(items), seed, any(system.is_sample for system in systems), marks, lines, conditions)


def write_sheet_and_key(key: Key, sheet_path: Place, key_path: Place) -> None:
    """Writes both files or neither, and never over a file that exists."""
    if sheet_path.resolve() == key_path.resolve():
        raise UserError(f"The sheet and its key cannot both be {key_path}.")
    for path, loss in ((sheet_path, "may hold ratings"), (key_path, "may be the only key to a sheet")):
        if path.exists():
            raise UserError(f"{path} already exists and {loss}. Choose another name.")
    storage.write_json(key_path, {"format_version": KEY_FORMAT_VERSION, **asdict(key)})
    try:
        rows = ([item.id, _cell(item.context), _cell(item.ending), *("" for _ in SCALES)] for item in key.items)
        _write_sheet(_INSTRUCTIONS, COLUMNS, rows, sheet_path)
    except BaseException:
        storage.remove(key_path)
        raise


def read_key(path: Place) -> Key:
    refusal = f"{path} is not a key that `ceg sheet` wrote"
    key = checked(storage.read_versioned_json(path, KEY_FORMAT_VERSION), Key, refusal)
    writers = {system for item in key.items for system in item.systems}
    if not writers or sorted(writers) != sorted(key.systems) or len({item.id for item in key.items}) < len(key.items):
        raise UserError(f"{refusal}: each item needs an id of its own, and the items' systems must be the key's.")
    return key


def read_items(path: Place) -> list[BlindItem]:
    """Reads a sheet's texts, and none of its ratings."""
    items: dict[str, BlindItem] = {}
    for row in read_table(path, COLUMNS):
        cells = [row[column] for column in COLUMNS[:3]]
        if not all(cells) or cells[0] in items:
            raise UserError(f"{row.origin}: each row needs an item of its own, a context and an ending.")
        items[cells[0]] = BlindItem(*(cell[1:] if _cell(cell[1:]) == cell else cell for cell in cells))
    if not items:
        raise UserError(f"{path} has no rows to rate.")
    return list(items.values())


def write_model_rated(ratings: Mapping[BlindItem, tuple[str, str]], model: str, path: Place) -> None:
    """Each item has a digit for each scale, or else the fault of the model's answer."""
    rows = (
        [
            spreadsheet_text(item.id),
            *map(_cell, item[1:]),
            *([""] * len(SCALES) if fault else digits),
            "" if fault else spreadsheet_text(model),
            fault,
        ]
        for item, (digits, fault) in ratings.items()
    )
    title = "Model-rated: a language model filled in this sheet, and no person did."
    _write_sheet([title], (*COLUMNS, MODEL_COLUMN, "unusable"), rows, path)


def _write_sheet(titles: Sequence[str], header: Sequence[str], rows: Iterable[Sequence[str]], path: Place) -> None:
    # Without a byte-order mark, Excel reads UTF-8 as the local code page.
    with storage.replacing_file(path, encoding="utf-8-sig") as file:
        csv.writer(file).writerows([*([title] for title in titles), header, *rows])


def _cell(text: str) -> str:
    """Also keeps a spreadsheet from turning a short text such as 3.50, May 5 or true into a value."""
    cell = spreadsheet_text(text)
    like_value = text.casefold() in ("true", "false") or (len(text.split()) <= 3 and any(map(str.isdigit, text)))
    return f"'{cell}" if like_value and not cell.startswith("'") else cell


def _single_spaced(text: str) -> str:
    """A system's habits of spacing would give it away."""
    return " ".join(text.split())
