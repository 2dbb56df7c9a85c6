"""Testing a model: its endings, their scores, and its losses."""

import dataclasses
import itertools
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ceg_jax import storage
from ceg_jax.batching.batches import Batches
from ceg_jax.data.endings import prediction_line
from ceg_jax.data.leftovers import LOWERCASE_ADVICE
from ceg_jax.data.likelihoods import LIKELIHOODS, likelihood_line, read_likelihoods
from ceg_jax.data.records import Prediction, Story
from ceg_jax.decoding.resumable import write_lines
from ceg_jax.decoding.writer import Devices
from ceg_jax.devices import hosts, sharding
from ceg_jax.errors import UserError
from ceg_jax.evaluation.results import METRICS, PREDICTIONS, Scoring
from ceg_jax.family.base import Family
from ceg_jax.family.generation import Generator, check_contexts
from ceg_jax.interrupts import Stopped, stop_requested
from ceg_jax.progress import progress
from ceg_jax.settings import DecodeOptions
from ceg_jax.storage import Place
from ceg_jax.storage.tensors import Params

log = logging.getLogger(__name__)


def mean_losses(spec: Family, params: Params, stories: Sequence[Story]) -> dict[str, float]:
    """Returns each term's mean over all the stories, given any labelled events. Those can give the ending away."""
    mesh = sharding.local_mesh()
    params = sharding.replicate_locally(params)
    batch_size = min(len(stories), spec.CPU_DECODING_BATCH * mesh.size)
    batches = Batches(
        spec.packer(spec.examples(stories), batch_size, mesh.size), batch_size=batch_size, epochs=1, seed=0
    )

    def terms(params: Params, batch: Any) -> Any:
        return jax.tree.map(jnp.atleast_1d, spec.loss(params, batch, None))  # one entry for each device

    devices, sums = Devices(params, mesh), []
    with progress("losses", batches.steps, "batches") as advance:
        for first in range(1, batches.steps + 1, jax.process_count()):
            if any(hosts.gather(stop_requested())):
                raise Stopped
            if (step := first + jax.process_index()) <= batches.steps:
                batch = batches.packer.batch(batches.stories(step), batches.shapes)
                found = jax.device_get(devices.call(terms, batch))
                sums.append({name: (float(term.sum.sum()), float(term.count.sum())) for name, term in found.items()})
            advance(min(jax.process_count(), batches.steps + 1 - first))
    steps = list(itertools.chain(*hosts.gather(sums)))
    totals = {name: np.sum([step[name] for step in steps], axis=0).tolist() for name in steps[0]}
    return {f"{name}_loss": total / max(count, 1) for name, (total, count) in totals.items()}


def check_testable(spec: Family, stories: Sequence[Story]) -> None:
    check_contexts(spec, stories)
    if _are_labelled(stories):
        spec.examples(stories)


def _are_labelled(stories: Sequence[Story]) -> bool:
    return all(story.is_labelled for story in stories)


def score_model(
    spec: Family,
    params: Params,
    stories: Sequence[Story],
    decodings: Mapping[Place, DecodeOptions],
    settings: dict[str, Any],
    scoring: Scoring,
) -> list[dict[str, Any]]:
    """Writes the results into each folder, with its way of decoding, after any lines that are there already."""
    options, with_targets = list(decodings.values()), _reads_targets(spec, stories)
    generator = Generator(spec, params, options[0], len(stories))

    def lines(rest: Sequence[Story]) -> Iterator[list[str]]:
        for predictions, likelihood in generator.decode(rest, options, "test", with_targets=with_targets):
            shared = [likelihood_line(predictions[0], likelihood)] * len(decodings) if likelihood else []
            yield [*map(prediction_line, predictions), *shared]

    names = (PREDICTIONS, LIKELIHOODS) if with_targets else (PREDICTIONS,)
    write_lines([folder / name for name in names for folder in decodings], stories, generator.batch_size, lines)
    parity = mean_losses(spec, params, stories) if _are_labelled(stories) else {}

    def score(folder: Place) -> dict[str, Any]:
        endings = [json.loads(line)["ending"] for line in storage.read_bytes(folder / PREDICTIONS).splitlines()]
        if "".join(endings).islower() and not "".join(story.ending or "" for story in stories).islower():
            log.warning("The endings in %s are all in lower case. %s", folder, LOWERCASE_ADVICE)
        written = [Prediction(s.context, s.ending, ending) for s, ending in zip(stories, endings, strict=True)]
        scores = scoring.scores(written, read_likelihoods(folder / LIKELIHOODS, written) if with_targets else ())
        metrics = scores | parity | {"settings": settings | {"decode": dataclasses.asdict(decodings[folder])}}
        storage.write_json(folder / METRICS, metrics)
        return metrics

    return hosts.on_lead(lambda: list(map(score, decodings)))


def _reads_targets(spec: Family, stories: Sequence[Story]) -> bool:
    """Only perplexity needs the gold endings to fit the model."""
    try:
        spec.check(stories)
    except UserError as error:
        log.warning("No perplexity is computed. %s", error)
        return False
    return True
