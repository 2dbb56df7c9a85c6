"""Testing a model: its endings, their scores, and its losses."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ceg_jax import sharding, storage
from ceg_jax.data.batches import Batches, Division, Packer
from ceg_jax.data.endings import prediction_line
from ceg_jax.data.records import Story
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.evaluation.results import METRICS, PREDICTIONS, scores_of
from ceg_jax.interrupts import Stopped, stop_requested
from ceg_jax.model.ceg import Params, losses
from ceg_jax.model.saved import ModelSpec
from ceg_jax.pipeline import texts
from ceg_jax.pipeline.generation import Generator, require_ending_writer
from ceg_jax.pipeline.resumable import write_lines
from ceg_jax.storage import Place

LOSS_STORIES_PER_DEVICE = 4


def labelled_losses(spec: ModelSpec, params: Params, stories: Sequence[Story]) -> dict[str, float | None]:
    """Token means over all the stories, given their labelled events. Those can give the ending away."""
    mesh = sharding.local_mesh()
    params = sharding.replicate_locally(params)
    batch_size = min(len(stories), LOSS_STORIES_PER_DEVICE * mesh.size)
    examples = texts.examples_of(texts.for_training(stories, spec), spec)
    packer = Packer(examples, Division.of(batch_size, mesh.size), with_text=spec.config.reads_text)
    batches = Batches(packer, batch_size=batch_size, epochs=1, seed=0)
    measure = jax.jit(functools.partial(losses, spec.config))

    sums = np.zeros((2, 2))
    for first in range(1, batches.steps + 1, jax.process_count()):
        if any(sharding.gather(stop_requested())):
            raise Stopped
        if (step := first + jax.process_index()) > batches.steps:
            continue
        found = measure(params, sharding.place_by_pack(batches[step], mesh))
        sums += [(float(part.nats), int(part.tokens)) if part else (0, 0) for part in (found.event, found.ending)]
    totals = np.sum(sharding.gather(sums.tolist()), axis=0).tolist()
    means = [nats / tokens if tokens else None for nats, tokens in totals]
    return {"event_loss": means[0], "ending_loss": means[1]}


def check_testable(spec: ModelSpec, stories: Sequence[Story]) -> None:
    require_ending_writer(spec)
    texts.check_fit((texts.for_generation(story, spec) for story in stories), spec)
    if stories[0].events is not None:
        texts.check_fit(texts.for_training(stories, spec), spec)


def score_model(
    spec: ModelSpec,
    params: Params,
    stories: Sequence[Story],
    ways: Mapping[Place, DecodeOptions],
    settings: dict[str, Any],
) -> list[dict[str, Any]]:
    """Writes both files into each folder, with its way of decoding, after any predictions that are there already."""
    options = list(ways.values())
    generator = Generator(spec, params, options[0], len(stories))
    write_lines(
        [folder / PREDICTIONS for folder in ways],
        stories,
        generator.batch_size,
        lambda rest: (list(map(prediction_line, found)) for found in generator.in_several_ways(rest, options, "test")),
    )
    parity = labelled_losses(spec, params, stories) if stories[0].events is not None else {}

    def score(folder: Place) -> dict[str, Any]:
        lines = storage.read_bytes(folder / PREDICTIONS).splitlines()
        scores = scores_of((json.loads(line)["ending"] for line in lines), stories)
        metrics = scores | parity | {"settings": settings | {"decode": dataclasses.asdict(ways[folder])}}
        storage.write_json(folder / METRICS, metrics)
        return metrics

    return sharding.on_lead(lambda: list(map(score, ways)))
