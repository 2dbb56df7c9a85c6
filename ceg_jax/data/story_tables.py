"""The stories in a table's rows: which columns hold them, and whether another column should have."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence

from ceg_jax.data import cloze
from ceg_jax.data.misreads import USUAL_CONTEXT, commonest_length, refuse_habits
from ceg_jax.data.records import Story
from ceg_jax.data.running_text import whole_story, with_last_as_ending
from ceg_jax.data.sentences import ends_with_stop, text_key
from ceg_jax.data.story_fields import checked_story
from ceg_jax.data.tables import Row, column_key
from ceg_jax.errors import UserError

logger = logging.getLogger(__name__)

_ROWS_INSPECTED = 100


def table_stories(rows: Iterable[Row], with_endings: bool, *, editable: bool = True) -> list[Story]:
    """A user cannot mend a hub data set, so where it is not `editable`, texts of one sentence are left out."""
    rows = iter(rows)
    head = list(itertools.islice(rows, _ROWS_INSPECTED))
    if not head:
        return []
    rows = itertools.chain(head, rows)
    if "sentence1" in head[0]:
        context, ending = _sentence_columns(head[0], with_endings)
        used = [*context, ending]
        stories = [_story(row, [row[name] for name in context], ending, with_endings) for row in rows]
    elif cloze.CONTEXT[0] in head[0]:
        used, stories = [*cloze.CONTEXT, *cloze.ENDINGS], [cloze.cloze_story(row, with_endings) for row in rows]
    else:
        ending = "ending" if "ending" in head[0] else ""
        used = ["text", ending]
        stories = [_story(row, _sentences_of_text(row, ending), ending, with_endings) for row in rows]
        if editable:
            refuse_habits(stories)
    lacks_endings = with_endings and stories[0].ending is None
    _check_unused(head, stories, used, lacks_endings, editable)
    return _with_last_as_endings(stories, editable) if lacks_endings else stories


def _story(row: Row, context: Sequence[str], ending: str, with_endings: bool) -> Story:
    return checked_story(context, row[ending] if ending else None, row.origin, with_endings and bool(ending))


def _sentences_of_text(row: Row, ending: str) -> Sequence[str]:
    text = row["text"].strip()
    before = text.removesuffix(row[ending].strip()) if ending else text
    return whole_story(before if before[-1:].isspace() else text, row.origin).context


def _sentence_columns(row: Row, with_endings: bool) -> tuple[list[str], str]:
    """Returns the context's columns, and the ending's if there is one."""
    count = sum(bool(re.fullmatch(r"sentence\d+", name)) for name in row.columns)
    sentences = [f"sentence{number}" for number in range(1, count + 1)]
    if "ending" in row:
        return sentences, "ending"
    if count > USUAL_CONTEXT:
        return sentences[:-1], sentences[-1]
    if with_endings:  # taking the last column would train on sentence 4 when sentence5 is misspelt
        raise UserError(f"{row.origin}: there is no column for the ending. Name it sentence5 or ending.")
    return sentences, ""


def _with_last_as_endings(stories: Sequence[Story], editable: bool) -> list[Story]:
    # ROCStories has stories without a single full stop.
    if not editable and (unsplit := [story.origin for story in stories if len(story.context) == 1]):
        logger.warning(f"Stories left out because they are one sentence: {len(unsplit):,} (first at {unsplit[0]}).")
    return [with_last_as_ending(story) for story in stories if editable or len(story.context) > 1]


def _check_unused(
    head: Sequence[Row], stories: Sequence[Story], used: Sequence[str], lacks_endings: bool, editable: bool
) -> None:
    for name, row, cell in _unused_text(head, stories, set(map(column_key, used))):
        start = f"{row.origin}: the column {name[:40]!r} holds text ({cell[:60]!r}) and is not read."
        is_whole = commonest_length(stories) > USUAL_CONTEXT
        if lacks_endings and (_named_as_ending(name) or (editable and not is_whole)):
            raise UserError(f"{start} If it holds the endings, name it ending. If not, remove it.")
        logger.warning(f"{start} The stories are from: {', '.join(filter(None, used))}.")


def _unused_text(head: Sequence[Row], stories: Sequence[Story], used: set[str]) -> Iterator[tuple[str, Row, str]]:
    """Yields the other columns that mostly hold sentences which the stories lack, each with the first of them."""
    keys = [text_key([*story.context, story.ending or ""]) for story in stories[: len(head)]]
    for name, position in head[0].columns.items():
        if name in used or "title" in name:
            continue
        found = []
        for row, story in zip(head, keys, strict=True):
            cell = (row.cells[position] or "").strip()
            words, key = len(cell.split()), text_key([cell])
            is_text = words > 4 or (words > 1 and ends_with_stop(cell)) or (_named_as_ending(name) and words)
            if is_text and key not in story and story not in key:
                found.append((name, row, cell))
        if 2 * len(found) > len(head):
            yield found[0]


def _named_as_ending(name: str) -> bool:
    return bool(re.fullmatch(r"(?:gold|true|right)?(?:endings?|targets?)", name))
