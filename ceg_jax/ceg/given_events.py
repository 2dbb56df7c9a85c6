"""What the ending reads in place of the model's own events: `--events`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ceg_jax.ceg.examples import Preprocessor, Text
from ceg_jax.ceg.relations import events_for, names_of, refuse_doubtful_order
from ceg_jax.data.records import Relation, Story
from ceg_jax.data.sentences import text_key
from ceg_jax.errors import UserError

Events = tuple[str | None, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class GivenEvents(Story):
    """A story with the events that its ending is to read. `events` stays the data's own."""

    given: Events = ()  # in the model's order, with None for those to infer; or empty, for no events at all
    donor: "GivenEvents | None" = None  # whose events it reads instead, once they are all known

    def text(self, relations: Sequence[Relation]) -> Text:
        return Text.of_story(
            Story(self.context, events=self.given, origin=self.origin), relations if self.given else ()
        )

    def receiving(self, events: Sequence[str | None]) -> "GivenEvents":
        """A donor with fewer sentences starts again at its first."""
        return replace(self, given=tuple(events[n % len(events)] for n in range(len(self.given))), donor=None)


def given_events(
    stories: Sequence[Story], preprocessor: Preprocessor, choice: str, seed: int, from_file: bool
) -> list[GivenEvents]:
    """Checks all that was given before anything is written."""
    if choice == "none":
        return [_giving(story, ()) for story in stories]
    if from_file:
        refuse_doubtful_order(stories, names_of(preprocessor.label_relations))
    given = [_giving(story, _own_events(story, preprocessor, required=choice == "given")) for story in stories]
    if choice == "shuffled":
        given = [replace(given[n], donor=given[donor]) for n, donor in enumerate(_donors(given, seed))]
    preprocessor.check_fit((s.receiving(s.donor.given) if s.donor else s).text(preprocessor.relations) for s in given)
    return given


def _giving(story: Story, given: Events) -> GivenEvents:
    return GivenEvents(story.context, story.ending, story.events, story.origin, relations=story.relations, given=given)


def _own_events(story: Story, preprocessor: Preprocessor, *, required: bool) -> Events:
    if story.events is not None:
        own = names_of(preprocessor.relations)  # as a Prediction has them
        return events_for(story, own, names_of(preprocessor.label_relations), own)
    if required:
        raise UserError(
            f"{story.origin} has no events to give. They come from a predictions.jsonl, from labelled stories, "
            "or in Python from Story(context, events=...)."
        )
    return (None,) * (len(story.context) * len(preprocessor.relations))


def _donors(stories: Sequence[Story], seed: int) -> list[int]:
    """Draws a ring through the distinct contexts, so that no story gets its own events, even from a copy of it."""
    keys = [text_key(story.context) for story in stories]
    places = {key: place for place, key in enumerate(keys)}
    if len(places) == 1:
        raise UserError("Shuffled events are another story's, so they need at least two stories that differ.")
    ring = np.random.default_rng(seed).permutation(list(places.values())).tolist()
    donors = dict(zip(ring, np.roll(ring, 1).tolist(), strict=True))
    return [donors[places[key]] for key in keys]
