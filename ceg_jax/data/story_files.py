"""The stories in each format: a table, the release's JSON Lines, GRF's two files and plain text."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ceg_jax.data import limits
from ceg_jax.data.json_lines import is_json_lines, read_records
from ceg_jax.data.lines import filled_lines, tidy
from ceg_jax.data.records import Story
from ceg_jax.data.sentences import split_sentences
from ceg_jax.data.tables import (
    DELIMITERS,
    TABLE_SUFFIXES,
    Row,
    has_columns,
    read_cells,
    read_table,
    without_trailing_blanks,
)
from ceg_jax.errors import UserError

_OFFICIAL_SENTENCES = 5
_GRF_START = re.compile(rf'"?\d+"? *([{DELIMITERS}])')


class _OneSentenceError(UserError):
    """Running text in which no ending can be told from the context."""


def read_story_file(path: Path, with_endings: bool) -> Iterator[Story]:
    if is_json_lines(path):
        return _release_stories(path, with_endings)
    named_as_table = path.suffix.lower() in TABLE_SUFFIXES
    first_line, _ = next(filled_lines(path), ("", ""))
    # A spreadsheet saves TSV as .txt, but "They call, text, and write." is a story and no header.
    starts_with_prose = not named_as_table and re.search(r"[.!?]", first_line)
    for column in ("sentence1",) if starts_with_prose else ("sentence1", "text"):
        if has_columns(path, [column]):
            return table_stories(read_table(path, [column]), with_endings)
    if named_as_table:
        raise UserError(
            f"{path} has no header with the columns sentence1 to sentence5, or with a column named text. "
            "If it is GRF's source.csv, name its folder. If it is a story a line, rename it to end in .txt."
        )
    return (text_story(line, origin, with_endings) for line, origin in filled_lines(path))


def table_stories(rows: Iterable[Row], with_endings: bool, unsplit: list[str] | None = None) -> Iterator[Story]:
    """Given `unsplit`, a text of one sentence is not refused: it is left out, and its origin is added to that list."""
    columns = None
    for row in rows:
        if "sentence1" in row:
            context, ending = columns = columns or _story_columns(row, with_endings)
            sentences = [row[name] for name in context]
            yield checked_story(sentences, row[ending] if ending else None, row.origin, with_endings)
        elif "ending" in row:
            # The text may be the context alone, or the whole story.
            story = text_story(row["text"].removesuffix(row["ending"]), row.origin, with_endings=False)
            yield checked_story(story.context, row["ending"], row.origin, with_endings)
        elif with_endings and "target" in row:
            raise UserError(f"{row.origin}: if the column target holds the endings, name it ending. If not, remove it.")
        else:
            try:
                yield text_story(row["text"], row.origin, with_endings)
            except _OneSentenceError:
                if unsplit is None:
                    raise
                unsplit.append(row.origin)


def text_story(text: str, origin: str, with_endings: bool) -> Story:
    limits.check_length(text, limits.MAX_STORY_CHARACTERS, "the story", origin)
    sentences = split_sentences(tidy(text))
    if not with_endings or not sentences:
        return checked_story(sentences, None, origin, with_endings)
    if len(sentences) == 1:
        raise _OneSentenceError(
            f"{origin}: found one sentence, and a story needs a context and an ending. Put each whole story on one "
            "line, with a full stop and a space between its sentences."
        )
    return checked_story(sentences[:-1], sentences[-1], origin, with_endings)


def grf_stories(folder: Path, with_endings: bool) -> Iterator[Story]:
    source, target = folder / "source.csv", folder / "target.csv"
    if not with_endings and not target.exists():
        yield from (checked_story(context, None, origin, False) for _, context, origin in _indexed_rows(source))
        return
    for left, right in itertools.zip_longest(_indexed_rows(source), _indexed_rows(target, width=1)):
        if left is None:
            raise UserError(f"{right[2]}: this ending has no story, because {source} is shorter.")
        if right is None:
            raise UserError(f"{left[2]}: this story has no ending, because {target} is shorter.")
        (index, context, origin), (ending_index, (ending,), ending_origin) = left, right
        if index != ending_index:
            raise UserError(f"{ending_origin}: the index is {ending_index}, but its story's is {index} ({origin}).")
        yield checked_story(context, ending, origin, with_endings)


def release_line(story: Story) -> str:
    """The story as one line of the release's layout, without a line end."""
    fields = {"story": story.context, "target": story.ending, "origin_sentence": story.events}
    return json.dumps({key: value for key, value in fields.items() if value is not None})


def checked_story(
    context: Sequence[str], ending: str | None, origin: str, with_endings: bool, events: tuple[str, ...] | None = None
) -> Story:
    limits.check_context_size(len(context), origin)
    ending = tidy(ending or "")
    sentences = checked_sentences(context, origin)
    if with_endings and not ending:
        raise UserError(f"{origin}: the ending is empty.")
    limits.check_length(ending, limits.MAX_SENTENCE_CHARACTERS, "the ending", origin)
    if events:
        limits.check_length(max(events, key=len), limits.MAX_EVENT_CHARACTERS, "an event", origin)
    return Story(sentences, ending or None, events, origin)


def checked_sentences(sentences: Sequence[str], origin: str) -> tuple[str, ...]:
    tidied = tuple(map(tidy, sentences))
    if not tidied:
        raise UserError(f"{origin}: the story is empty.")
    if "" in tidied:
        raise UserError(f"{origin}: sentence {tidied.index('') + 1} is empty.")
    limits.check_length(max(tidied, key=len), limits.MAX_SENTENCE_CHARACTERS, "a sentence", origin)
    return tidied


def _release_stories(path: Path, with_endings: bool) -> Iterator[Story]:
    for record in read_records(path):
        context = record.texts("story")
        ending = record.text("target") if with_endings or "target" in record else None
        # Events stay exactly as the teacher wrote them, even when empty.
        events = record.texts("origin_sentence") if "origin_sentence" in record else None
        yield checked_story(context, ending, record.origin, with_endings, events)


def _story_columns(row: Row, with_endings: bool) -> tuple[list[str], str | None]:
    """The context's columns and the ending's."""
    count = sum(bool(re.fullmatch(r"sentence\d+", name)) for name in row.columns)
    sentences = [f"sentence{number}" for number in range(1, count + 1)]
    if "ending" in row:
        return sentences, "ending"
    if count >= _OFFICIAL_SENTENCES:
        return sentences[:-1], sentences[-1]
    if with_endings:  # taking the last column would train on sentence 4 when sentence5 is misspelt
        raise UserError(f"{row.origin}: there is no column for the ending. Name it sentence5 or ending.")
    return sentences, None


def _indexed_rows(path: Path, width: int | None = None) -> Iterator[tuple[int, list[str], str]]:
    """The index, sentences and origin of each row. With no header to go by, the first row sets the width."""
    lines = ((line, origin) for line, origin in filled_lines(path) if line.strip(f'{DELIMITERS}" '))
    first, origin = next(lines, ("", ""))
    if not first:
        return
    start = _GRF_START.match(first)
    if not start:
        raise UserError(f"{origin}: GRF's files have no header, and each row is an index and then sentences.")
    for number, cells in read_cells(path, start[1]):
        origin = f"{path}, row {number}"
        index, *sentences = without_trailing_blanks(cells)
        width = width or len(sentences)
        if not re.fullmatch(r"\d{1,18}", index.strip()):
            raise UserError(f"{origin}: the row must start with an index, not {index[:40]!r}.")
        if len(sentences) != width:
            cause = "is short, or its last sentence empty" if len(sentences) < width else "may lack quotes"
            raise UserError(f"{origin}: found {len(sentences)} sentences and expected {width}. The row {cause}.")
        yield int(index), sentences, origin
