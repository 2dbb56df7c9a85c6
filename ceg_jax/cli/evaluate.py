"""`ceg evaluate`, which is also evaluate.py."""

import argparse
import dataclasses
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ceg_jax import storage
from ceg_jax.cli.data_flags import Selection, add_data_flags, select_stories
from ceg_jax.cli.model_flags import (
    add_cluster_flags,
    add_decoding_flags,
    add_events_flag,
    open_model,
    other_decoding,
)
from ceg_jax.cli.scoring_flags import add_as_written_flag, add_scoring_flags, scoring_of
from ceg_jax.cli.served_flags import ServedBaseline, add_server_flags, asking_into, refuse_unread_flags
from ceg_jax.data.records import Prediction
from ceg_jax.errors import UserError
from ceg_jax.settings import GIVEN_CHOICES
from ceg_jax.storage import Place
from ceg_jax.storage.run_folder import require_outside_runs

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    scored = parser.add_mutually_exclusive_group(required=True)
    scored.add_argument("--model", metavar="DIR", help="a saved model, or a model's name on --server")
    scored.add_argument("--predictions", metavar="FILE", help="predictions.jsonl, or one ending a line")
    add_data_flags(parser, required=True)
    parser.add_argument(
        "--output", metavar="DIR", help="for metrics.json and predictions.jsonl (a new folder in runs/)"
    )
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        metavar="beams=4,length_penalty=2",
        help="also write the endings this way, from the same events, into a subfolder; may be repeated",
    )
    add_events_flag(parser, "generated")
    add_as_written_flag(parser)
    add_scoring_flags(parser)
    add_decoding_flags(parser)
    add_server_flags(parser)
    add_cluster_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ceg_jax.evaluation.results import describe

    refuse_unread_flags(args)
    if args.also and not args.model:
        raise UserError("--also needs --model.")
    if args.events != "generated" and not args.model:
        raise UserError("--events needs --model.")
    output = storage.locate(args.output) if args.output else None
    if output:
        require_outside_runs(output)
    score = _score_served if args.server else _score_model if args.model else _score_predictions
    for folder, metrics in score(args, output).items():
        if log.isEnabledFor(logging.INFO):  # on the lead host
            print(describe(metrics, args.metrics), flush=True)
            log.info("These scores and their endings are in %s.", folder)


def _score_predictions(args: argparse.Namespace, output: Place | None) -> dict[Place, dict[str, Any]]:
    from ceg_jax.data.endings import is_vouched_for, prediction_line, read_predictions
    from ceg_jax.evaluation.conditions import read_conditions
    from ceg_jax.evaluation.results import METRICS, PREDICTIONS, SEEN
    from ceg_jax.pipeline import outputs

    selection, file = select_stories(args), storage.locate(args.predictions)
    predictions = read_predictions(file, selection.stories, available=selection.available, as_written=args.as_written)
    metrics = scoring_of(args, selection.available).scores(predictions)
    metrics["settings"] = {"predictions": args.predictions} | _data_settings(args, selection)
    metrics["settings"]["as_written"] = args.as_written or is_vouched_for(file)
    if file.name == PREDICTIONS:  # what made these endings unfair still does
        earlier = read_conditions(file.parent)
        metrics["settings"]["events"] = earlier.settings.events
        if earlier.settings.served:
            metrics["settings"]["served"] = earlier.settings.served.model_dump()
        if (seen := earlier.seen_in_training) and seen < earlier.stories != len(predictions):
            raise UserError(
                f"The model was trained on {seen:,} of the {earlier.stories:,} stories of {file}, and it is not known "
                "on how many of these. Score them all, or use `ceg compare --limit`, which gives the bounds."
            )
        metrics[SEEN] = seen and min(seen, len(predictions))
    output = output or outputs.default_folder()
    if storage.is_same(output / PREDICTIONS, file):
        raise UserError(f"--output={output} would overwrite the predictions that are being scored. Choose another.")
    lines = "".join(prediction_line(prediction) + "\n" for prediction in predictions)
    with outputs.lock(output):
        outputs.put_results(output, {PREDICTIONS: lines.encode(), METRICS: storage.json_bytes(metrics)})
    return {output: metrics}


def _score_served(args: argparse.Namespace, output: Place | None) -> dict[Place, dict[str, Any]]:
    from ceg_jax.evaluation.results import METRICS, PREDICTIONS
    from ceg_jax.pipeline import outputs

    selection = select_stories(args)
    baseline, scoring = ServedBaseline.of(args, selection.stories, selection), scoring_of(args, selection.available)
    scoring.targets([Prediction(s.context, s.ending, "") for s in selection.stories])  # a wrong file shows now
    output = output or baseline.default_folder
    with asking_into(output):
        predictions, lines, settings = baseline.write(output)
        metrics = scoring.scores(predictions) | {"settings": settings | _data_settings(args, selection)}
        outputs.put_results(output, {PREDICTIONS: lines, METRICS: storage.json_bytes(metrics)})
        return {output: metrics}
    return {}


def _score_model(args: argparse.Namespace, given: Place | None) -> dict[Place, dict[str, Any]]:
    spec, options = open_model(args)
    decodings = {"": options} | dict(other_decoding(options, text) for text in args.also)

    from ceg_jax.ceg.family import with_events
    from ceg_jax.data.fingerprints import story_fingerprint
    from ceg_jax.devices import hosts
    from ceg_jax.family.saved import load_params, load_seen
    from ceg_jax.interrupts import Stopped, deferring_interrupts
    from ceg_jax.pipeline import outputs
    from ceg_jax.pipeline.scoring import check_testable, score_model

    selection, model = select_stories(args, predicted=args.events in GIVEN_CHOICES), storage.locate(args.model)
    # A model of format version 1 or 2 records only its first story, so its stories cannot be counted.
    if spec.provenance.get("first_story", "") in map(story_fingerprint, selection.source.split(selection.split)):
        log.warning(
            "The model was trained on these stories of %s, so these scores flatter it. Try --split=test.", args.data
        )
    check_testable(spec, selection.stories)
    stories = with_events(spec, selection.stories, args.events, options, from_file=True)
    scoring = dataclasses.replace(scoring_of(args, selection.available, beside_jax=True), seen=load_seen(model))
    scoring.targets([Prediction(story.context, story.ending, "") for story in stories])  # a wrong file shows now
    params = load_params(model, spec)
    settings = {"model": args.model} | _data_settings(args, selection)
    settings |= {"dtype": spec.compute.dtype, "precision": spec.compute.precision, "events": args.events}

    draft = outputs.draft_name(model, spec, stories, decodings, args.events)
    output = given or Path(hosts.on_lead(lambda: str(outputs.default_folder(draft))))
    with ExitStack() as stack:
        hosts.on_lead(lambda: stack.enter_context(outputs.lock(output)))
        stack.enter_context(deferring_interrupts())
        drafts = {outputs.subfolder(output / draft, name): decodings[name] for name in decodings}
        try:
            found = score_model(spec, params, stories, drafts, settings, scoring)
        except Stopped:
            log.info(
                "Stopped, with the work so far saved in %s. Any scores there are from an earlier evaluation. "
                "Run the same command again to continue.",
                output,
            )
            return {}
        hosts.on_lead(lambda: outputs.finish(output / draft, decodings))
    return {outputs.subfolder(output, name): metrics for name, metrics in zip(decodings, found, strict=True)}


def _data_settings(args: argparse.Namespace, selection: Selection) -> dict[str, Any]:
    used = {"data": args.data, "split": selection.split, "limit": args.limit, "sample": selection.source.is_sample}
    return used | ({"references": list(map(str, args.references))} if args.references else {})
