"""CEG's decoding from text to text: events, endings, likelihoods and explanations."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from ceg_jax.batching.packing import NOTHING
from ceg_jax.batching.ragged import Ragged
from ceg_jax.data.records import Prediction, Story
from ceg_jax.decoding.devices import Devices
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.decoding.writer import Draft, Scored, in_groups
from ceg_jax.families.ceg import texts
from ceg_jax.families.ceg.chosen_events import Cued
from ceg_jax.families.ceg.decoding.rehearsal import Workload
from ceg_jax.families.ceg.decoding.writer import Reading, TokenWriter
from ceg_jax.families.ceg.examples import Text
from ceg_jax.families.ceg.tokens import BOS, EOS
from ceg_jax.families.generation import Chosen, Generator, choose
from ceg_jax.nn.bart.stacks import States

if TYPE_CHECKING:
    from ceg_jax.families.ceg.family import CegFamily

T = TypeVar("T")


class _Read(NamedTuple):
    reading: Reading
    memory: States
    events: list[list[str]]


class StoryWriter:
    def __init__(self, spec: "CegFamily", devices: Devices, options: DecodeOptions, batch_size: int) -> None:
        self._spec, self._options = spec, options
        self._tokens = TokenWriter(spec.config, devices, options, batch_size)

    def write(self, stories: Sequence[Story], ways: Sequence[DecodeOptions]) -> list[list[Draft]]:
        read = self._read(stories)
        return [self._drafts(read, options) for options in ways]

    def test(self, stories: Sequence[Story], ways: Sequence[DecodeOptions]) -> tuple[list[list[Draft]], list[Scored]]:
        read = self._read(stories)
        scored = self._scored(read, [(story, [story.ending or ""]) for story in stories])
        return [self._drafts(read, options) for options in ways], [only for [only] in scored]

    def likelihoods(self, items: Sequence[tuple[Story, Sequence[str]]]) -> list[list[Scored]]:
        return self._scored(self._read([story for story, _ in items]), items)

    def rehearse(self, stories: Sequence[Story]) -> float:
        prompts = texts.examples_of((texts.for_labelling(story, self._spec) for story in stories), self._spec)
        workload = Workload.typical(prompts, self._options)
        workload.write(self._tokens, self._spec.config)
        return workload.flop(self._spec.config, self._options)

    def answer(self, asked: Iterable[Text]) -> list[list[str]]:
        asked = list(asked)
        return self._events(self._write_events(asked), asked)

    def explain(self, stories: Sequence[Story]) -> list[tuple[Chosen, list[float]]]:
        reading, memory, _ = read = self._read(stories)
        results = []
        for story, draft in enumerate(self._drafts(read, self._options)):
            chosen = choose(draft, self._options)
            ending = [EOS, BOS, *self._spec.tokenizer.encode([chosen[0]])[0], EOS]
            hidden = [NOTHING, *range(len(draft.events))]
            endings = Ragged.of([ending] * len(hidden))
            scores = self._tokens.score_endings(reading, memory, [story] * len(hidden), endings, hidden)
            results.append((chosen, (scores[0] - scores[1:]).tolist()))
        return results

    def _read(self, stories: Sequence[Story]) -> _Read:
        asked = self._asked(stories)
        reading = self._write_events(asked)
        return _Read(reading, self._tokens.remember(reading), self._events(reading, asked))

    def _asked(self, stories: Sequence[Story]) -> list[Text]:
        """Either all the stories have a lender, or none."""
        cued = [story for story in stories if isinstance(story, Cued)]
        if not cued:
            return [texts.for_generation(story, self._spec) for story in stories]
        if lenders := [story.lender for story in cued if story.lender]:
            lent: Sequence[Sequence[str | None]] = [lender.cues for lender in lenders]
            if any(None in events for events in lent):
                lent = self.answer(self._asked(lenders))
            cued = list(map(Cued.with_lent, cued, lent))
        return [story.text(self._spec) for story in cued]

    def _scored(self, read: _Read, items: Sequence[tuple[Story, Sequence[str]]]) -> list[list[Scored]]:
        counts = [len(endings) for _, endings in items]
        owners = np.arange(len(items)).repeat(counts).tolist()
        candidates = [Text(story.context, (), ending, story.origin) for story, endings in items for ending in endings]
        endings = texts.examples_of(candidates, self._spec).endings
        scores = self._tokens.score_endings(read.reading, read.memory, owners, endings, [NOTHING] * len(owners))
        return in_groups(zip(scores.tolist(), (endings.lengths() - 2).tolist(), strict=True), counts)

    def _write_events(self, asked: Sequence[Text]) -> Reading:
        """A given event of the greatest length was cut off in writing, so it has no end."""
        examples = texts.examples_of(asked, self._spec)
        is_cut = examples.events.lengths() - examples.prompt_lengths == self._options.max_new_tokens + 1
        if is_cut.any():
            sequences = [examples.events[n][: -1 if cut else None].tolist() for n, cut in enumerate(is_cut)]
            examples = replace(examples, events=Ragged.of(sequences))
        return self._tokens.write_events(examples)

    def _drafts(self, read: _Read, options: DecodeOptions) -> list[Draft]:
        written = self._tokens.write_endings(read.reading, read.memory, options=options)
        choices = self._tokens.choices(read.reading, read.memory)
        return list(map(Draft, map(self._spec.tokenizer.decode, written), read.events, *choices))

    def _events(self, reading: Reading, asked: Sequence[Text]) -> list[list[str]]:
        given = (question.event for text in asked for question in text.questions)
        pairs = zip(self._spec.tokenizer.decode(reading.events), given, strict=True)
        return in_groups(
            (own if event is None else event for own, event in pairs), reading.examples.event_counts.tolist()
        )


class EventGenerator(Generator):
    """A Generator that also does what only CEG can."""

    _writer: StoryWriter

    def events(self, items: Sequence[T], as_text: Callable[[T], Text], title: str) -> Iterator[list[str]]:
        """The answers to each item's questions."""
        return self._each(items, lambda batch: self._writer.answer(map(as_text, batch)), title)

    def explained(self, stories: Sequence[Story]) -> Iterator[tuple[Prediction, list[float]]]:
        """With each prediction, how far its ending's log-probability falls when each event in turn is hidden."""
        for story, (chosen, drops) in zip(
            stories, self._each(stories, self._writer.explain, "explaining"), strict=True
        ):
            yield self._prediction(story, chosen), drops
