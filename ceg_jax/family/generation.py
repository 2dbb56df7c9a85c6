"""Decoding any number of stories, a batch at a time and shared out over the hosts, in a dev pass or a test."""

import collections
import itertools
import logging
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh

from ceg_jax.data.preview import printable
from ceg_jax.data.records import Likelihood, Prediction, Story
from ceg_jax.decoding.writer import Decoded, Devices
from ceg_jax.devices import hosts, sharding
from ceg_jax.errors import Overlong, UserError
from ceg_jax.evaluation.consensus import minimum_bayes_risk
from ceg_jax.evaluation.metrics import score_endings
from ceg_jax.family.base import Family
from ceg_jax.interrupts import Stopped, stop_requested
from ceg_jax.nn.ops import rounded_weights
from ceg_jax.progress import progress
from ceg_jax.settings import DecodeOptions, Settings
from ceg_jax.storage.tensors import Params
from ceg_jax.training.loop import DevPass, DevResult

T = TypeVar("T")

CHECKED_AT_ONCE = 64
MEMORY_ADVICE = "Lower decode.batch_size (--batch_size), or the number of beams or samples."
log = logging.getLogger(__name__)

STORIES_SHOWN = 4


def check_contexts(spec: Family, stories: Sequence[Story]) -> None:
    spec.check([Story(story.context, origin=story.origin) for story in stories])


def overlong_stories(stories: Sequence[Story], check: Callable[[Sequence[Story]], object]) -> dict[int, str]:
    """Returns why each story is too long, by its place.

    A check stops at the first, so a chunk that fails is gone through.
    """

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


def stories_at_once(spec: Family, options: DecodeOptions, mesh: Mesh, stories: int, host_count: int) -> int:
    """Returns the batch of one host, whose devices are `mesh`."""
    usual = options.batch_size or mesh.size * (spec.CPU_DECODING_BATCH if sharding.platform_of(mesh) == "cpu" else 64)
    return max(1, min(usual, -(-stories // host_count)))


def prediction_of(story: Story, endings: Sequence[str], options: DecodeOptions, **events: Any) -> Prediction:
    """`endings` is the one that was searched for, or the samples, of which it takes the one of minimum Bayes risk."""
    ending = endings[minimum_bayes_risk(endings) if len(endings) > 1 else 0]
    return Prediction(story.context, story.ending, ending, samples=tuple(endings) if options.samples else (), **events)


class Generator:
    """With several hosts, all must make the same calls. Each decodes its own stories, and all get every result."""

    def __init__(self, spec: Family, params: Params, options: DecodeOptions, stories: int) -> None:
        """`stories` is how many are coming, so that a few are not padded to a whole batch."""
        self._options = options
        mesh = sharding.local_mesh()
        self._per_host = stories_at_once(spec, options, mesh, stories, jax.process_count())
        self.batch_size = self._per_host * jax.process_count()
        devices = Devices(rounded_weights(sharding.replicate_locally(params), spec.compute), mesh)
        self.writer = spec.fused(mesh).writer(devices, options, self._per_host)

    def predictions(self, stories: Sequence[Story], title: str = "decoding") -> Iterator[Prediction]:
        return (only for [only], _ in self.decode(stories, [self._options], title))

    def decode(
        self, stories: Sequence[Story], decodings: Sequence[DecodeOptions], title: str, *, with_targets: bool = False
    ) -> Iterator[Decoded]:
        """Writes each story's ending once for each of `decodings`. Events, most of the work, are written only once."""
        return self.each(stories, lambda batch: self.writer.write(batch, decodings, with_targets), list[Decoded], title)

    def likelihoods(self, items: Sequence[tuple[Story, Sequence[str]]]) -> Iterator[list[Likelihood]]:
        """Scores each story's candidate endings."""
        return self.each(items, self.writer.likelihoods, list[list[Likelihood]], "scoring")

    def each(
        self, items: Sequence[T], work: Callable[[Sequence[T]], list[Any]], kind: Any, title: str
    ) -> Iterator[Any]:
        """Yields a result for each item. `work` gives those of a batch, and `kind` is the type of its list."""
        with progress(title, len(items), "stories") as advance:
            for start in range(0, len(items), self.batch_size):
                if any(hosts.gather(stop_requested())):
                    raise Stopped
                first = start + jax.process_index() * self._per_host
                mine = items[first : first + self._per_host]
                with sharding.explaining_out_of_memory(MEMORY_ADVICE):
                    results = list(itertools.chain(*hosts.gather(work(mine) if mine else [], kind)))
                advance(len(results))
                yield from results


def can_score_endings(spec: Family, settings: Settings, dev: Sequence[Story]) -> bool:
    """Tells whether the gold endings fit the model. They must, if their loss is to choose it."""
    try:
        spec.check(dev)
    except UserError:
        if settings.joint.select_by == "loss":
            raise
        return False
    return True


def dev_pass(spec: Family, settings: Settings, dev: Sequence[Story]) -> DevPass:
    """The loss is in nats a token, given only what the model has at test time: never the labelled events."""
    with_loss = can_score_endings(spec, settings, dev)
    if not with_loss:
        log.info("No dev loss is computed, since a gold dev ending does not fit the model.")

    kept = collections.defaultdict[int, dict[str, Any]](dict)  # for each of this host's batches

    def evaluate(params: Params) -> DevResult:
        generator, numbers = Generator(spec, params, settings.decode, len(dev)), itertools.count()

        def write(batch: Sequence[Story]) -> list[Decoded]:
            is_shown = batch[0] in dev[:STORIES_SHOWN]
            return generator.writer.write(batch, [settings.decode], with_loss, is_shown, kept[next(numbers)])

        results = list(generator.each(dev, write, list[Decoded], "dev"))
        predictions = [only for [only], _ in results]
        scores = score_endings([line.ending for line in predictions], [story.ending or "" for story in dev])
        if gold := [likelihood for _, likelihood in results if likelihood]:
            scores["loss"] = sum(each.nats for each in gold) / sum(each.tokens for each in gold)
        return DevResult(scores, [_as_text(line) for line in predictions[:STORIES_SHOWN]])

    return DevPass(evaluate, settings.joint.evals_per_epoch, settings.joint.select_by)


def _as_text(prediction: Prediction) -> str:
    """TensorBoard renders Markdown, which leaves an indented block as it is."""
    places = itertools.product(range(1, len(prediction.story) + 1), prediction.relations)
    events = [f"{number} {name}: {event}" for (number, name), event in zip(places, prediction.events, strict=True)]
    lines = [*prediction.story, f"Ending: {prediction.ending}", f"Gold: {prediction.target}", *events]
    return textwrap.indent("\n".join(map(printable, lines)), "    ")
