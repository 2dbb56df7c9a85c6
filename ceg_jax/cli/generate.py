"""`ceg generate`."""

import argparse
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from ceg_jax import storage
from ceg_jax.cli.data_flags import add_data_flags, select_stories
from ceg_jax.cli.model_flags import add_decoding_flags, add_events_flag, decode_options, open_model
from ceg_jax.data.preview import announce, printable
from ceg_jax.data.records import Prediction, Story
from ceg_jax.decoding.options import GIVEN_CHOICES
from ceg_jax.errors import UserError

if TYPE_CHECKING:
    from ceg_jax.families.base import Family

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR", help="a saved model")
    parser.add_argument("--story", metavar="TEXT", help="the sentences that come before the ending")
    add_data_flags(parser, required=False)
    parser.add_argument("--output", type=storage.locate, metavar="DIR", help="also write predictions.jsonl here")
    parser.add_argument("--explain", action="store_true", help="rank the events by how much the ending needs each")
    parser.add_argument(
        "--skip_overlong", action="store_true", help="give a story that is too long for the model an empty ending"
    )
    add_events_flag(parser)
    add_decoding_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ceg_jax.data.endings import prediction_line
    from ceg_jax.data.stories import story_from_text
    from ceg_jax.evaluation.results import METRICS, PREDICTIONS, describe_story
    from ceg_jax.run_folder import require_outside_runs

    if (args.story is None) == (args.data is None):
        raise UserError("Give either --story or --data.")
    if args.output:
        require_outside_runs(args.output)
        if storage.exists(args.output / METRICS):
            raise UserError(f"{args.output} holds an evaluation, whose predictions this would replace. Choose another.")
    options = decode_options(args)
    if args.data:
        stories = select_stories(args, with_endings=False).stories
    else:
        stories = [story_from_text(args.story)]
        announce("1 story from --story", stories[0])
    spec = open_model(args)

    from ceg_jax.families.ceg.decoding.stories import EventGenerator
    from ceg_jax.families.generation import Generator
    from ceg_jax.families.saved import load_params
    from ceg_jax.pipeline import outputs

    skipped, all_stories = _skipped(args, spec, stories), stories
    stories = [story for place, story in enumerate(all_stories) if place not in skipped]
    if args.events == "generated" and spec.relations and any(story.events for story in stories):
        log.warning("The events in %s are not read: the model infers its own. --events=given reads them.", args.data)
    stories = spec.with_events(stories, args.events, options, from_file=True)
    if args.explain and (args.events == "none" or not spec.relations):
        raise UserError(f"{args.model} reads no events, so there is nothing to explain.")
    model = spec, load_params(storage.locate(args.model), spec), options, len(stories)
    results = (
        EventGenerator(*model).explained(stories)
        if args.explain
        else ((prediction, None) for prediction in Generator(*model).predictions(stories))
    )
    with outputs.lock(args.output) if args.output else nullcontext():
        lines = []
        for place, story in enumerate(all_stories):
            if place in skipped:
                prediction, drops = Prediction(story.context, story.ending, ""), None
                shown = f"Skipped: {printable(story.origin)}"
            else:
                prediction, drops = next(results)
                shown = describe_story(prediction, drops)
            print(shown, end="\n\n", flush=True)
            if args.output:
                lines.append(prediction_line(prediction, drops=drops, skipped=skipped.get(place)) + "\n")
        next(results, None)  # so that its progress bar closes
        if args.output:
            outputs.put_results(args.output, {PREDICTIONS: "".join(lines).encode()})


def _skipped(args: argparse.Namespace, spec: "Family", stories: Sequence[Story]) -> dict[int, str]:
    """Why each is too long, by its place."""
    from ceg_jax.families.generation import check_contexts, overlong_stories

    def check(part: Sequence[Story]) -> None:
        check_contexts(spec, part)
        if args.events in GIVEN_CHOICES and spec.relations and (own := [story for story in part if story.events]):
            spec.with_events(own, "given", decode_options(args), from_file=True)

    causes = overlong_stories(stories, check)
    if causes and (not args.skip_overlong or len(causes) == len(stories)):
        advice = "" if len(causes) == len(stories) else f" --skip_overlong skips all such stories ({len(causes):,})."
        raise UserError(causes[min(causes)] + advice)
    for cause in causes.values():
        log.warning("Skipped %s", cause.removesuffix(" Shorten it or leave it out."))
    return causes
