"""Which relation each of a story's events belongs to."""

import functools
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ceg_jax import storage
from ceg_jax.data.records import Relation, Story
from ceg_jax.data.relations import PAPER_RELATIONS
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

Names = tuple[str, ...]


def names_of(relations: Iterable[Relation]) -> Names:
    return tuple(relation.name for relation in relations)


PAPER_NAMES = names_of(PAPER_RELATIONS)


def events_for(story: Story, wanted: Names, *usual: Names) -> tuple[str | None, ...]:
    """By sentence, then by the relations in `wanted`. Unnamed events are in the first `usual` order that fits."""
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


def relations_of_run(labelled: Place) -> Names | None:
    """The labels of format version 1 name none, but the run around them does."""
    run = labelled.resolve().parent
    if labelled.resolve().name != "labelled":
        return None
    for description in (run / "teacher" / "model" / "model.json", run / "model" / "model.json"):
        match _stored(description):
            case {"format_version": int(), "label_relations": list(relations)}:
                return tuple(relation["name"] for relation in relations)
    match _stored(run / "config.json"):
        case {"format_version": int(), "settings": {"model.relations": ""}}:
            return PAPER_NAMES
    return None


def _stored(file: Place) -> object:
    """A folder of the user's own may have any file of this name."""
    if storage.exists(file):
        with suppress(ValueError):
            return storage.parse_json(storage.read_bytes(file))
    return None


@functools.lru_cache(maxsize=16)
def _places(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    for name in wanted:
        if names.count(name) != 1:
            fault = "twice" if name in names else "nowhere"
            raise UserError(f"the model reads {name!r}, which is {fault} in its relations: {', '.join(names)[:300]}.")
    return [names.index(name) for name in wanted]
