"""GLUCOSE's conventions: ten columns of statements, and a story as running text with one sentence selected."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache

from ceg_jax.data import limits
from ceg_jax.data.records import KnowledgeRow, Statement
from ceg_jax.data.relations import PAPER_RELATIONS
from ceg_jax.data.sentences import split_sentences, text_key
from ceg_jax.data.story_fields import checked_sentences
from ceg_jax.data.tables import Row, whole_number
from ceg_jax.errors import UserError

STATEMENT_COLUMNS = {dimension: f"{dimension}_specificNL" for dimension in range(1, 11)}
COLUMNS = ("story", "selected_sentence", *STATEMENT_COLUMNS.values())
SEPARATOR = "****"  # between a story's sentences in some releases, and between the test key's references
UNEVEN = "Rows kept although the story does not split into five sentences"  # GLUCOSE's own file has some

_LAST_CAUSE = 5
_STORY_SENTENCES = 5
_CONNECTIVE = re.compile(r">\s*(?:Causes\s*/\s*Enables|Causes|Enables|Motivates|Results\s+in)\s*>", re.IGNORECASE)
_split_story = lru_cache(maxsize=8192)(split_sentences)  # a story comes back in about a dozen rows


class Oddities:
    """Counts what was unusual in a file, and keeps the first place of each kind."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, kind: str, origin: str) -> None:
        self._counts[kind] += 1
        self._first.setdefault(kind, origin)

    def report(self) -> list[str]:
        return [f"{kind}: {count:,} (first at {self._first[kind]})." for kind, count in self._counts.items()]


def is_blank(cell: str) -> bool:
    return cell.lower() in ("", "escaped")


def event_half(statement: str, dimension: int) -> str | None:
    """The cause or effect in `A >Connective> B`, whose other half restates the sentence. None if it is malformed."""
    halves = _CONNECTIVE.split(statement)
    if len(halves) != 2:
        return None
    return " ".join(halves[dimension > _LAST_CAUSE].split()) or None


def glucose_rows(rows: Iterable[Row], oddities: Oddities) -> Iterator[KnowledgeRow]:
    for row in rows:
        if any(SEPARATOR in row[column] for column in STATEMENT_COLUMNS.values()):
            raise UserError(f"{row.origin}: this is GLUCOSE's test key, which is for scoring. Use its training data.")
        located = _locate(row)
        if located is None:
            oddities.add("Rows left out because the selected sentence is not in the story", row.origin)
            continue
        story, sentence = located
        if len(story) != _STORY_SENTENCES:
            oddities.add(UNEVEN, row.origin)
        yield KnowledgeRow(story, sentence, tuple(_statements(row, oddities)), row.origin)


def checked_whole_story(sentences: tuple[str, ...], origin: str) -> tuple[str, ...]:
    limits.check_context_size(len(sentences) - 1, origin)
    return checked_sentences(sentences, origin)


def _statements(row: Row, oddities: Oddities) -> Iterator[Statement]:
    for dimension, column in STATEMENT_COLUMNS.items():
        cell = row[column]
        if is_blank(cell):
            continue
        if event := event_half(cell, dimension):
            limits.check_length(event, limits.MAX_EVENT_CHARACTERS, f"the event in {column}", row.origin)
            yield Statement(PAPER_RELATIONS[dimension - 1].name, event)
        else:
            oddities.add("Statements left out because they lack an event or a single >Connective>", row.origin)


def _locate(row: Row) -> tuple[tuple[str, ...], int] | None:
    """The story's sentences and the selected one's place. Its text decides; the stated index only breaks a tie."""
    text, selected = row["story"], row["selected_sentence"]
    if not text or not selected:
        raise UserError(f"{row.origin}: {'selected_sentence' if text else 'story'} is empty.")
    limits.check_length(text, limits.MAX_STORY_CHARACTERS, "the story", row.origin)
    story = checked_whole_story(tuple(text.split(SEPARATOR)) if SEPARATOR in text else _split_story(text), row.origin)
    places = [place for place, sentence in enumerate(story) if sentence == selected]
    places = places or [place for place, sentence in enumerate(story) if text_key([sentence]) == text_key([selected])]
    if len(places) > 1 and "selected_sentence_index" in row:
        stated = whole_number(row, "selected_sentence_index")
        places.sort(key=lambda place: abs(place - stated))
    if places:
        return story, places[0]
    # Where a full stop is missing, the selected sentence still shows where its own ends are.
    before, found, after = text.replace(SEPARATOR, " ").partition(selected)
    if not found:
        return None
    earlier = split_sentences(before)
    return checked_whole_story((*earlier, selected, *split_sentences(after)), row.origin), len(earlier)
