"""The teacher's training data, and the filter that keeps dev and test stories out of it."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ceg_jax.data import glucose, limits
from ceg_jax.data.formats import Format, identify
from ceg_jax.data.hub import hub_parts, parquet_parts
from ceg_jax.data.json_lines import read_records
from ceg_jax.data.lines import tidy
from ceg_jax.data.records import KnowledgeRow, Relation, Statement, Story
from ceg_jax.data.relations import PAPER_RELATIONS
from ceg_jax.data.splits import HeldOut
from ceg_jax.data.stories import SAMPLE_FOLDER
from ceg_jax.data.tables import read_table, require_columns
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

logger = logging.getLogger(__name__)

SAMPLE_KNOWLEDGE = SAMPLE_FOLDER / "knowledge.jsonl"


def read_knowledge(source: str, relations: Sequence[Relation]) -> list[KnowledgeRow]:
    """Reads GLUCOSE's columns (CSV, Parquet or hub), JSON Lines or "sample", and logs whatever it leaves out."""
    names = [relation.name for relation in relations]
    oddities = glucose.Oddities()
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
        logger.log(logging.INFO if line.startswith(glucose.UNEVEN) else logging.WARNING, line)
    taught = {statement.relation for row in rows for statement in row.statements}
    if untaught := [name for name in names if name not in taught]:
        logger.warning(f"{source} has no statements for {', '.join(untaught)}, so the teacher will not learn those.")
    return rows


def without_stories(rows: Sequence[KnowledgeRow], stories: Iterable[Story]) -> tuple[list[KnowledgeRow], int]:
    """Leaves out the rows about any of `stories`. Returns the rest, and how many distinct stories were left out."""
    matches = list(map(HeldOut(stories).match, (row.as_story for row in rows)))
    return [row for row, match in zip(rows, matches, strict=True) if not match], len(set(filter(None, matches)))


def _rows(source: str, names: Sequence[str], oddities: glucose.Oddities) -> Iterator[KnowledgeRow]:
    path, format = identify(source)
    if format in (Format.HUB, Format.PARQUET):
        parts = hub_parts(source) if format is Format.HUB else parquet_parts(path)
        # A data set's dev and test splits are there to score a teacher, not to train it.
        training = [part for part in parts if part.split == "train"] or parts
        if len(training) < len(parts):
            logger.info(f"Reading only the train split of {source}.")
        for part in training:
            require_columns(part.columns, glucose.COLUMNS, part.name)
            yield from glucose.glucose_rows(part.rows(), oddities)
    elif format is Format.JSON_LINES:
        yield from _grouped_statements(path, names)
    else:
        yield from glucose.glucose_rows(read_table(path, glucose.COLUMNS), oddities)


def _grouped_statements(path: Place, names: Sequence[str]) -> Iterator[KnowledgeRow]:
    # The paper's names are never typos: one file can then serve runs with fewer relations.
    known = {*names, *(relation.name for relation in PAPER_RELATIONS)}
    groups: dict[tuple[tuple[str, ...], int], tuple[str, list[Statement]]] = {}
    for record in read_records(path):
        origin = record.origin
        story = glucose.checked_whole_story(record.texts("story"), origin)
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
