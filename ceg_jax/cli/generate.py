"""`ceg generate`."""

import argparse
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ceg_jax import storage
from ceg_jax.cli.data_flags import add_data_flags, select_stories
from ceg_jax.cli.model_flags import add_decoding_flags, add_events_flag, open_model
from ceg_jax.cli.served_flags import ServedBaseline, add_server_flags, asking_into, refuse_unread_flags
from ceg_jax.data.fingerprints import count_seen
from ceg_jax.data.preview import announce, printable
from ceg_jax.data.records import Prediction, Story
from ceg_jax.errors import UserError
from ceg_jax.settings import GIVEN_CHOICES, DecodeOptions
from ceg_jax.storage import Place

if TYPE_CHECKING:
    from ceg_jax.family.base import Family

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR", help="a saved model, or a model's name on --server")
    parser.add_argument("--story", metavar="TEXT", help="the sentences that come before the ending")
    add_data_flags(parser, required=False)
    parser.add_argument("--output", type=storage.locate, metavar="DIR", help="also write predictions.jsonl here")
    parser.add_argument("--explain", action="store_true", help="rank the events by how much the ending needs each")
    parser.add_argument(
        "--skip_overlong", action="store_true", help="give a story that is too long for the model an empty ending"
    )
    add_events_flag(parser, None)
    add_decoding_flags(parser)
    add_server_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ceg_jax.data.endings import has_predicted_events, prediction_line
    from ceg_jax.data.stories import story_from_text
    from ceg_jax.evaluation.results import METRICS, SEEN, describe_story
    from ceg_jax.storage.run_folder import require_outside_runs

    refuse_unread_flags(args)
    if (args.story is None) == (args.data is None):
        raise UserError("Give either --story or --data.")
    if args.output:
        require_outside_runs(args.output)
        if storage.exists(args.output / METRICS):
            raise UserError(f"{args.output} holds an evaluation, whose predictions this would replace. Choose another.")
    # A prediction's events are there to be edited. Labels can hold the ending, so they are read only when asked for.
    predicted = args.events in GIVEN_CHOICES if args.events else bool(args.data) and has_predicted_events(args.data)
    selection = select_stories(args, with_endings=False, predicted=predicted) if args.data else None
    all_stories = selection.stories if selection else [story_from_text(args.story)]
    if not selection:
        announce("1 story from --story", all_stories[0])
    if args.server:
        return _generate_served(ServedBaseline.of(args, all_stories, selection), args.output)
    spec, options = open_model(args)

    from ceg_jax.ceg.family import with_events
    from ceg_jax.ceg.writer import explained
    from ceg_jax.family.generation import Generator
    from ceg_jax.family.saved import load_params, load_seen
    from ceg_jax.pipeline.outputs import draft_name

    events = args.events or ("given" if predicted and spec.relations else "generated")
    if not args.events and spec.relations and any(story.events for story in all_stories):
        log.info(
            "The events in %s are %s.", args.data, "read" if predicted else "labels, which only --events=given reads"
        )
    skipped = _skipped(args, spec, all_stories, events)
    kept = [story for place, story in enumerate(all_stories) if place not in skipped]
    stories = with_events(spec, kept, events, options, from_file=True)
    if args.explain and (events == "none" or not spec.relations):
        raise UserError(f"{args.model} reads no events, so there is nothing to explain.")
    model = storage.locate(args.model)
    generator = Generator(spec, load_params(model, spec), options, len(stories))

    def lines(rest: Sequence[Story]) -> Iterator[list[str]]:
        """Prints each story as it is written."""
        first = len(all_stories) - len(rest)
        # It starts with a whole batch, so that every story has the same neighbours as in an unbroken run.
        done = first - sum(place < first for place in skipped)
        asked = stories[done - done % generator.batch_size :]
        found = explained(generator, asked) if args.explain else ((one, None) for one in generator.predictions(asked))
        results = itertools.islice(found, done % generator.batch_size, None)
        for place, story in enumerate(rest, first):
            if place in skipped:
                prediction, drops = Prediction(story.context, story.ending, ""), None
                shown = f"Skipped: {printable(story.origin)}"
            else:
                prediction, drops = next(results)
                shown = describe_story(prediction, drops)
            print(shown, end="\n\n", flush=True)
            yield [prediction_line(prediction, drops=drops, skipped=skipped.get(place))]
        next(results, None)  # so that its progress bar closes

    if args.output:
        settings = {"model": args.model, "dtype": spec.compute.dtype, "precision": spec.compute.precision}
        settings |= {"events": events, "decode": dataclasses.asdict(options)}
        draft = draft_name(model, spec, all_stories, {"": options}, events, "generate", args.explain)
        record = {"stories": len(all_stories), SEEN: count_seen(all_stories, load_seen(model)), "settings": settings}
        _save(args.output / draft, all_stories, lines, record)
    else:
        for _ in lines(all_stories):
            pass


def _generate_served(baseline: ServedBaseline, output: Place | None) -> None:
    from ceg_jax.data.endings import GENERATION
    from ceg_jax.evaluation.results import PREDICTIONS, describe_story
    from ceg_jax.pipeline import outputs

    folder = output or baseline.default_folder
    with asking_into(folder):
        predictions, lines, settings = baseline.write(folder)
        if output:
            record = {"stories": len(predictions), "settings": settings}
            outputs.put_results(output, {PREDICTIONS: lines, GENERATION: storage.json_bytes(record)})
        print(*map(describe_story, predictions), sep="\n\n")


def _save(
    draft: Place,
    stories: Sequence[Story],
    lines: Callable[[Sequence[Story]], Iterator[list[str]]],
    record: dict[str, Any],
) -> None:
    """Continues any lines that the draft holds, and then moves it into the folder around it."""
    from ceg_jax.data.endings import GENERATION
    from ceg_jax.decoding.resumable import write_lines
    from ceg_jax.evaluation.results import PREDICTIONS
    from ceg_jax.interrupts import Stopped, deferring_interrupts
    from ceg_jax.pipeline import outputs

    with outputs.lock(draft.parent), deferring_interrupts():
        try:
            write_lines([draft / PREDICTIONS], stories, 1, lines)
        except Stopped:
            log.info("Stopped, with the work so far saved in %s. Run the same command again to continue.", draft.parent)
            return
        storage.write_json(draft / GENERATION, record)
        outputs.finish(draft, [""])


def _skipped(args: argparse.Namespace, spec: "Family", stories: Sequence[Story], events: str) -> dict[int, str]:
    """Returns why each skipped story is too long, by its place."""
    from ceg_jax.ceg.family import with_events
    from ceg_jax.family.generation import check_contexts, overlong_stories

    def check(part: Sequence[Story]) -> None:
        check_contexts(spec, part)
        if events in GIVEN_CHOICES and spec.relations and (own := [story for story in part if story.events]):
            with_events(spec, own, "given", DecodeOptions(), from_file=True)

    causes = overlong_stories(stories, check)
    if causes and (not args.skip_overlong or len(causes) == len(stories)):
        advice = "" if len(causes) == len(stories) else f" --skip_overlong skips all such stories ({len(causes):,})."
        raise UserError(causes[min(causes)] + advice)
    for cause in causes.values():
        log.warning("Skipped %s", cause.removesuffix(" Shorten it or leave it out."))
    return causes
