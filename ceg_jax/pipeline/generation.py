"""Text in, text out: decoding any number of stories, a batch at a time, shared out over the hosts."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from ceg_jax import sharding
from ceg_jax.data.examples import Text
from ceg_jax.data.packing import NOTHING
from ceg_jax.data.ragged import Ragged
from ceg_jax.data.records import Prediction, Story
from ceg_jax.data.tokens import BOS, EOS
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.decoding.writer import Reading, Writer
from ceg_jax.errors import UserError
from ceg_jax.evaluation.consensus import minimum_bayes_risk
from ceg_jax.interrupts import Stopped, stop_requested
from ceg_jax.model.ceg import Params
from ceg_jax.model.products import rounded_weights
from ceg_jax.model.saved import ModelSpec
from ceg_jax.model.stacks import States
from ceg_jax.pipeline import texts
from ceg_jax.progress import progress
from ceg_jax.training.fusion import checked_fusion

T = TypeVar("T")
Written = tuple[str, list[str], list[str]]  # the ending, the events and the samples: plain enough to cross hosts

MEMORY_ADVICE = "Lower decode.batch_size (--batch_size), or the number of beams or samples."


def require_ending_writer(spec: ModelSpec) -> None:
    if not spec.config.writes_endings:
        raise UserError("This model is a teacher: it writes events, not endings. A run's joint model is in model/.")


def stories_at_once(options: DecodeOptions, mesh: Mesh, stories: int, hosts: int) -> int:
    """The batch of one host, whose devices are `mesh`."""
    usual = options.batch_size or mesh.size * (4 if sharding.platform_of(mesh) == "cpu" else 64)
    return max(1, min(usual, -(-stories // hosts)))


class Generator:
    """With several hosts, all must make the same calls. Each decodes its own stories, and all get every result."""

    def __init__(self, spec: ModelSpec, params: Params, options: DecodeOptions, stories: int) -> None:
        """`stories` is how many are coming, so that a few are not padded to a whole batch."""
        self._spec, self._options = spec, options
        mesh = sharding.local_mesh()
        self._per_host = stories_at_once(options, mesh, stories, jax.process_count())
        self.batch_size = self._per_host * jax.process_count()
        params = rounded_weights(sharding.replicate_locally(params), spec.config.compute)
        self._writer = Writer(checked_fusion(spec.config, mesh), params, options, mesh, self._per_host)

    def predictions(self, stories: Sequence[Story], title: str = "decoding") -> Iterator[Prediction]:
        return (only for [only] in self.in_several_ways(stories, [self._options], title))

    def in_several_ways(
        self, stories: Sequence[Story], ways: Sequence[DecodeOptions], title: str = "decoding"
    ) -> Iterator[list[Prediction]]:
        """Each story's ending under each of the settings. The events, which are most of the work, are written once."""

        def work(batch: Sequence[Story]) -> list[Any]:
            reading, memory = self._read(batch)
            return list(zip(*(self._write(reading, memory, options) for options in ways), strict=True))

        for story, results in zip(stories, self._each(stories, work, title), strict=True):
            yield [self._prediction(story, written) for written in results]

    def explained(self, stories: Sequence[Story]) -> Iterator[tuple[Prediction, list[float]]]:
        """With each prediction, how far its ending's log-probability falls when each event in turn is hidden."""

        def work(batch: Sequence[Story]) -> list[Any]:
            reading, memory = self._read(batch)
            results = []
            for story, written in enumerate(self._write(reading, memory, self._options)):
                ending = [EOS, BOS, *self._spec.tokenizer.encode([written[0]])[0], EOS]
                hidden = [NOTHING, *range(len(written[1]))]
                endings = Ragged.of([ending] * len(hidden))
                scores = self._writer.score_endings(reading, memory, [story] * len(hidden), endings, hidden)
                results.append((written, (scores[0] - scores[1:]).tolist()))
            return results

        for story, (written, drops) in zip(stories, self._each(stories, work, "explaining"), strict=True):
            yield self._prediction(story, written), drops

    def events(self, items: Sequence[T], as_text: Callable[[T], Text], title: str) -> Iterator[list[str]]:
        """The answers to each item's questions."""

        def work(batch: Sequence[T]) -> list[list[str]]:
            return self._events(self._writer.write_events(texts.examples_of(map(as_text, batch), self._spec)))

        return self._each(items, work, title)

    def likelihoods(self, items: Sequence[tuple[Story, Sequence[str]]]) -> Iterator[list[tuple[float, int]]]:
        """For each story's candidate endings, given generated events: the log-probability, and the tokens scored."""

        def work(batch: Sequence[tuple[Story, Sequence[str]]]) -> list[Any]:
            reading, memory = self._read([story for story, _ in batch])
            counts = [len(endings) for _, endings in batch]
            owners = np.arange(len(batch)).repeat(counts).tolist()
            candidates = [
                Text(story.context, (), ending, story.origin) for story, endings in batch for ending in endings
            ]
            endings = texts.examples_of(candidates, self._spec).endings
            scores = self._writer.score_endings(reading, memory, owners, endings, [NOTHING] * len(owners))
            return _cut(list(zip(scores.tolist(), (endings.lengths() - 2).tolist(), strict=True)), counts)

        return self._each(items, work, "scoring")

    def _write(self, reading: Reading, memory: States, options: DecodeOptions) -> list[Written]:
        endings = list(map(self._spec.tokenizer.decode, self._writer.write_endings(reading, memory, options=options)))
        chosen = [samples[minimum_bayes_risk(samples) if len(samples) > 1 else 0] for samples in endings]
        return list(zip(chosen, self._events(reading), endings if options.samples else [[]] * len(chosen), strict=True))

    def _prediction(self, story: Story, written: Written) -> Prediction:
        ending, events, samples = written
        names = tuple(relation.name for relation in self._spec.relations)
        return Prediction(story.context, story.ending, ending, names, tuple(events), tuple(samples))

    def _read(self, stories: Sequence[Story]) -> tuple[Reading, States]:
        examples = texts.examples_of((texts.for_generation(story, self._spec) for story in stories), self._spec)
        reading = self._writer.write_events(examples)
        return reading, self._writer.remember(reading)

    def _events(self, reading: Reading) -> list[list[str]]:
        return _cut(self._spec.tokenizer.decode(reading.events), reading.examples.event_counts.tolist())

    def _each(self, items: Sequence[T], work: Callable[[Sequence[T]], list[Any]], title: str) -> Iterator[Any]:
        with progress(title, len(items), "stories") as advance:
            for start in range(0, len(items), self.batch_size):
                if any(sharding.gather(stop_requested())):
                    raise Stopped
                first = start + jax.process_index() * self._per_host
                mine = items[first : first + self._per_host]
                with sharding.explaining_out_of_memory(MEMORY_ADVICE):
                    results = list(itertools.chain(*sharding.gather(work(mine) if mine else [])))
                advance(len(results))
                yield from results


def _cut(values: list[T], counts: Sequence[int]) -> list[list[T]]:
    remaining = iter(values)
    return [list(itertools.islice(remaining, count)) for count in counts]
