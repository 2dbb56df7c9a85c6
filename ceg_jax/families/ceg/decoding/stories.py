"""CEG's decoding from text to text: events, endings, likelihoods and explanations."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ceg_jax.batching.packing import NOTHING
from ceg_jax.batching.ragged import Ragged
from ceg_jax.data.records import Prediction, Story
from ceg_jax.decoding.devices import Devices
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.decoding.writer import Draft, in_groups
from ceg_jax.families.ceg import texts
from ceg_jax.families.ceg.decoding.rehearsal import Workload
from ceg_jax.families.ceg.decoding.writer import Reading, TokenWriter
from ceg_jax.families.ceg.examples import Text
from ceg_jax.families.ceg.tokens import BOS, EOS
from ceg_jax.families.generation import Chosen, Generator, choose
from ceg_jax.nn.bart.stacks import States

if TYPE_CHECKING:
    from ceg_jax.families.ceg.family import CegFamily

T = TypeVar("T")


class StoryWriter:
    def __init__(self, spec: "CegFamily", devices: Devices, options: DecodeOptions, batch_size: int) -> None:
        self._spec, self._options = spec, options
        self._tokens = TokenWriter(spec.config, devices, options, batch_size)

    def write(self, stories: Sequence[Story], ways: Sequence[DecodeOptions]) -> list[list[Draft]]:
        reading, memory = self._read(stories)
        return [self._drafts(reading, memory, options) for options in ways]

    def likelihoods(self, items: Sequence[tuple[Story, Sequence[str]]]) -> list[list[tuple[float, int]]]:
        """Given generated events."""
        reading, memory = self._read([story for story, _ in items])
        counts = [len(endings) for _, endings in items]
        owners = np.arange(len(items)).repeat(counts).tolist()
        candidates = [Text(story.context, (), ending, story.origin) for story, endings in items for ending in endings]
        endings = texts.examples_of(candidates, self._spec).endings
        scores = self._tokens.score_endings(reading, memory, owners, endings, [NOTHING] * len(owners))
        return in_groups(zip(scores.tolist(), (endings.lengths() - 2).tolist(), strict=True), counts)

    def rehearse(self, stories: Sequence[Story]) -> float:
        prompts = texts.examples_of((texts.for_labelling(story, self._spec) for story in stories), self._spec)
        workload = Workload.typical(prompts, self._options)
        workload.write(self._tokens, self._spec.config)
        return workload.flop(self._spec.config, self._options)

    def answer(self, asked: Iterable[Text]) -> list[list[str]]:
        return self._events(self._tokens.write_events(texts.examples_of(asked, self._spec)))

    def explain(self, stories: Sequence[Story]) -> list[tuple[Chosen, list[float]]]:
        reading, memory = self._read(stories)
        results = []
        for story, draft in enumerate(self._drafts(reading, memory, self._options)):
            chosen = choose(draft, self._options)
            ending = [EOS, BOS, *self._spec.tokenizer.encode([chosen[0]])[0], EOS]
            hidden = [NOTHING, *range(len(draft.events))]
            endings = Ragged.of([ending] * len(hidden))
            scores = self._tokens.score_endings(reading, memory, [story] * len(hidden), endings, hidden)
            results.append((chosen, (scores[0] - scores[1:]).tolist()))
        return results

    def _read(self, stories: Sequence[Story]) -> tuple[Reading, States]:
        examples = texts.examples_of((texts.for_generation(story, self._spec) for story in stories), self._spec)
        reading = self._tokens.write_events(examples)
        return reading, self._tokens.remember(reading)

    def _drafts(self, reading: Reading, memory: States, options: DecodeOptions) -> list[Draft]:
        endings = map(self._spec.tokenizer.decode, self._tokens.write_endings(reading, memory, options=options))
        return list(map(Draft, endings, self._events(reading)))

    def _events(self, reading: Reading) -> list[list[str]]:
        return in_groups(self._spec.tokenizer.decode(reading.events), reading.examples.event_counts.tolist())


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
