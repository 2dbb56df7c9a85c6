"""The relations that events are inferred for: the paper's ten, ATOMIC's nine, or a user's own."""

import functools
from collections.abc import Iterable, Iterator, Sequence

from ceg_jax.data import limits
from ceg_jax.data.formats import Format, file_format, place_of
from ceg_jax.data.json_lines import read_records
from ceg_jax.data.labels import PAPER_NAMES
from ceg_jax.data.lines import tidy
from ceg_jax.data.records import SENTENCE_SLOT, Relation, Story
from ceg_jax.data.sentences import text_key
from ceg_jax.data.tables import read_table
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

# In the order of GLUCOSE's dimensions 1 to 10. Trained checkpoints depend on the wording, grammar slips included.
PAPER_RELATIONS: tuple[Relation, ...] = (
    Relation("cause_event", "event", "event that directly causes <sentence> is"),
    Relation("cause_emotion", "emotion", "emotion that motivates <sentence> is"),
    Relation("cause_location", "location", "location state that enables <sentence> is"),
    Relation("cause_possession", "possession", "possess state that enables <sentence> is"),
    Relation("cause_attribute", "attribute", "other attributes that enables <sentence> is"),
    Relation("effect_event", "event", "event that <sentence> directly cause is"),
    Relation("effect_emotion", "emotion", "emotion that caused by <sentence> is"),
    Relation("effect_location", "location", "change in location that <sentence> results in is"),
    Relation("effect_possession", "possession", "change of possession that <sentence> results in is"),
    Relation("effect_attribute", "attribute", "other changes that <sentence> results in is"),
)

# ATOMIC's names and types, in which x is the sentence's subject and o the others. The wording is ours.
ATOMIC_RELATIONS: tuple[Relation, ...] = (
    Relation("xIntent", "mental_state", "the person's intent when <sentence> is"),
    Relation("xNeed", "event", "what the person needs to do before <sentence> is"),
    Relation("xAttr", "persona", "the person's trait that shows when <sentence> is"),
    Relation("xEffect", "event", "what happens to the person after <sentence> is"),
    Relation("xReact", "mental_state", "how the person feels after <sentence> is"),
    Relation("xWant", "event", "what the person wants to do after <sentence> is"),
    Relation("oEffect", "event", "what happens to others after <sentence> is"),
    Relation("oReact", "mental_state", "how others feel after <sentence> is"),
    Relation("oWant", "event", "what others want to do after <sentence> is"),
)
_SHIPPED = {"": PAPER_RELATIONS, "atomic": ATOMIC_RELATIONS}

Names = tuple[str, ...]
_FIELDS = ("name", "type", "prompt")


def read_relations(source: str) -> tuple[Relation, ...]:
    """Reads a table or JSON Lines of name, type and prompt. "" stands for the paper's, and "atomic" for ATOMIC's."""
    if source.lower() in _SHIPPED:
        return _SHIPPED[source.lower()]
    relations: dict[str, Relation] = {}
    types: dict[str, str] = {}
    for values, origin in _entries(place_of(source)):
        relation = _checked_relation(values, origin)
        if relation.name in relations:
            raise UserError(f"{origin}: the name {relation.name!r} is used twice. Give each relation its own.")
        # Two spellings of one type would make an ablation drop half of it.
        spelling = types.setdefault(text_key([relation.type]), relation.type)
        if spelling != relation.type:
            raise UserError(f"{origin}: the type {relation.type!r} is spelt {spelling!r} above. Use one spelling.")
        relations[relation.name] = relation
    if not relations:
        raise UserError(f"{source} holds no relations.")
    return tuple(relations.values())


def names_of(relations: Iterable[Relation]) -> Names:
    return tuple(relation.name for relation in relations)


def events_for(story: Story, wanted: Names, *usual: Names) -> tuple[str | None, ...]:
    """Orders the events by sentence, then by the relations in `wanted`.

    Unnamed events are in the first `usual` order that fits.
    """
    events, sentences = story.events or (), len(story.context)
    orders = [tuple(story.relations)] if story.relations else list(usual)
    names = next((order for order in orders if len(events) == sentences * len(order)), None)
    if names is None:
        raise UserError(
            f"{story.origin}: found {len(events)} events, but {sentences} sentences and "
            f"{len(orders[0])} relations need {sentences * len(orders[0])}."
        )
    try:
        places = _places(names, wanted)
    except UserError as error:
        raise UserError(f"{story.origin}: {error}") from None
    return tuple(events[first + place] for first in range(0, len(events), len(names)) for place in places)


def refuse_doubtful_order(stories: Iterable[Story], usual: Names) -> None:
    """A file that names no relations may follow the model's order, or the paper's as the release's files do."""
    if usual == PAPER_NAMES or sorted(usual) != sorted(PAPER_NAMES):
        return
    for story in stories:
        if story.events is not None and not story.relations:
            raise UserError(
                f"{story.origin}: the model has the paper's relations in another order, so it is not clear which order "
                'these events are in. Give each line "relations", a list of their names.'
            )


@functools.lru_cache(maxsize=16)
def _places(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    for name in wanted:
        if names.count(name) != 1:
            fault = "twice" if name in names else "nowhere"
            raise UserError(f"the model reads {name!r}, which is {fault} in its relations: {', '.join(names)[:300]}.")
    return [names.index(name) for name in wanted]


def keep_types(relations: Sequence[Relation], types: str) -> tuple[Relation, ...]:
    """Returns the relations of the comma-separated types, in their own order. "" and "all" keep every one."""
    if types.strip() in ("", "all"):
        return tuple(relations)
    known = list(dict.fromkeys(relation.type for relation in relations))
    wanted = [name.strip() for name in types.split(",") if name.strip()] or [types]
    for name in wanted:
        if name not in known:
            raise UserError(f"Unknown relation type {name!r}. The types are: {', '.join(known)}.")
    return tuple(relation for relation in relations if relation.type in wanted)


def _entries(path: Place) -> Iterator[tuple[list[str], str]]:
    if file_format(path) is Format.JSON_LINES:
        return (([tidy(record.text(key)) for key in _FIELDS], record.origin) for record in read_records(path))
    return (([row[column] for column in _FIELDS], row.origin) for row in read_table(path, _FIELDS))


def _checked_relation(values: list[str], origin: str) -> Relation:
    for field, value in zip(_FIELDS, values, strict=True):
        if not value:
            raise UserError(f"{origin}: the {field} is empty.")
        limits.check_length(value, limits.MAX_SENTENCE_CHARACTERS, f"the {field}", origin)
    relation = Relation(*values)
    if (slots := relation.prompt.count(SENTENCE_SLOT)) != 1:
        raise UserError(f"{origin}: the prompt must hold {SENTENCE_SLOT} once, and holds it {slots} times.")
    if "," in relation.type or relation.type == "all":
        raise UserError(f"{origin}: a type cannot be 'all' or hold a comma, since model.relation_types lists them.")
    return relation
