"""What the teacher and the joint model read of a story."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from ceg_jax.data.labels import names_of
from ceg_jax.data.records import Story
from ceg_jax.errors import UserError
from ceg_jax.families.ceg.examples import CHUNK, Examples, Text, tokenise

if TYPE_CHECKING:
    from ceg_jax.families.ceg.family import CegFamily


def for_generation(story: Story, spec: "CegFamily") -> Text:
    """The context alone: never the gold ending, never the labels."""
    return Text.of_story(Story(story.context, origin=story.origin), spec.relations)


def for_labelling(story: Story, teacher: "CegFamily") -> Text:
    """Asks about the context's sentences, while the encoder reads the ending too."""
    text = with_drawn_events(Story(story.context, origin=story.origin), teacher)
    if story.ending is None or not teacher.reads_ending:
        return text
    return dataclasses.replace(text, context=(*story.context, story.ending))


def for_training(stories: Sequence[Story], spec: "CegFamily") -> Iterator[Text]:
    """With the ending, and with the labelled events of the relations that the model keeps."""
    for story in stories:
        if story.ending is None and spec.config.writes_endings:
            raise UserError(f"{story.origin} has no ending.")
        if spec.relations:
            story = dataclasses.replace(story, events=labels_of(story, spec), relations=None)
        text = with_drawn_events(story, spec)
        yield (
            text
            if spec.config.writes_endings
            else dataclasses.replace(for_labelling(story, spec), questions=text.questions)
        )


def labels_of(story: Story, spec: "CegFamily") -> tuple[str | None, ...]:
    if story.events is None:
        raise UserError(f"{story.origin} has no events, and the loss needs them.")
    events = spec.events_of(story)
    if None in itertools.compress(events, drawn(story, spec)):
        raise UserError(
            f"{story.origin} has an event that is null, and the loss needs them all. If a run labelled only some, "
            "set data.max_labelled_stories and data.max_events_per_story no higher than it did."
        )
    return events


def drawn(story: Story, spec: "CegFamily") -> list[bool]:
    """Whether each of a story's events is one of its `events_per_story`.

    The draw is a hash of the story, so labelling and training agree on it, whatever their seeds and relation types.
    """
    if not spec.events_per_story:
        return [True] * (len(story.context) * len(spec.relations))
    sentences, context = range(len(story.context)), " ".join(story.context)
    places = list(itertools.product(sentences, names_of(spec.label_relations)))
    places.sort(key=lambda place: hashlib.sha256(f"{place[0]} {place[1]} {context}".encode()).digest())
    chosen = set(places[: spec.events_per_story])
    return [place in chosen for place in itertools.product(sentences, names_of(spec.relations))]


def with_drawn_events(story: Story, spec: "CegFamily") -> Text:
    text = Text.of_story(story, spec.relations)
    return dataclasses.replace(text, questions=list(itertools.compress(text.questions, drawn(story, spec))))


def examples_of(texts: Iterable[Text], spec: "CegFamily") -> Examples:
    bart = spec.config.bart
    return tokenise(texts, spec.tokenizer, bart.max_position_embeddings, vocab_size=bart.vocab_size)


def check_fit(texts: Iterable[Text], spec: "CegFamily") -> None:
    """Refuses what overruns the position table or the embedding now, not hours into a run."""
    remaining = iter(texts)
    while chunk := list(itertools.islice(remaining, CHUNK)):
        examples_of(chunk, spec)
