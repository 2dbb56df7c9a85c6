"""Hub data sets and Parquet files, read as the rows of a table. Their libraries load only when one is read."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ceg_jax.data.json_lines import JSON_SUFFIXES
from ceg_jax.data.lines import require_file
from ceg_jax.data.tables import TABLE_SUFFIXES, Row, column_positions
from ceg_jax.errors import UserError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (*TABLE_SUFFIXES, *JSON_SUFFIXES, ".txt", ".parquet", ".xlsx", ".zip", ".gz")
_SPLIT_WORDS = {"train": "train", "dev": "dev", "val": "dev", "valid": "dev", "validation": "dev", "test": "test"}


@dataclass(frozen=True, slots=True)
class Part:
    """One split of a hub data set, or one Parquet file."""

    name: str
    split: str | None  # train, dev or test, where its name says so
    columns: Sequence[str]
    records: Iterable[dict[str, Any]]

    def rows(self) -> Iterator[Row]:
        positions = column_positions(self.columns)
        for number, record in enumerate(self.records, start=1):
            cells = [_cell(record[column]) for column in self.columns]
            if any(cell is None or cell.strip() for cell in cells):
                yield Row(positions, cells, f"{self.name}, row {number}")


def read_parts(source: str) -> list[Part] | None:
    """The parts of a hub data set, a Parquet file or a folder of them. None for any other file or folder."""
    path = local_path(source)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        if not _could_be_hub_name(source):
            require_file(path)
        return _hub_parts(source)
    if path.is_dir():
        files = sorted([*path.glob("*.parquet"), *path.glob("data/*.parquet")])
        return [_parquet_part(file) for file in files] or None
    return [_parquet_part(path)] if path.suffix.lower() == ".parquet" else None


def local_path(source: str) -> Path:
    if not source.strip():
        raise UserError("The name of the data is empty. Give a file, a folder, a hub data set or `sample`.")
    if "://" in source:
        raise UserError(f"{source} is a URL. Download the file, or name a hub data set as owner/name.")
    # A shell leaves the ~ of --data=~/stories as it is.
    return Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def _could_be_hub_name(source: str) -> bool:
    """Tells `owner/name` from a mistyped path, which should not wait for the network."""
    path = Path(source)
    return bool(_HUB_NAME.fullmatch(source)) and path.suffix.lower() not in _FILE_SUFFIXES and not path.parent.is_dir()


def _hub_parts(name: str) -> list[Part]:
    import datasets

    try:
        splits = datasets.load_dataset(name)
    except Exception as error:  # the hub, the network and each file format have their own kinds
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"{name}: no such file, and it could not be loaded as a hub data set ({cause}).") from error
    return [Part(f"{name} ({split})", _split_in(str(split)), rows.column_names, rows) for split, rows in splits.items()]


def _parquet_part(path: Path) -> Part:
    import pyarrow
    import pyarrow.parquet

    def unreadable(error: Exception) -> UserError:
        return UserError(f"{path} cannot be read as Parquet: {error}")

    def records() -> Iterator[dict[str, Any]]:
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                for batch in file.iter_batches(batch_size=1024):
                    yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError) as error:
            raise unreadable(error) from error

    require_file(path)
    try:
        columns = pyarrow.parquet.read_schema(path).names
    except (pyarrow.ArrowException, OSError) as error:
        raise unreadable(error) from error
    return Part(str(path), _split_in(path.stem), columns, records())


def _split_in(name: str) -> str | None:
    splits = {_SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def _cell(value: Any) -> str | None:
    if value is None:
        return ""
    return str(value) if isinstance(value, str | int | float) else None
