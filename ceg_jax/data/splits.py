"""Which split each story is in: the source's own wherever it has any, and otherwise one drawn from its text."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

from ceg_jax.data.formats import SPLITS, split_in
from ceg_jax.data.records import Story
from ceg_jax.data.sentences import text_key
from ceg_jax.errors import UserError

Splits = Mapping[str, Sequence[Story]]

SPLIT_FIELD = "split"  # a column, or a key of JSON Lines


def completed(own: Splits) -> Splits:
    """Draws a missing dev or test split from train. No story ever leaves the source's own dev or test."""
    splits = {name: list(own.get(name, ()) if name != "train" else ()) for name in SPLITS}
    for story in own.get("train", ()):
        splits["train" if (drawn := _drawn_split(story)) in own else drawn].append(story)
    return splits


def named_split(name: str, origin: str) -> str:
    if not (split := split_in(name)):
        raise UserError(f"{origin}: the split is {name[:40]!r}. It must be train, dev or test, or else be removed.")
    return split


class HeldOut:
    """Recognises dev and test stories by their context or whole text, so that a reworded ending does not hide one."""

    def __init__(self, stories: Iterable[Story]) -> None:
        self._contexts = {key: keys[0] for keys in map(story_keys, stories) for key in keys}

    def match(self, story: Story) -> str | None:
        """The same value for all that match one held-out story."""
        return next(filter(None, map(self._contexts.get, story_keys(story))), None)


def story_keys(story: Story) -> tuple[str, str]:
    context = text_key(story.context)
    return context, context + text_key([story.ending or ""])


def _drawn_split(story: Story) -> str:
    """Draws 90% train, 5% dev and 5% test, the same in any format, order or spelling, so that repeats stay together."""
    digest = hashlib.sha256(text_key([*story.context, story.ending or ""]).encode()).digest()
    return {0: "test", 1: "dev"}.get(int.from_bytes(digest[:8]) % 20, "train")
