"""Word vectors in GloVe's text format: on each line a word and its numbers, with spaces between."""

import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

from ceg_jax import storage
from ceg_jax.data.streams import streamed_lines
from ceg_jax.errors import UserError

_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")


def read_word_vectors(name: str, width: int, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, np.ndarray]]:
    path = storage.locate(name)
    lines = itertools.dropwhile(_is_header, streamed_lines(path))
    first = next(lines, None)
    if first is None:
        raise UserError(f"{path} has no word vectors.")
    if (found := len(first[1].split()) - 1) != width:
        raise UserError(
            f"{path}, row {first[0]}: the word is followed by {found} values, and model.word_width is {width}. "
            "Each line must be a word and that many numbers, with spaces between."
        )
    for number, line in itertools.chain([first], lines):
        if not is_wanted(line.split(None, 1)[0]):
            continue
        word, *cells = line.split()
        if len(cells) > width and not _NUMBER.fullmatch(cells[0]):  # a few of GloVe's own words have spaces
            continue
        vector = np.array(cells if all(map(_NUMBER.fullmatch, cells)) else [], np.float32)
        if len(vector) != width or not np.isfinite(vector).all():
            raise UserError(f"{path}, row {number}: {word!r} is not followed by {width} finite numbers.")
        yield word, vector


def _is_header(line: tuple[int, str]) -> bool:
    """word2vec's and fastText's files open with the number of words and their width."""
    cells = line[1].split()
    return line[0] == 1 and len(cells) == 2 and all(map(str.isdecimal, cells))
