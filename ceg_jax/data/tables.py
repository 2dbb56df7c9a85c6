"""CSV and TSV files, as programs write them and as spreadsheets save them again."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from ceg_jax.data.lines import read_lines, tidy
from ceg_jax.data.sentences import ends_with_stop
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

DELIMITERS = ",;\t"
_HEADER_SEARCH_LINES = 50
_LONGEST_NAME = 32  # spares most sentences the work of being compared with the header
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
_REPEATED = -1  # stands for the position of a column whose name is used twice


@dataclass(frozen=True, slots=True)
class Row:
    """A row's cells by column name, in any case or spacing. A cell is always text, stripped and on one line."""

    columns: Mapping[str, int]  # from `column_positions`
    cells: Sequence[str | None]  # None where Parquet holds a list or the like
    origin: str  # "stories.csv, row 3", numbered as a spreadsheet shows it

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self.columns

    def __getitem__(self, name: str) -> str:
        position = self.columns.get(column_key(name))
        if position is None:
            raise UserError(f"{self.origin}: there is no column {name}.")
        if position == _REPEATED:
            raise UserError(f"{self.origin}: more than one column is named {name}. Rename or remove the others.")
        cell = self.cells[position]
        if cell is None:
            raise UserError(f"{self.origin}: the column {name} must hold plain text.")
        return tidy(cell)


@dataclass(frozen=True, slots=True)
class _Header:
    names: list[str]
    row: int
    delimiter: str


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def column_positions(names: Iterable[str]) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, name in enumerate(names):
        if key := column_key(name):
            positions[key] = _REPEATED if key in positions else position
    return positions


def read_table(path: Place, required: Sequence[str]) -> Iterator[Row]:
    """Yields the rows under the header, which is the first row that names every required column.

    Anything above the header is a title. Empty rows and repeats of the header are skipped.
    """
    header = _closest_header(path, required)
    require_columns(header.names, required, f"{path}, row {header.row}")
    columns = column_positions(header.names)
    named = len(without_trailing_blanks(header.names))
    _refuse_data_above(header, path)
    delimiter = header.delimiter if len(header.names) > 1 else _absent_delimiter(path, header)
    is_raw = delimiter == "\t" and _has_raw_quotes(path, header)
    widths = {len(header.names)}
    first = True
    for number, cells in read_cells(path, delimiter, skip=header.row, is_raw=is_raw):
        origin = f"{path}, row {number}"
        if _repeats_header(cells, header, columns, origin):
            continue
        if first:  # some programs end every row but the header with a delimiter
            widths.add(len(cells))
            first = False
        if len(cells) < named:
            raise UserError(f"{origin}: the row is short, with {len(cells)} cells for {named} columns.")
        if len(cells) > max(widths) or without_trailing_blanks(cells[named:]):
            raise UserError(
                f"{origin}: the row has {len(cells)} cells for {named} named columns. "
                f"Put double quotes around any cell that holds {delimiter!r}, and name every column."
            )
        yield Row(columns, cells, origin)


def whole_number(row: Row, column: str) -> int:
    """Also reads 2.0, which is how pandas writes a column of whole numbers that has a gap."""
    match = re.fullmatch(r"(\d{1,9})(?:[.,]0{1,2})?", row[column])
    if not match:
        raise UserError(f"{row.origin}: {column} must be a whole number, not {row[column][:40]!r}.")
    return int(match[1])


def header_names(path: Place, required: Sequence[str]) -> list[str]:
    """The names in the header that has all the required ones, or nothing if there is no such row."""
    names = _closest_header(path, required).names
    return [] if _missing(names, required) else names


def require_columns(names: Sequence[str], required: Sequence[str], origin: str) -> None:
    if missing := _missing(names, required):
        raise UserError(f"{origin}: the header lacks {', '.join(missing)}. It has: {describe_columns(names)}.")


def describe_columns(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:10])
    return f"{shown} and {len(names) - 10} more" if len(names) > 10 else shown or "nothing"


def read_cells(path: Place, delimiter: str, *, skip: int = 0, is_raw: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yields the number and the cells of each row that is not empty, after the first `skip` rows."""
    lines = read_lines(path)
    # A title is free text, so its quotes need not pair up as strictly as the data's.
    number = sum(1 for _ in islice(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), skip))
    quotechar = None if is_raw else '"'
    try:
        for cells in csv.reader(lines, delimiter=delimiter, quotechar=quotechar, skipinitialspace=True, strict=True):
            number += 1
            if any(map(str.strip, cells)):
                yield number, cells
    except csv.Error as error:
        raise UserError(
            f"{path}, row {number + 1}: a cell is wrongly quoted or too long ({error}). "
            'A cell that starts with " must end with one, and any " inside it must be doubled.'
        ) from error


def without_trailing_blanks(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _repeats_header(cells: list[str], header: _Header, columns: Mapping[str, int], origin: str) -> bool:
    """Files that were joined end to end each bring a header, in their own spelling and perhaps their own order."""
    names = sum(len(cell) < _LONGEST_NAME and column_key(cell) in columns for cell in cells)
    if names < min(2, len(columns)):
        return False
    if column_positions(cells) == columns:
        return True
    if 2 * names <= len(columns):
        return False
    raise UserError(
        f"{origin}: this is another header, with other columns than row {header.row} or in another order. "
        "Give every part of the file the same columns."
    )


def _refuse_data_above(header: _Header, path: Place) -> None:
    rows = csv.reader(read_lines(path), delimiter=header.delimiter, skipinitialspace=True)
    for number, cells in enumerate(islice(rows, header.row - 1), start=1):
        if len(cells) == len(header.names) and sum(map(ends_with_stop, cells)) > 2:
            raise UserError(f"{path}, row {number}: this is data, but the header is in row {header.row}. Move it up.")


def _absent_delimiter(path: Place, header: _Header) -> str:
    """A header of one column does not show the delimiter, and a spreadsheet quotes only the one that it uses."""
    fitting = {}
    for delimiter in dict.fromkeys(header.delimiter + DELIMITERS):
        with suppress(UserError):
            rows = read_cells(path, delimiter, skip=header.row)
            widths = {(len(without_trailing_blanks(cells)), len(cells)) for _, cells in rows}
            if {filled for filled, _ in widths} == {1}:
                fitting[delimiter] = min(widths)  # one that ends every row is surely in use
    return max(fitting, key=fitting.__getitem__, default=header.delimiter)


def _has_raw_quotes(path: Place, header: _Header) -> bool:
    """Many programs join cells with tabs and quote nothing. Then each line is a row, and some quote is not CSV's."""
    found = False
    for line in islice(read_lines(path), header.row, None):
        cells = [cell.strip() for cell in line.split("\t")]
        if any(cells) and not len(without_trailing_blanks(cells)) <= len(header.names) <= len(cells):
            return False
        for cell in (cell for cell in cells if '"' in cell):
            if not _QUOTED_CELL.fullmatch(cell):
                found = True
            elif '""' in cell[1:-1]:
                return False
    return found and len(header.names) > 1


def _missing(names: Sequence[str], required: Sequence[str]) -> list[str]:
    present = column_positions(names)
    return [name for name in required if column_key(name) not in present]


def _closest_header(path: Place, required: Sequence[str]) -> _Header:
    """Finds the early row, and the delimiter, that give most of the required names. Counting commas would guess."""
    head = list(islice(read_lines(path), _HEADER_SEARCH_LINES))
    candidates = []
    for delimiter in DELIMITERS[::-1] if path.suffix.lower() == ".tsv" else DELIMITERS:  # the first wins a tie
        with suppress(csv.Error):  # under the wrong delimiter a whole line is one cell, which may be too long
            for number, cells in enumerate(csv.reader(head, delimiter=delimiter, skipinitialspace=True), start=1):
                if any(map(str.strip, cells)):
                    candidates.append(_Header(cells, number, delimiter))
    if not candidates:
        return _Header([], 1, DELIMITERS[0])
    return min(candidates, key=lambda header: (len(_missing(header.names, required)), header.row, -len(header.names)))
