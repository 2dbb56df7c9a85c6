"""Hub data sets and Parquet files, read as the rows of a table. Their libraries load only when one is read."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ceg_jax.data import limits
from ceg_jax.data.formats import parquet_files, split_in
from ceg_jax.data.lines import require_file
from ceg_jax.data.tables import Row, column_positions
from ceg_jax.errors import UserError
from ceg_jax.storage import Place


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


def parquet_parts(path: Place) -> list[Part]:
    return [_parquet_part(file) for file in parquet_files(path)]


def hub_parts(name: str) -> list[Part]:
    import datasets

    try:
        splits = datasets.load_dataset(name)
    except Exception as error:  # the hub, the network and each file format have their own kinds
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"{name}: no such file, and it could not be loaded as a hub data set ({cause}).") from error
    return [Part(f"{name} ({split})", split_in(str(split)), rows.column_names, rows) for split, rows in splits.items()]


def _parquet_part(path: Place) -> Part:
    import pyarrow
    import pyarrow.parquet

    def unreadable(error: Exception) -> UserError:
        return UserError(f"{path} cannot be read as Parquet: {error}")

    def records() -> Iterator[dict[str, Any]]:
        size = 0
        try:
            with path.open("rb") as stream, pyarrow.parquet.ParquetFile(stream) as file:
                for batch in file.iter_batches(batch_size=1024):
                    if (size := size + batch.nbytes) > limits.MAX_FILE_BYTES:
                        raise UserError(f"{path} unpacks to more than the limit of {limits.MAX_FILE_BYTES:,} bytes.")
                    yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError) as error:
            raise unreadable(error) from error

    require_file(path)
    try:
        with path.open("rb") as stream:
            columns = pyarrow.parquet.read_schema(stream).names
    except (pyarrow.ArrowException, OSError) as error:
        raise unreadable(error) from error
    return Part(str(path), split_in(path.stem), columns, records())


def _cell(value: Any) -> str | None:
    if value is None:
        return ""
    return str(value) if isinstance(value, str | int | float) else None
