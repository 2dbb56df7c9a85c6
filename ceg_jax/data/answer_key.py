"""GLUCOSE's test key, which scores a teacher's events against several references."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from ceg_jax.data import glucose
from ceg_jax.data.glucose import SEPARATOR
from ceg_jax.data.relations import PAPER_RELATIONS
from ceg_jax.data.sentences import text_key
from ceg_jax.data.tables import Row, read_table
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class KeyItem:
    story: tuple[str, ...]  # with its ending
    sentence: int
    relation: str
    dimension: int  # 1 to 10
    references: tuple[str, ...]
    origin: str = field(default="the answer key", compare=False)


def read_answer_key(path: Place) -> list[KeyItem]:
    """One item for each filled dimension of each row. Nothing is skipped, since that would change the score."""
    items = [item for row in read_table(path, glucose.COLUMNS) for item in _items(row)]
    if not items:
        raise UserError(f"{path} holds no statements.")
    if all(len(item.references) == 1 for item in items):
        logger.warning(f"{path} has one reference an item, and GLUCOSE's test key has three. Is it the training data?")
    return items


def _items(row: Row) -> Iterator[KeyItem]:
    if SEPARATOR not in row["story"]:
        raise UserError(f"{row.origin}: the story has no {SEPARATOR} between sentences, as GLUCOSE's test key has.")
    story = glucose.checked_whole_story(tuple(row["story"].split(SEPARATOR)), row.origin)
    keys, selected = [text_key([sentence]) for sentence in story], text_key([row["selected_sentence"]])
    if selected not in keys:
        raise UserError(f"{row.origin}: selected_sentence is not one of the story's sentences.")
    for dimension, column in glucose.STATEMENT_COLUMNS.items():
        statements = [part for part in row[column].split(SEPARATOR) if not glucose.is_blank(part.strip())]
        references = tuple(filter(None, (glucose.event_half(statement, dimension) for statement in statements)))
        if len(references) < len(statements):
            raise UserError(f"{row.origin}: a reference in {column} is not of the form A >Connective> B.")
        if references:
            relation = PAPER_RELATIONS[dimension - 1].name
            yield KeyItem(story, keys.index(selected), relation, dimension, references, row.origin)
