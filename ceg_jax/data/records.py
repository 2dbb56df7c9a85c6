"""What the readers produce and the rest of the package passes around."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ceg_jax.errors import UserError, public

SENTENCE_SLOT = "<sentence>"


@dataclass(frozen=True, slots=True)
class Story:
    context: tuple[str, ...]
    ending: str | None = None
    events: tuple[str | None, ...] | None = None  # by sentence, then relation; None leaves one to the model
    origin: str = field(default="the story", compare=False)  # "stories.csv, row 3", for messages
    relations: tuple[str, ...] | None = field(default=None, kw_only=True)  # their names, in the events' order

    def __post_init__(self) -> None:
        parts = (part for part in (self.context, self.events, self.relations) if part is not None)
        if not self.context or any(isinstance(part, str) or not isinstance(part, Iterable) for part in parts):
            raise UserError(
                "A Story takes a tuple of at least one sentence, and tuples of events and relations if it has any."
            )

    @property
    def is_labelled(self) -> bool:
        return self.events is not None and None not in self.events


Story.__init__ = public(Story.__init__)  # type: ignore[method-assign]


@dataclass(frozen=True, slots=True)
class Relation:
    name: str
    type: str
    prompt: str  # holds SENTENCE_SLOT once

    def prompt_for(self, sentence: str, whole: tuple[str, ...] = ()) -> str:
        if SENTENCE_SLOT not in self.prompt:
            raise UserError(f"The prompt {self.prompt!r} lacks {SENTENCE_SLOT}.")
        return self.prompt.replace(SENTENCE_SLOT, sentence_in_prompt(sentence, whole))


@dataclass(frozen=True, slots=True)
class Prediction:
    """A line of predictions.jsonl."""

    story: tuple[str, ...]
    target: str | None
    ending: str
    relations: tuple[str, ...] = ()
    events: tuple[str, ...] = ()  # by sentence, then relation
    samples: tuple[str, ...] = ()  # every sampled ending, when sampling
    event_scores: tuple[float, ...] = ()  # from a model that chooses events
    kept_events: tuple[int, ...] = ()  # the places in `events` of those that it chose
    scores: Mapping[str, float] = field(default_factory=dict, hash=False)  # the user's own, by name


@dataclass(frozen=True, slots=True)
class Likelihood:
    """Of a story's gold ending: a line of likelihoods.jsonl."""

    nats: float
    tokens: int
    vocabulary: int  # a checksum, which tells tokenizers apart


@functools.lru_cache(maxsize=1)  # every relation asks about the same sentence in turn
def sentence_in_prompt(sentence: str, whole: tuple[str, ...] = ()) -> str:
    """Strips a sentence and drops its trailing punctuation, as the authors' release does.

    A token among `whole`, such as [MALE], keeps its bracket.
    """
    sentence = sentence.strip()
    end = len(sentence)
    while end and not sentence[end - 1].isalnum() and not sentence.endswith(whole, 0, end):
        end -= 1
    return sentence[:end]
