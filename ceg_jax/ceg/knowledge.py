"""The teacher's training data: GLUCOSE's statements about a story's sentences, or JSON Lines of the same kind."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from ceg_jax.ceg.relations import PAPER_RELATIONS
from ceg_jax.data import limits
from ceg_jax.data.formats import Format, identify
from ceg_jax.data.hub import hub_parts, parquet_parts
from ceg_jax.data.json_lines import read_records
from ceg_jax.data.lines import tidy
from ceg_jax.data.records import Relation, Story
from ceg_jax.data.sentences import split_sentences, text_key
from ceg_jax.data.splits import HeldOut
from ceg_jax.data.stories import SAMPLE_FOLDER
from ceg_jax.data.story_fields import checked_sentences
from ceg_jax.data.tables import Row, read_table, require_columns, whole_number
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

logger = logging.getLogger(__name__)

SAMPLE_KNOWLEDGE = SAMPLE_FOLDER / "knowledge.jsonl"
STATEMENT_COLUMNS = {dimension: f"{dimension}_specificNL" for dimension in range(1, 11)}
COLUMNS = ("story", "selected_sentence", *STATEMENT_COLUMNS.values())
SEPARATOR = "****"  # between a story's sentences in some releases, and between the test key's references
UNEVEN = "Rows kept although the story does not split into five sentences"  # GLUCOSE's own file has some

_LAST_CAUSE = 5
_STORY_SENTENCES = 5
_CONNECTIVE = re.compile(r">\s*(?:Causes\s*/\s*Enables|Causes|Enables|Motivates|Results\s+in)\s*>", re.IGNORECASE)
_split_story = lru_cache(maxsize=8192)(split_sentences)  # a story comes back in about a dozen rows


@dataclass(frozen=True, slots=True)
class Statement:
    relation: str  # a Relation's name
    event: str


@dataclass(frozen=True, slots=True)
class KnowledgeRow:
    """One example for the teacher: a whole story, one of its sentences, and what is stated about that sentence."""

    story: tuple[str, ...]
    sentence: int
    statements: tuple[Statement, ...]
    origin: str = field(default="the knowledge", compare=False)

    @property
    def as_story(self) -> Story:
        ending = self.story[-1] if len(self.story) > 1 else None
        return Story(self.story[:-1] or self.story, ending, origin=self.origin)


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


def read_knowledge(source: str, relations: Sequence[Relation]) -> list[KnowledgeRow]:
    """Reads GLUCOSE's columns (CSV, Parquet or hub), JSON Lines or "sample", and logs whatever it leaves out."""
    names = [relation.name for relation in relations]
    oddities = Oddities()
    rows = []
    for row in _rows(str(SAMPLE_KNOWLEDGE) if source == "sample" else source, names, oddities):
        for statement in row.statements:
            if statement.relation not in names:
                oddities.add("Statements left out because their relation is not in model.relations", row.origin)
        if statements := tuple(statement for statement in row.statements if statement.relation in names):
            rows.append(replace(row, statements=statements))
        else:
            oddities.add("Rows left out because they have no usable statement", row.origin)
    if not rows:
        raise UserError(" ".join([f"{source} holds no statements for {', '.join(names)}.", *oddities.report()]))
    for line in oddities.report():
        logger.log(logging.INFO if line.startswith(UNEVEN) else logging.WARNING, line)
    taught = {statement.relation for row in rows for statement in row.statements}
    if untaught := [name for name in names if name not in taught]:
        logger.warning(f"{source} has no statements for {', '.join(untaught)}, so the teacher will not learn those.")
    return rows


def without_stories(rows: Sequence[KnowledgeRow], stories: Iterable[Story]) -> tuple[list[KnowledgeRow], int]:
    """Leaves out the rows about any of `stories`. Returns the rest, and how many distinct stories were left out."""
    matches = list(map(HeldOut(stories).match, (row.as_story for row in rows)))
    return [row for row, match in zip(rows, matches, strict=True) if not match], len(set(filter(None, matches)))


def _rows(source: str, names: Sequence[str], oddities: Oddities) -> Iterator[KnowledgeRow]:
    path, format = identify(source)
    if format in (Format.HUB, Format.PARQUET):
        parts = hub_parts(source) if format is Format.HUB else parquet_parts(path)
        # A data set's dev and test splits are there to score a teacher, not to train it.
        training = [part for part in parts if part.split == "train"] or parts
        if len(training) < len(parts):
            logger.info(f"Reading only the train split of {source}.")
        for part in training:
            require_columns(part.columns, COLUMNS, part.name)
            yield from glucose_rows(part.rows(), oddities)
    elif format is Format.JSON_LINES:
        yield from _grouped_statements(path, names)
    else:
        yield from glucose_rows(read_table(path, COLUMNS), oddities)


def _grouped_statements(path: Place, names: Sequence[str]) -> Iterator[KnowledgeRow]:
    # The paper's names are never typos: one file can then serve runs with fewer relations.
    known = {*names, *(relation.name for relation in PAPER_RELATIONS)}
    groups: dict[tuple[tuple[str, ...], int], tuple[str, list[Statement]]] = {}
    for record in read_records(path):
        origin = record.origin
        story = checked_whole_story(record.texts("story"), origin)
        sentence, relation = record.integer("sentence"), tidy(record.text("relation"))
        event = " ".join(record.text("event").split())
        if not 0 <= sentence < len(story):
            raise UserError(f"{origin}: sentence is {sentence}, but this story's run from 0 to {len(story) - 1}.")
        if relation not in known:
            raise UserError(f"{origin}: unknown relation {relation[:80]!r}. The relations are: {', '.join(names)}.")
        if not event:
            raise UserError(f"{origin}: the event is empty.")
        limits.check_length(event, limits.MAX_EVENT_CHARACTERS, "the event", origin)
        groups.setdefault((story, sentence), (origin, []))[1].append(Statement(relation, event))
    for (story, sentence), (origin, statements) in groups.items():
        yield KnowledgeRow(story, sentence, tuple(statements), origin)


def is_blank(cell: str) -> bool:
    return cell.lower() in ("", "escaped")


def event_half(statement: str, dimension: int) -> str | None:
    """Returns the cause or effect in `A >Connective> B`, whose other half restates the sentence.

    None if it is malformed.
    """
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
    """Returns the story's sentences and the selected one's place.

    Its text decides; the stated index only breaks a tie.
    """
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
