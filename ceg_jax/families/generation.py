"""Text in, text out: decoding any number of stories, a batch at a time, shared out over the hosts."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh

from ceg_jax import sharding
from ceg_jax.data.labels import names_of
from ceg_jax.data.records import Likelihood, Prediction, Story
from ceg_jax.decoding.devices import Devices
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.decoding.writer import Draft, Scored
from ceg_jax.errors import Overlong, UserError
from ceg_jax.evaluation.consensus import minimum_bayes_risk
from ceg_jax.families.base import Family
from ceg_jax.interrupts import Stopped, stop_requested
from ceg_jax.nn.products import rounded_weights
from ceg_jax.nn.tensors import Params
from ceg_jax.progress import progress

T = TypeVar("T")
# The ending, the events, the samples, the events' scores and those kept: plain enough to cross hosts.
Chosen = tuple[str, Sequence[str], Sequence[str], Sequence[float], Sequence[int]]

CHECKED_AT_ONCE = 64
MEMORY_ADVICE = "Lower decode.batch_size (--batch_size), or the number of beams or samples."


def check_contexts(spec: Family, stories: Sequence[Story]) -> None:
    """Refuses a model that cannot write endings for these stories."""
    if not spec.writes_endings:
        raise UserError("This model is a teacher: it writes events, not endings. A run's joint model is in model/.")
    spec.check([Story(story.context, origin=story.origin) for story in stories])


def overlong_stories(stories: Sequence[Story], check: Callable[[Sequence[Story]], object]) -> dict[int, str]:
    """Why each story is too long, by its place. A check stops at the first, so a chunk that fails is gone through."""

    def refusal(part: Sequence[Story]) -> str:
        try:
            check(part)
        except Overlong as error:
            return str(error)
        return ""

    places = range(len(stories))
    chunks = (places[start : start + CHECKED_AT_ONCE] for start in places[::CHECKED_AT_ONCE])
    suspects = (place for chunk in chunks if refusal(stories[chunk.start : chunk.stop]) for place in chunk)
    return {place: cause for place in suspects if (cause := refusal([stories[place]]))}


def stories_at_once(spec: Family, options: DecodeOptions, mesh: Mesh, stories: int, hosts: int) -> int:
    """The batch of one host, whose devices are `mesh`."""
    usual = options.batch_size or mesh.size * (spec.CPU_DECODING_BATCH if sharding.platform_of(mesh) == "cpu" else 64)
    return max(1, min(usual, -(-stories // hosts)))


def choose(draft: Draft, options: DecodeOptions) -> Chosen:
    endings = draft.endings
    ending = endings[minimum_bayes_risk(endings) if len(endings) > 1 else 0]
    return ending, draft.events, endings if options.samples else [], draft.event_scores, draft.kept_events


class Generator:
    """With several hosts, all must make the same calls. Each decodes its own stories, and all get every result."""

    def __init__(self, spec: Family, params: Params, options: DecodeOptions, stories: int) -> None:
        """`stories` is how many are coming, so that a few are not padded to a whole batch."""
        self._spec, self._options = spec, options
        mesh = sharding.local_mesh()
        self._per_host = stories_at_once(spec, options, mesh, stories, jax.process_count())
        self.batch_size = self._per_host * jax.process_count()
        devices = Devices(rounded_weights(sharding.replicate_locally(params), spec.compute), mesh)
        self._writer = spec.fused(mesh).writer(devices, options, self._per_host)

    def predictions(self, stories: Sequence[Story], title: str = "decoding") -> Iterator[Prediction]:
        return (only for [only], _ in self.in_several_ways(stories, [self._options], title))

    def in_several_ways(
        self, stories: Sequence[Story], ways: Sequence[DecodeOptions], title: str, *, with_targets: bool = False
    ) -> Iterator[tuple[list[Prediction], Likelihood | None]]:
        """Each story's ending under each of the settings. Any events, which are most of the work, are written once."""

        def work(batch: Sequence[Story]) -> list[Any]:
            writer = self._writer
            drafts, scored = writer.test(batch, ways) if with_targets else (writer.write(batch, ways), [])
            return list(
                itertools.zip_longest((list(map(choose, own, ways)) for own in zip(*drafts, strict=True)), scored)
            )

        for story, (results, target) in zip(stories, self._each(stories, work, title), strict=True):
            likelihood = Likelihood(-target[0], target[1], self._spec.tokenizer.checksum) if target else None
            yield [self._prediction(story, chosen) for chosen in results], likelihood

    def likelihoods(self, items: Sequence[tuple[Story, Sequence[str]]]) -> Iterator[list[Scored]]:
        """For each story's candidate endings."""
        return self._each(items, self._writer.likelihoods, "scoring")

    def _prediction(self, story: Story, chosen: Chosen) -> Prediction:
        ending, events, samples, scores, kept = chosen
        names = names_of(self._spec.relations) if events else ()
        lists = tuple(events), tuple(samples), tuple(scores), tuple(kept)
        return Prediction(story.context, story.ending, ending, names, *lists)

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
