"""The one place that decides what a path or a name stands for. Readers are told the format and never guess it."""

import re
from enum import Enum, auto
from pathlib import Path

from ceg_jax import storage
from ceg_jax.data.lines import filled_lines, require_file
from ceg_jax.data.sentences import text_key
from ceg_jax.data.tables import header_names
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

SPLITS = ("train", "dev", "test")
STORY_COLUMNS = ("sentence1", "InputSentence1", "text")  # a table of stories has one of these

_SPLIT_WORDS = {"train": "train", "dev": "dev", "val": "dev", "valid": "dev", "validation": "dev", "test": "test"}
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ENDING_SUFFIXES = {".post": ".response", ".source": ".target", ".src": ".tgt"}  # by the suffix of the contexts
_FILE_SUFFIXES = (*_TABLE_SUFFIXES, *_JSON_SUFFIXES, *_ENDING_SUFFIXES, ".txt", ".parquet", ".xlsx", ".zip", ".gz")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Format(Enum):
    HUB = auto()
    PARQUET = auto()  # a file, or a folder of them
    JSON_LINES = auto()
    TABLE = auto()
    PAIR = auto()  # a file of contexts, with its endings in a file beside it
    TEXT = auto()
    RELEASE_FOLDER = auto()
    GRF_FOLDER = auto()
    GRF_SPLIT = auto()
    PAIR_FOLDER = auto()
    OFFICIAL_FOLDER = auto()
    UNKNOWN_FOLDER = auto()


def identify(source: str) -> tuple[Place, Format]:
    """Returns the path and the format of a file, a folder or a hub data set."""
    path = place_of(source)
    if not _exists(path) and _could_be_hub_name(source):
        return path, Format.HUB
    return path, _folder_format(path) if _exists(path) and path.is_dir() else file_format(path)


def file_format(path: Place) -> Format:
    """Goes by the first lines as well as the name: the release's JSON Lines and a spreadsheet's TSV end in `.txt`."""
    require_file(path)
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return Format.PARQUET
    first, _ = next(filled_lines(path), ("", ""))
    if suffix in _JSON_SUFFIXES or "".join(first[:40].split()).startswith(('{"', "{'", '[{"')):
        return Format.JSON_LINES
    if suffix in _TABLE_SUFFIXES or _has_story_header(path, first):
        return Format.TABLE
    if suffix == ".post" or (suffix in _ENDING_SUFFIXES and endings_file(path).exists()):
        return Format.PAIR
    return Format.TEXT


def place_of(source: str) -> Place:
    if not source.strip():
        raise UserError("The name of the data is empty. Give a file, a folder, a hub data set or `sample`.")
    return storage.locate(source)


def endings_file(contexts: Place) -> Place:
    return contexts.with_suffix(_ENDING_SUFFIXES[contexts.suffix.lower()])


def pair_files(folder: Place) -> dict[str, Place]:
    """Returns each split's file of contexts."""
    files = (file for file in _entries(folder) if file.suffix.lower() in _ENDING_SUFFIXES)
    return {_SPLIT_WORDS[file.stem]: file for file in files if file.stem in _SPLIT_WORDS}


def official_files(folder: Place, release: str) -> list[Place]:
    # Story Cloze comes in the same download, and its files are named for spring 2016 too.
    tables = (file for file in _entries(folder) if file.suffix.lower() == ".csv")
    return [file for file in tables if release in text_key([file.name]) and "cloze" not in file.name.lower()]


def parquet_files(path: Place) -> list[Place]:
    if not path.is_dir():
        return [path]
    folders = [path, path / "data"] if (path / "data").is_dir() else [path]
    return [file for folder in folders for file in _entries(folder) if file.suffix == ".parquet"]


def split_in(name: str) -> str | None:
    splits = {_SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def _folder_format(folder: Place) -> Format:
    names = {entry.name for entry in _entries(folder)}
    if any(f"{split}.txt" in names for split in SPLITS):
        return Format.RELEASE_FOLDER
    if any((folder / split / "source.csv").exists() for split in SPLITS if split in names):
        return Format.GRF_FOLDER
    if "source.csv" in names:
        return Format.GRF_SPLIT
    if all(len(official_files(folder, release)) == 1 for release in ("spring2016", "winter2017")):
        return Format.OFFICIAL_FOLDER
    if len(pair_files(folder)) == len(SPLITS):
        return Format.PAIR_FOLDER
    return Format.PARQUET if parquet_files(folder) else Format.UNKNOWN_FOLDER


def _has_story_header(path: Place, first_line: str) -> bool:
    # "They call, text, and write." is a story and no header, wherever it stands.
    starts_with_prose = re.search(r"[.!?]", first_line)
    columns = (column for column in STORY_COLUMNS if column != "text" or not starts_with_prose)
    headers = filter(None, (header_names(path, [column]) for column in columns))
    return any(not re.search(r"[.!?](?!\S)", " ".join(names)) for names in headers)


def _entries(folder: Place) -> list[Place]:
    try:
        return [folder / name for name in storage.names(folder) if not name.startswith(".")]
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}.") from error


def _exists(path: Place) -> bool:
    try:
        return storage.exists(path)
    except OSError:  # such as a name that is too long: reading it as a file will say why
        return False


def _could_be_hub_name(source: str) -> bool:
    """Tells `owner/name` from a mistyped path, which should not wait for the network."""
    path = Path(source)
    return bool(_HUB_NAME.fullmatch(source)) and path.suffix.lower() not in _FILE_SUFFIXES and not path.parent.is_dir()
