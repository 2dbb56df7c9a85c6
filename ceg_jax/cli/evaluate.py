"""`ceg evaluate`, which is also evaluate.py."""

import argparse
import itertools
import logging
import shutil
from pathlib import Path
from typing import Any

from ceg_jax.cli.data_flags import Selection, add_data_flags, select_stories
from ceg_jax.cli.model_flags import add_cluster_flags, add_decoding_flags, decode_options, open_model, other_way
from ceg_jax.errors import UserError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    scored = parser.add_mutually_exclusive_group(required=True)
    scored.add_argument("--model", metavar="DIR", help="a saved model")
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
    add_decoding_flags(parser)
    add_cluster_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ceg_jax.evaluation.results import describe

    if args.also and not args.model:
        raise UserError("--also needs --model.")
    for output, metrics in (_score_model(args) if args.model else _score_predictions(args)).items():
        if log.isEnabledFor(logging.INFO):  # on the lead host
            print(describe(metrics), flush=True)
            log.info("These scores and their endings are in %s.", output)


def _score_predictions(args: argparse.Namespace) -> dict[Path, dict[str, Any]]:
    from ceg_jax.data.endings import prediction_line, read_predictions
    from ceg_jax.evaluation.results import METRICS, PREDICTIONS, scores_of
    from ceg_jax.files import replacing_file, write_json

    selection = select_stories(args)
    predictions = read_predictions(Path(args.predictions), selection.stories, available=selection.available)
    metrics = scores_of((prediction.ending for prediction in predictions), selection.stories)
    metrics["settings"] = {"predictions": args.predictions} | _data_settings(args, selection)
    output = _output_folder(args)
    if (output / PREDICTIONS).resolve() == Path(args.predictions).resolve():
        raise UserError(f"--output={output} would overwrite the predictions that are being scored. Choose another.")
    with replacing_file(output / PREDICTIONS) as file:
        file.writelines(prediction_line(prediction) + "\n" for prediction in predictions)
    write_json(output / METRICS, metrics)
    return {output: metrics}


def _score_model(args: argparse.Namespace) -> dict[Path, dict[str, Any]]:
    options = decode_options(args)
    ways = {"": options} | dict(other_way(options, text) for text in args.also)
    spec = open_model(args)

    from ceg_jax import sharding
    from ceg_jax.evaluation.results import METRICS, PREDICTIONS
    from ceg_jax.model.saved import load_params
    from ceg_jax.pipeline.testing import check_testable, score_ways
    from ceg_jax.pipeline.texts import story_fingerprint

    selection = select_stories(args)
    if spec.provenance.get("first_story", "") in map(story_fingerprint, selection.source.split(selection.split)):
        log.warning(
            "The model was trained on these stories of %s, so these scores flatter it. Try --split=test.", args.data
        )
    check_testable(spec, selection.stories)
    params = load_params(Path(args.model), spec)
    settings = (
        {"model": args.model} | _data_settings(args, selection) | {"dtype": args.dtype, "precision": args.precision}
    )

    # Earlier results in the folder stay until the new ones are whole.
    output = Path(sharding.on_lead(lambda: str(_output_folder(args))))
    draft = output / ".draft"
    sharding.on_lead(lambda: shutil.rmtree(draft, ignore_errors=True))
    found = score_ways(spec, params, selection.stories, {draft / way: ways[way] for way in ways}, settings)
    if sharding.is_lead():
        for way in ways:
            (output / way).mkdir(exist_ok=True)
            (output / way / METRICS).unlink(missing_ok=True)
            for name in (PREDICTIONS, METRICS):
                (draft / way / name).replace(output / way / name)
        shutil.rmtree(draft)
    return {output / way: metrics for way, metrics in zip(ways, found, strict=True)}


def _data_settings(args: argparse.Namespace, selection: Selection) -> dict[str, Any]:
    return {"data": args.data, "split": selection.split, "limit": args.limit, "sample": selection.source.is_sample}


def _output_folder(args: argparse.Namespace) -> Path:
    from ceg_jax.run_folder import require_outside_runs

    if args.output:
        require_outside_runs(output := Path(args.output))
        output.mkdir(parents=True, exist_ok=True)
        return output
    output = next(path for n in itertools.count(1) if not (path := Path(f"runs/evaluation-{n}")).exists())
    output.mkdir(parents=True)
    return output
