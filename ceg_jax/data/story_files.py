"""The stories in a file of a known format, or in a pair of files: contexts in one, endings in the other."""

import difflib
import functools
import itertools
import json
import logging
import re
from collections.abc import Iterator

from ceg_jax.data.formats import STORY_COLUMNS, Format, endings_file
from ceg_jax.data.json_lines import Record, read_records
from ceg_jax.data.labels import PAPER_NAMES
from ceg_jax.data.lines import filled_lines, read_lines
from ceg_jax.data.misreads import refuse_habits
from ceg_jax.data.records import Story
from ceg_jax.data.running_text import plain_stories, whole_story
from ceg_jax.data.splits import Fields, row_fields
from ceg_jax.data.story_fields import checked_story
from ceg_jax.data.story_tables import table_stories
from ceg_jax.data.tables import DELIMITERS, header_names, read_cells, read_table, without_trailing_blanks
from ceg_jax.errors import UserError
from ceg_jax.storage import Place
from ceg_jax.storage.run_folder import relations_of_run

log = logging.getLogger(__name__)

_GRF_START = re.compile(rf'"?\d+"? *([{DELIMITERS}])')


def file_stories(path: Place, format: Format, with_endings: bool, *, predicted: bool = False) -> list[Story]:
    match format:
        case Format.JSON_LINES:
            return list(_release_stories(path, with_endings, predicted))
        case Format.TABLE:
            return table_stories(read_table(path, [_story_column(path)]), with_endings)
        case Format.PAIR:
            stories = list(_paired_stories(path, with_endings))
            refuse_habits(stories)
            return stories
    return plain_stories(path, with_endings)


def rows_of(path: Place, format: Format) -> Iterator[Fields]:
    """Every field of each row, where the format names them."""
    if format is Format.TABLE:
        yield from map(row_fields, read_table(path, [_story_column(path)]))
    elif format is Format.JSON_LINES:
        yield from ((record.origin, record.fields) for record in read_records(path))


def grf_stories(folder: Place, with_endings: bool) -> Iterator[Story]:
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
    """Returns the story as one line of the release's layout, without a line end."""
    fields = {
        "story": story.context,
        "target": story.ending,
        "origin_sentence": story.events,
        "relations": story.relations,
    }
    return json.dumps({key: value for key, value in fields.items() if value is not None})


def _release_stories(path: Place, with_endings: bool, predicted: bool) -> Iterator[Story]:
    shared, of_run = functools.cache(tuple), functools.cache(relations_of_run)  # one tuple of names for all stories
    unread = False
    for record in read_records(path):
        context = record.texts("story")
        _refuse_misspelt_keys(record, len(context))
        ending = record.text("target") if with_endings or "target" in record else None
        key = "events" if predicted and record.fields.get("events") else "origin_sentence"
        if key not in record:
            if record.fields.get("events") and not unread:
                unread = True
                log.warning('%s: "events" is read only with --events=given or shuffled.', record.origin)
            yield checked_story(context, ending, record.origin, with_endings)
            continue
        relations = shared(record.texts("relations")) if "relations" in record else of_run(path.parent, PAPER_NAMES)
        # Events stay exactly as they were written, even when empty.
        yield checked_story(context, ending, record.origin, with_endings, record.texts_or_nulls(key), relations)


def _refuse_misspelt_keys(record: Record, sentences: int) -> None:
    """A key that may be left out would otherwise count as left out."""
    events = record.fields.get("origin_sentence") or record.fields.get("events")
    for key, value in record.fields.items():
        if key in ("story", "origin_sentence", "events", "relations") or not (isinstance(value, list) and value):
            continue
        if isinstance(events, list):
            meant, fits = "relations", len(value) * sentences == len(events)
            is_meant = fits and (_is_like(key, meant) or all(name in PAPER_NAMES for name in value))
        else:
            meant = "origin_sentence"
            is_meant = len(value) > sentences and _is_like(key, meant)
        if is_meant and meant not in record.fields:
            raise UserError(f'{record.origin}: the key {key[:40]!r} is not read. Name it "{meant}", or remove it.')


@functools.lru_cache(maxsize=256)
def _is_like(key: str, name: str) -> bool:
    return key.lower().startswith(name[:3]) or bool(difflib.get_close_matches(key[:40].lower(), [name], 1, 0.75))


def _story_column(path: Place) -> str:
    for column in STORY_COLUMNS:
        if header_names(path, [column]):
            return column
    first, origin = next(filled_lines(path), ("", f"{path}, row 1"))
    raise UserError(
        f"{path} has no header with the columns sentence1 to sentence5, or with a column named text (and ending, if "
        f"the endings stand apart). {origin} is {first[:80]!r}. Add or rename the header. "
        "If this is GRF's source.csv, name its folder instead."
    )


def _paired_stories(path: Place, with_endings: bool) -> Iterator[Story]:
    partner = endings_file(path)
    if with_endings and not partner.exists():
        raise UserError(f"{path} holds only contexts, and their endings are missing: there is no {partner}.")
    contexts, endings = _filled_rows(path), _filled_rows(partner) if partner.exists() else {}
    # Blank lines in only one of the files cannot have shifted an ending, if the counts agree.
    if len(contexts) == len(endings) and any(max(rows, default=0) == len(rows) for rows in (contexts, endings)):
        rows = dict(zip(contexts, endings, strict=True))
    else:
        rows = {row: row for row in contexts}
        if strays := endings.keys() - contexts.keys():
            raise UserError(f"{partner}, row {min(strays)}: this ending has no story in the same row of {path}.")
    for row, context in contexts.items():
        ending, origin = endings.get(rows[row], ""), f"{path}, row {row}"
        if with_endings and not ending:
            raise UserError(f"{origin}: this story has no ending in the same row of {partner}.")
        if "\t" in ending:
            raise UserError(f"{partner}, row {rows[row]}: a tab divides the line into fields. Keep only the ending.")
        yield checked_story(whole_story(context, origin).context, ending, origin, with_endings)


def _filled_rows(path: Place) -> dict[int, str]:
    return {row: line.strip() for row, line in enumerate(read_lines(path), start=1) if line.strip()}


def _indexed_rows(path: Place, width: int | None = None) -> Iterator[tuple[int, list[str], str]]:
    """Yields the index, sentences and origin of each row. With no header to go by, the first row sets the width."""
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
