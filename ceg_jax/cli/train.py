"""`ceg train`, which is also train.py."""

import argparse
import logging
from typing import Any

from ceg_jax.cli.model_flags import add_cluster_flags, start_jax
from ceg_jax.errors import UserError
from ceg_jax.interrupts import Stopped
from ceg_jax.storage.run_folder import STOPS, RunFolder

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    start = parser.add_mutually_exclusive_group(required=True)
    start.add_argument("--config", help="a config file, or a shipped one: joint, quickstart, ...")
    start.add_argument("--extend", metavar="RUN", help="train this finished run further, in a new --workdir")
    parser.add_argument("--workdir", help="the run's folder (runs/NAME, after the config)")
    parser.add_argument("--stop_after", choices=STOPS, help="stop after this stage")
    add_cluster_flags(parser)
    parser.epilog = "--config.KEY=VALUE changes a setting. Running the same command again continues the run."
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> None:
    from ceg_jax.baselines.former_choice import with_former_choice
    from ceg_jax.devices import hosts
    from ceg_jax.pipeline.config import load_settings, parse_overrides
    from ceg_jax.pipeline.experiment import default_workdir, run_experiment
    from ceg_jax.pipeline.extension import Extension

    overrides, extension = parse_overrides(args.overrides), None
    if args.config is None:
        if not args.workdir:
            raise UserError("--extend leaves that run as it is, so it needs a new --workdir.")
        extension = Extension(RunFolder.at(args.extend))
        settings, folder = extension.settings(overrides), RunFolder.at(args.workdir)
    else:
        folder = RunFolder.at(args.workdir or default_workdir(args.config))
        settings = load_settings(args.config, with_former_choice(overrides, [folder]))
    start_jax(args, saves=True)
    try:
        metrics = run_experiment(settings, folder, args.stop_after, extension)
    except Stopped:
        log.info("Stopped, with the work so far saved in %s. Run the same command again to continue.", folder.root)
        return
    if metrics is None:
        log.info("Stopped after the %s. Run it without --stop_after to continue in %s.", args.stop_after, folder.root)
    elif hosts.is_lead():
        print(_results(folder, metrics))
        log.info("The model is in %s, and its endings are in %s.", folder.model, folder.test)


def _results(folder: RunFolder, metrics: dict[str, Any]) -> str:
    """The sample's scores say little, so a run on it shows what the model writes."""
    from ceg_jax.data.endings import read_prediction_lines
    from ceg_jax.evaluation.results import PREDICTIONS, describe, describe_briefly, describe_story

    if not metrics["settings"].get("sample"):
        return describe(metrics)
    first = read_prediction_lines(folder.test / PREDICTIONS)[0]
    return f"{describe_story(first)}\n\n{describe_briefly(metrics)}"
