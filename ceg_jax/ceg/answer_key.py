"""GLUCOSE's test key, and the sacreBLEU of a model's events against its references."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from sacrebleu.metrics import BLEU

from ceg_jax.ceg.examples import Preprocessor, Question, Text
from ceg_jax.ceg.knowledge import COLUMNS, SEPARATOR, STATEMENT_COLUMNS, checked_whole_story, event_half, is_blank
from ceg_jax.ceg.relations import PAPER_RELATIONS
from ceg_jax.data.sentences import text_key
from ceg_jax.data.tables import Row, read_table
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

logger = logging.getLogger(__name__)
NOT_COMPARABLE = (
    "These figures are not comparable with GLUCOSE's published ones. They score the event half of each statement, "
    "where the key has one. GLUCOSE scores whole statements, connective and restated sentence included, over all rows."
)


@dataclass(frozen=True, slots=True)
class KeyItem:
    story: tuple[str, ...]  # with its ending
    sentence: int
    relation: str
    dimension: int  # 1 to 10
    references: tuple[str, ...]
    origin: str = field(default="the answer key", compare=False)


def read_answer_key(path: Place) -> list[KeyItem]:
    """Returns one item for each filled dimension of each row. Nothing is skipped, since that would change the score."""
    items = [item for row in read_table(path, COLUMNS) for item in _items(row)]
    if not items:
        raise UserError(f"{path} holds no statements.")
    if all(len(item.references) == 1 for item in items):
        logger.warning(f"{path} has one reference an item, and GLUCOSE's test key has three. Is it the training data?")
    return items


def _items(row: Row) -> Iterator[KeyItem]:
    if SEPARATOR not in row["story"]:
        raise UserError(f"{row.origin}: the story has no {SEPARATOR} between sentences, as GLUCOSE's test key has.")
    story = checked_whole_story(tuple(row["story"].split(SEPARATOR)), row.origin)
    keys, selected = [text_key([sentence]) for sentence in story], text_key([row["selected_sentence"]])
    if selected not in keys:
        raise UserError(f"{row.origin}: selected_sentence is not one of the story's sentences.")
    for dimension, column in STATEMENT_COLUMNS.items():
        statements = [part for part in row[column].split(SEPARATOR) if not is_blank(part.strip())]
        references = tuple(filter(None, (event_half(statement, dimension) for statement in statements)))
        if len(references) < len(statements):
            raise UserError(f"{row.origin}: a reference in {column} is not of the form A >Connective> B.")
        if references:
            relation = PAPER_RELATIONS[dimension - 1].name
            yield KeyItem(story, keys.index(selected), relation, dimension, references, row.origin)


def event_bleu(events: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Returns sacreBLEU, from 0 to 100. `references[i]` holds event i's references, however many."""
    if len(events) != len(references):
        raise UserError(f"There are {len(events):,} events for {len(references):,} sets of references.")
    if not events:
        raise UserError("There are no events to score.")
    for number, item in enumerate(references, 1):
        if isinstance(item, str) or not item:
            raise UserError(f"Event {number} needs a list of one or more references.")
    # A missing reference must be None: an empty string counts as a reference of length 0 in the brevity penalty.
    streams = list(zip_longest(*references))
    return BLEU(force=True).corpus_score(list(events), streams).score


def answerable(items: Sequence[KeyItem], model: Preprocessor) -> list[KeyItem]:
    """Returns the items of the model's relations, about a sentence that it reads."""
    names = {relation.name for relation in model.relations}
    return [i for i in items if i.relation in names and (model.reads_ending or i.sentence < len(i.story) - 1)]


def key_texts(items: Sequence[KeyItem], model: Preprocessor) -> list[Text]:
    """Neighbouring items of one story share its encoding."""
    relations = {relation.name: relation for relation in model.relations}
    found = []
    for story, group in itertools.groupby(items, lambda item: item.story):
        asked = list(group)
        questions = [Question(story[item.sentence], relations[item.relation]) for item in asked]
        found.append(Text(story if model.reads_ending else story[:-1], questions, None, asked[0].origin))
    return found
