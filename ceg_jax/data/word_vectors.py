"""Word vectors in GloVe's text format: on each line a word and its numbers, with spaces between."""

import gzip
import itertools
import logging
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ceg_jax import storage
from ceg_jax.data.limits import MAX_STREAM_BYTES
from ceg_jax.data.lines import require_file
from ceg_jax.data.streams import streamed_lines
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

log = logging.getLogger(__name__)

_CELL = re.compile(r"[^ \t]+")  # a word may hold other kinds of space
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")
_HEADER = re.compile(r"\s*(\d+)\s+\d+\s*")  # word2vec's and fastText's: the number of words, and their width
_OTHER_FORMATS = {
    b"\xba\x16\x4f\x2f": "in fastText's binary format",
    b"PK\x03\x04": "a zip archive",
    b"\x93NUMPY": "in NumPy's format",
    b"\x80": "a pickle, as gensim saves",
}


def read_word_vectors(name: str, width: int, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, np.ndarray]]:
    """Checks after the last row that the file is whole."""
    path = storage.locate(name)
    _require_text(path)
    lines = streamed_lines(path, errors="replace")  # word2vec cuts long words in the middle of a character
    first = next(lines, None)
    if header := _HEADER.fullmatch(first[1]) if first else None:
        first = next(lines, None)
    if first is None:
        raise UserError(f"{path} has no word vectors.")
    if (found := len(_CELL.findall(first[1])) - 1) != width:
        raise UserError(
            f"{path}, row {first[0]}: the word is followed by {found} values, and model.word_width is {width}. "
            "Each line must be a word and that many numbers, with spaces between."
        )
    rows, unreadable = 0, []
    for number, line in itertools.chain([first], lines):
        rows, word = rows + 1, next(_CELL.finditer(line))[0]
        if "\ufffd" in word:
            unreadable.append(number)
        elif is_wanted(word):
            cells = _CELL.findall(line)[1:]
            if len(cells) <= width or _NUMBER.fullmatch(cells[0]):  # a few of GloVe's own words have spaces
                yield word, _vector(cells, width, f"{path}, row {number}: {word!r}")
    if header and rows != int(header[1]):
        raise UserError(
            f"{path} promises {int(header[1]):,} words in its first line, and holds {rows:,}. Fetch it again, or "
            "correct that line if you changed the file."
        )
    if len(_CELL.findall(line)) <= width:
        raise UserError(f"{path} is cut short: row {number}, its last, has fewer than {width} numbers.")
    if unreadable:
        log.info(
            "%s: %d words are not UTF-8 and are passed over, such as row %d.", path, len(unreadable), unreadable[0]
        )


def _vector(cells: list[str], width: int, origin: str) -> np.ndarray:
    vector = np.array(cells if all(map(_NUMBER.fullmatch, cells)) else [], np.float32)
    if len(vector) != width or not np.isfinite(vector).all():
        raise UserError(f"{origin} is not followed by {width} finite numbers.")
    return vector


def _require_text(path: Place) -> None:
    require_file(path, MAX_STREAM_BYTES)
    start = b""
    with suppress(OSError, EOFError, zlib.error), path.open("rb") as raw:  # reading the lines reports these
        file: Any = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
        start = file.read(4096)
    kind = next((kind for mark, kind in _OTHER_FORMATS.items() if start.startswith(mark)), None)
    # As text, the first word's numbers would fill at least two characters each.
    opening = re.match(rb"\d+ (\d{1,5})\s*\n\S+[ \t](.*)", start, re.DOTALL)
    if opening and re.search(rb"[^ -~\s]", opening[2][: 2 * int(opening[1])]):
        kind = "in word2vec's binary format"
    if kind:
        raise UserError(f"{path} is {kind}, and the text format is needed: on each line a word and its numbers.")
