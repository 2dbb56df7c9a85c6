"""What the ending reads in place of the model's own events: `--events`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ceg_jax.data.labels import events_for, names_of, refuse_doubtful_order
from ceg_jax.data.records import Story
from ceg_jax.data.sentences import text_key
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.errors import UserError
from ceg_jax.families.ceg import texts
from ceg_jax.families.ceg.examples import Text

if TYPE_CHECKING:
    from ceg_jax.families.ceg.family import CegFamily

Events = tuple[str | None, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Cued(Story):
    """A story with what its ending is to read. `events` stays the data's own."""

    cues: Events = ()  # in the model's order, with None for those to infer; or empty, for no events at all
    lender: "Cued | None" = None  # whose events it reads, once they are all known

    def text(self, spec: "CegFamily") -> Text:
        relations = spec.relations if self.cues else ()
        return Text.of_story(Story(self.context, events=self.cues, origin=self.origin), relations)

    def with_lent(self, events: Sequence[str | None]) -> "Cued":
        """A lender with fewer sentences starts again at its first."""
        return replace(self, cues=tuple(events[n % len(events)] for n in range(len(self.cues))), lender=None)


def cued_stories(
    stories: Sequence[Story], spec: "CegFamily", choice: str, options: DecodeOptions, from_file: bool
) -> list[Cued]:
    """Checks all that was given before anything is written."""
    if choice == "none":
        return [_cued(story, ()) for story in stories]
    if from_file:
        refuse_doubtful_order(stories, names_of(spec.label_relations))
    cued = [_cued(story, _own_events(story, spec, required=choice == "given")) for story in stories]
    if choice == "shuffled":
        cued = [replace(cued[n], lender=cued[lender]) for n, lender in enumerate(_lenders(cued, options.seed))]
    texts.check_fit(((s.with_lent(s.lender.cues) if s.lender else s).text(spec) for s in cued), spec)
    return cued


def _cued(story: Story, cues: Events) -> Cued:
    return Cued(story.context, story.ending, story.events, story.origin, relations=story.relations, cues=cues)


def _own_events(story: Story, spec: "CegFamily", *, required: bool) -> Events:
    if story.events is not None:
        own = names_of(spec.relations)  # as a Prediction has them
        return events_for(story, own, names_of(spec.label_relations), own)
    if required:
        raise UserError(
            f"{story.origin} has no events to give. They come from a predictions.jsonl, from labelled stories, "
            "or in Python from Story(context, events=...)."
        )
    return (None,) * (len(story.context) * len(spec.relations))


def _lenders(stories: Sequence[Story], seed: int) -> list[int]:
    """One ring through the distinct contexts, so that no story gets its own events, even from a copy of itself."""
    keys = [text_key(story.context) for story in stories]
    places = {key: place for place, key in enumerate(keys)}
    if len(places) == 1:
        raise UserError("Shuffled events are another story's, so they need at least two stories that differ.")
    ring = np.random.default_rng(seed).permutation(list(places.values())).tolist()
    lenders = dict(zip(ring, np.roll(ring, 1).tolist(), strict=True))
    return [lenders[places[key]] for key in keys]
