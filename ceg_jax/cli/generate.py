"""`ceg generate`."""

import argparse
import json
import logging
from collections.abc import Sequence
from contextlib import nullcontext

from ceg_jax import storage
from ceg_jax.cli.data_flags import add_data_flags, select_stories
from ceg_jax.cli.model_flags import add_decoding_flags, add_events_flag, decode_options, open_model
from ceg_jax.data.preview import announce, printable
from ceg_jax.data.records import Prediction
from ceg_jax.errors import UserError
from ceg_jax.evaluation.tables import render_table

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR", help="a saved model")
    parser.add_argument("--story", metavar="TEXT", help="the sentences that come before the ending")
    add_data_flags(parser, required=False)
    parser.add_argument("--output", type=storage.locate, metavar="DIR", help="also write predictions.jsonl here")
    parser.add_argument("--explain", action="store_true", help="rank the events by how much the ending needs each")
    add_events_flag(parser)
    add_decoding_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ceg_jax.data.endings import prediction_line
    from ceg_jax.data.stories import story_from_text
    from ceg_jax.evaluation.results import METRICS, PREDICTIONS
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
    from ceg_jax.families.generation import Generator, check_contexts
    from ceg_jax.families.saved import load_params
    from ceg_jax.pipeline import outputs

    check_contexts(spec, stories)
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
        for prediction, drops in results:
            print(_describe(prediction, drops), end="\n\n", flush=True)
            if args.output:
                line = json.loads(prediction_line(prediction)) | ({"drops": drops} if drops else {})
                lines.append(json.dumps(line, ensure_ascii=False) + "\n")
        if args.output:
            outputs.put_results(args.output, {PREDICTIONS: "".join(lines).encode()})


def _describe(prediction: Prediction, drops: Sequence[float] | None) -> str:
    lines = [f"{number}. {printable(sentence)}" for number, sentence in enumerate(prediction.story, 1)]
    places = [[str(number), name] for number in range(1, len(prediction.story) + 1) for name in prediction.relations]
    rows = [[*place, event] for place, event in zip(places, prediction.events, strict=True)]
    if drops:
        ranked = [
            [f"{drop:+.4f}", *row] for drop, row in sorted(zip(drops, rows, strict=True), key=lambda pair: -pair[0])
        ]
        lines += ["", render_table(["nats lost without it", "sentence", "relation", "event"], ranked)]
    elif rows:
        lines += ["", render_table(["sentence", "relation", "event"], rows)]
    lines += ["", *(f"Sample: {printable(sample)}" for sample in prediction.samples)]
    return "\n".join([*lines, f"Ending: {printable(prediction.ending)}"])
