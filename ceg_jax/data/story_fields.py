"""Making a story of its fields, none of which may be empty or beyond the limits."""

from collections.abc import Sequence

from ceg_jax.data import limits
from ceg_jax.data.lines import tidy
from ceg_jax.data.records import Story
from ceg_jax.errors import UserError


def checked_story(
    context: Sequence[str],
    ending: str | None,
    origin: str,
    with_endings: bool,
    events: tuple[str | None, ...] | None = None,
    relations: tuple[str, ...] | None = None,
) -> Story:
    limits.check_context_size(len(context), origin)
    ending = tidy(ending or "")
    sentences = checked_sentences(context, origin)
    if with_endings and not ending:
        raise UserError(f"{origin}: the ending is empty.")
    limits.check_length(ending, limits.MAX_SENTENCE_CHARACTERS, "the ending", origin)
    if events:
        limits.check_length(
            max(filter(None, events), key=len, default=""), limits.MAX_EVENT_CHARACTERS, "an event", origin
        )
    return Story(sentences, ending or None, events, origin, relations=relations)


def checked_sentences(sentences: Sequence[str], origin: str) -> tuple[str, ...]:
    tidied = tuple(map(tidy, sentences))
    if not tidied:
        raise UserError(f"{origin}: the story is empty.")
    if "" in tidied:
        raise UserError(f"{origin}: sentence {tidied.index('') + 1} is empty.")
    limits.check_length(max(tidied, key=len), limits.MAX_SENTENCE_CHARACTERS, "a sentence", origin)
    return tidied
