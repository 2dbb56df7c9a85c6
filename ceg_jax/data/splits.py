"""Which split each story is in: the source's own wherever it has any, and otherwise one drawn from its text."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ceg_jax.data.formats import SPLITS, split_in
from ceg_jax.data.records import Story
from ceg_jax.data.sentences import text_key
from ceg_jax.data.tables import Row
from ceg_jax.errors import UserError

Splits = Mapping[str, Sequence[Story]]
Fields = tuple[str, Mapping[str, object]]  # a row's origin, and its cells or its keys' values by name


def completed(own: Splits) -> Splits:
    """Draws a missing dev or test split from train. No story ever leaves the source's own dev or test."""
    splits = {name: list(own.get(name, ()) if name != "train" else ()) for name in SPLITS}
    for story in own.get("train", ()):
        splits["train" if (drawn := _drawn_split(story)) in own else drawn].append(story)
    return splits


def by_named_split(stories: Sequence[Story], rows: Iterator[Fields]) -> Splits | Sequence[Story]:
    """Follows a field that is called `split`, or else one that holds only the names of splits, if they differ."""
    origin, first = next(rows, ("", {}))
    names = [name for name, value in first.items() if _is_called_split(name) or _split_named(value)]
    values = {
        own: [row.get(name) for name in names] for own, row in itertools.chain([(origin, first)], rows if names else ())
    }
    for place, name in enumerate(names):
        found = [_split_named(values[story.origin][place]) for story in stories]
        if len(set(found)) > 1 and all(found):
            return {
                split: list(itertools.compress(stories, (own == split for own in found)))
                for split in SPLITS
                if split in found
            }
        if _is_called_split(name) and len({str(row[place]) for row in values.values()}) > 1 and not all(found):
            origin = stories[found.index(None)].origin
            raise UserError(
                f"{origin}: the split is {str(values[origin][place])[:40]!r}. It must be train, dev or test."
            )
    return stories


def row_fields(row: Row) -> Fields:
    return row.origin, {name: row.cells[position] for name, position in row.columns.items()}


def _is_called_split(name: str) -> bool:
    return name.strip().lower() == "split"


def _split_named(value: object) -> str | None:
    return split_in(value) if isinstance(value, str) and len(value.split()) == 1 else None


class HeldOut:
    """Recognises dev and test stories by their context or whole text, so that a reworded ending does not hide one."""

    def __init__(self, stories: Iterable[Story]) -> None:
        self._contexts = {key: keys[0] for keys in map(story_keys, stories) for key in keys}

    def match(self, story: Story) -> str | None:
        """Returns the same value for all that match one held-out story."""
        return next(filter(None, map(self._contexts.get, story_keys(story))), None)


def story_keys(story: Story) -> tuple[str, str]:
    context = text_key(story.context)
    return context, context + text_key([story.ending or ""])


def _drawn_split(story: Story) -> str:
    """Draws 90% train, 5% dev and 5% test, the same in any format, order or spelling, so that repeats stay together."""
    digest = hashlib.sha256(text_key([*story.context, story.ending or ""]).encode()).digest()
    return {0: "test", 1: "dev"}.get(int.from_bytes(digest[:8]) % 20, "train")
