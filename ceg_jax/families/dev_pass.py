"""A dev pass: what a model in training writes for the dev stories, and how likely it finds their gold endings."""

import itertools
import logging
import textwrap
from collections.abc import Callable, Sequence

from ceg_jax.data.preview import printable
from ceg_jax.data.records import Prediction, Story
from ceg_jax.errors import UserError
from ceg_jax.evaluation.metrics import score_endings
from ceg_jax.families.base import Family
from ceg_jax.families.generation import Generator
from ceg_jax.nn.tensors import Params
from ceg_jax.settings import Settings
from ceg_jax.training.loop import DevResult

log = logging.getLogger(__name__)

STORIES_SHOWN = 4


def can_score_endings(spec: Family, settings: Settings, dev: Sequence[Story]) -> bool:
    """Whether the gold endings fit the model. They must, if their loss is to choose it."""
    try:
        spec.check(dev)
    except UserError:
        if settings.joint.select_by == "loss":
            raise
        return False
    return True


def dev_pass(spec: Family, settings: Settings, dev: Sequence[Story]) -> Callable[[Params], DevResult]:
    """The loss is in nats a token, given only what the model has at test time: never the labelled events."""
    with_loss = can_score_endings(spec, settings, dev)
    if not with_loss:
        log.info("No dev loss is computed, since a gold dev ending does not fit the model.")

    def evaluate(params: Params) -> DevResult:
        generator = Generator(spec, params, settings.decode, len(dev))
        results = list(generator.in_several_ways(dev, [settings.decode], "dev", with_targets=with_loss))
        predictions = [only for [only], _ in results]
        scores = score_endings([line.ending for line in predictions], [story.ending or "" for story in dev])
        if gold := [likelihood for _, likelihood in results if likelihood]:
            scores["loss"] = sum(each.nats for each in gold) / sum(each.tokens for each in gold)
        return DevResult(scores, [_as_text(line) for line in predictions[:STORIES_SHOWN]])

    return evaluate


def _as_text(prediction: Prediction) -> str:
    """TensorBoard renders Markdown, which leaves an indented block as it is."""
    places = itertools.product(range(1, len(prediction.story) + 1), prediction.relations)
    events = [f"{number} {name}: {event}" for (number, name), event in zip(places, prediction.events, strict=True)]
    lines = [*prediction.story, f"Ending: {prediction.ending}", f"Gold: {prediction.target}", *events]
    return textwrap.indent("\n".join(map(printable, lines)), "    ")
