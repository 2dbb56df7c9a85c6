"""ConceptNet's edges between single English words, from its own file or from a table. No model here reads phrases."""

import array
import collections
import csv
import functools
import hashlib
import itertools
import json
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ceg_jax import storage
from ceg_jax.data.cache import Arrays, cached
from ceg_jax.data.limits import MAX_STREAM_BYTES
from ceg_jax.data.lines import require_file
from ceg_jax.data.streams import streamed_lines
from ceg_jax.data.tables import column_key, without_trailing_blanks
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

log = logging.getLogger(__name__)

# Of ConceptNet 4 and 5. Saved models and the cache hold these positions, so a new one goes last.
RELATIONS = tuple(
    """
    antonym atlocation capableof causes causesdesire createdby definedas derivedfrom desires distinctfrom entails
    etymologicallyderivedfrom etymologicallyrelatedto externalurl formof hasa hascontext hasfirstsubevent
    haslastsubevent hasprerequisite hasproperty hassubevent instanceof isa locatednear madeof mannerof motivatedbygoal
    notcapableof notdesires nothasproperty notusedfor obstructedby partof receivesaction relatedto similarto symbolof
    synonym usedfor dbpedia/capital dbpedia/field dbpedia/genre dbpedia/genus dbpedia/influencedby dbpedia/knownfor
    dbpedia/language dbpedia/leader dbpedia/occupation dbpedia/product conceptuallyrelatedto haspaincharacter
    haspainintensity inheritsfrom similarsize memberof nothasa notisa notmadeof
    """.split()  # noqa: SIM905
)
SAMPLE = Path(__file__).parent / "sample" / "graph.tsv"
CACHED_FROM_BYTES = 2_000_000

_NUMBERS = {name: number for number, name in enumerate(RELATIONS)}
_HEADS = {"head", "start", "subject", "source", "from", "h", "src", "subj"}
_TAILS = {"tail", "end", "object", "target", "to", "t", "dst", "obj"}
_KINDS = {"relation", "relations", "rel", "predicate", "label", "type", "edge"}  # the mark of a header
_SEARCHED_LINES = 50
_DELIMITERS = "\t,; "
_WORD = re.compile(r"(?:/c/en/([^\W\d_]+)(?:/.*)?|([^\W\d_]+))")


@dataclass(frozen=True)
class Graph:
    words: list[str]  # in lower case, sorted
    triples: np.ndarray  # [edges, 3], sorted: the head's place in `words`, the relation's in RELATIONS, the tail's


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    columns: tuple[int, int, int]  # of the head, the relation and the tail
    start: int  # the row after any header or title
    first_row: int  # with a known relation
    width: int  # the cells of the first row
    has_header: bool


def read_graph(name: str) -> Graph:
    path = SAMPLE if name == "sample" else storage.locate(name)
    require_file(path, MAX_STREAM_BYTES)
    if path.stat().st_size < CACHED_FROM_BYTES:
        arrays = _read(path)
    else:
        with storage.on_disk(path) as local, local.open("rb") as file:
            arrays = cached(f"edges-3-{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}", lambda: _read(path))
    for level, note in json.loads(arrays["notes"].tobytes()):  # kept with the edges, so that the cache says them too
        log.log(level, "%s: %s", path, note)
    graph = Graph(arrays["words"].tobytes().decode().split(), arrays["triples"])
    head, relation, tail = graph.triples[0]
    first = f"{graph.words[head]}, {RELATIONS[relation]}, {graph.words[tail]}"
    log.info("Read %s edges between single words from %s, such as: %s.", f"{len(graph.triples):,}", name, first)
    return graph


def _read(path: Place) -> Arrays:
    number_of, found = collections.defaultdict[str, int](itertools.count().__next__), array.array("i")
    notes: list[tuple[int, str]] = []
    for head, relation, tail in _edges(path, notes):
        found.extend((number_of[head], relation, number_of[tail]))
    if not found:
        raise UserError(f"{path} has no edge between two single English words.")
    words, places = sorted(number_of), np.empty(len(number_of), np.int32)
    places[[number_of[word] for word in words]] = np.arange(len(words))
    triples = np.array(found, np.int32).reshape(-1, 3)
    triples[:, ::2] = places[triples[:, ::2]]
    texts = {"words": " ".join(words), "notes": json.dumps(notes)}
    arrays = {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}
    return arrays | {"triples": np.unique(triples, axis=0)}


def _edges(path: Place, notes: list[tuple[int, str]]) -> Iterator[tuple[str, int, str]]:
    """Adds what it left out to `notes`, each with its level in the log."""
    layout, unknown = _layout(_telling_lines(path), path), collections.Counter[str]()
    passed_over, example = 0, ""
    doubtful: list[str] = []  # the first row, while it may be a header with names that are not known here
    (head, relation, tail), needed = layout.columns, max(layout.columns) + 1
    for number, line in itertools.dropwhile(lambda pair: pair[0] < layout.start, streamed_lines(path)):
        cells = _cells(line, layout.delimiter)
        if len(cells) != layout.width:
            filled = len(without_trailing_blanks(cells))
            if not filled:
                continue
            # Between spaces, a phrase would pass for its first word.
            if not needed <= filled <= layout.width or layout.delimiter == " ":
                raise UserError(
                    f"{path}, row {number}: the row has {filled} cells, and row {layout.first_row} has "
                    f"{layout.width}. Give every row a head, a relation and a tail, with tabs between them."
                )
        kind = _relation(cells[relation])
        if kind is None:
            if header := _header_columns(cells):
                if header != (head, tail):
                    raise UserError(f"{path}, row {number}: this is another header, with its columns in another order.")
            elif any(map(str.strip, cells)):
                unknown[cells[relation][:40] if len(unknown) < 100 else "..."] += 1
                if number == layout.start and not layout.has_header:
                    doubtful = cells
                elif doubtful and cells[relation] == doubtful[relation] and cells != doubtful:
                    doubtful = []
        elif (start := _word(cells[head])) and (end := _word(cells[tail])):
            yield start, kind, end
        else:
            passed_over += 1
            example = example or f"row {number}: {cells[head][:40]!r} and {cells[tail][:40]!r}"
    if doubtful:
        raise _unclear_head(path, layout.start)
    if passed_over:
        notes.append((logging.INFO, f"{passed_over:,} rows do not join two single English words, such as {example}."))
    if unknown:
        names = ", ".join(repr(name) for name, _ in unknown.most_common(3))
        note = f"{unknown.total():,} rows are left out, since ConceptNet has no relation such as {names}."
        notes.append((logging.WARNING, note))


def _telling_lines(path: Place) -> list[tuple[int, str]]:
    """Returns the first lines, and those from the first of ConceptNet's relations on.

    A file may be sorted by relation.
    """
    found: list[tuple[int, str]] = []
    lines = streamed_lines(path)
    for number, line in lines:
        if any(_relation_columns(line, delimiter) for delimiter in _DELIMITERS):
            return [*found, (number, line), *itertools.islice(lines, _SEARCHED_LINES)]
        if len(found) < _SEARCHED_LINES:
            found.append((number, line))
    raise UserError(f"{path} is not a graph: no row has a head, a relation of ConceptNet's such as IsA, and a tail.")


def _relation_columns(line: str, delimiter: str) -> list[int]:
    """Empty for a title, and for a phrase such as "it causes harm" in a row that has other delimiters."""
    if delimiter == " " and any(line.count(other) >= 2 for other in _DELIMITERS[:-1]):
        return []
    cells = without_trailing_blanks(_cells(line, delimiter))
    return [column for column, cell in enumerate(cells) if _relation(cell) is not None] if len(cells) >= 3 else []


def _unclear_head(path: Place, row: int) -> UserError:
    return UserError(
        f"{path}, row {row}: it is not clear which cell is the head. Give the file a header that names the columns "
        "head, relation and tail, in place of any other."
    )


def _layout(lines: Sequence[tuple[int, str]], path: Place) -> _Layout:
    """Finds the layout by where ConceptNet's relations stand, and by the header if there is one."""

    def relations(delimiter: str) -> list[tuple[int, int]]:
        """Returns the row and the column of each relation."""
        return [(number, column) for number, line in lines for column in _relation_columns(line, delimiter)]

    delimiter = max(_DELIMITERS, key=lambda delimiter: len(dict(relations(delimiter))))
    places = relations(delimiter)
    [(column, _)] = collections.Counter(n for _, n in places).most_common(1)
    first_row = min(number for number, n in places if n == column)
    rows = {number: _cells(line, delimiter) for number, line in lines if number <= first_row}
    cells = rows.pop(first_row)
    headers = [(above, found) for above in rows.values() if (found := _header_columns(above))]
    if headers:
        names, (head, tail) = headers[-1]
        if column in (head, tail) or not max(head, tail) < len(without_trailing_blanks(cells)) <= len(names):
            raise UserError(f"{path}, row {first_row}: the cells do not match the header. Name every column.")
    else:
        is_label = cells[0].strip('" ').startswith("/a/") or (cells[0].strip('" ').isdecimal() and len(cells) > 3)
        first = int(is_label)  # ConceptNet's name for the edge, or a row's number
        is_named = any(column_key(cell) in _KINDS for above in rows.values() for cell in above[column : column + 1])
        if is_named or column > first + 1 or len(cells) < first + 3:
            raise _unclear_head(path, first_row)
        head, tail = (n for n in range(first, first + 3) if n != column)
    start = first_row
    for number, above in reversed(rows.items()):  # rows of unknown relations, which are to be counted
        if len(without_trailing_blanks(above)) != len(without_trailing_blanks(cells)) or _header_columns(above):
            break
        start = number
    return _Layout(delimiter, (head, column, tail), start, first_row, len(cells), bool(headers))


def _header_columns(cells: Sequence[str]) -> tuple[int, int] | None:
    """Finds the columns of the head and the tail.

    `source` may also say where an edge came from, so any other name goes first.
    """
    keys = [column_key(cell) for cell in cells]
    heads, tails = ([n for n, key in enumerate(keys) if key in names] for names in (_HEADS, _TAILS))
    return (min(heads, key=lambda n: keys[n] == "source"), tails[0]) if heads and tails else None


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == "\t":  # ConceptNet's own file has JSON in a cell, and quotes nothing
        return line.split("\t")
    if '"' not in line:
        return line.split(None if delimiter == " " else delimiter)
    try:
        return next(csv.reader([line.strip()], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [line]


@functools.lru_cache(maxsize=1024)
def _relation(cell: str) -> int | None:
    return _NUMBERS.get(column_key(cell).strip('"').removeprefix("/r/").removesuffix("/"))


def _word(cell: str) -> str | None:
    found = _WORD.fullmatch(unicodedata.normalize("NFKC", cell).strip().strip('"'))
    return (found[1] or found[2]).lower() if found else None


def graph_fingerprint(graph: Arrays) -> str:
    return hashlib.sha256(b"".join(graph[name].tobytes() for name in sorted(graph))).hexdigest()[:16]
