"""`ceg reproduce`: every system of the paper's tables, over seeds, and then the tables."""

import argparse
import logging

from ceg_jax import storage
from ceg_jax.cli import launching
from ceg_jax.cli.data_flags import names, whole_number
from ceg_jax.errors import UserError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, metavar="DIR", help="the folder of all the runs and tables")
    parser.add_argument("--config", metavar="PRESET", help="for CEG and its ablations, such as gpu_80gb or tpu")
    parser.add_argument("--systems", type=names, metavar="A,B", help="default: the six systems and the six ablations")
    parser.add_argument("--seeds", type=whole_number, default=1, metavar="N", help="runs of each (%(default)s)")
    parser.add_argument("--dry_run", action="store_true", help="print the cost and each run's command, and run none")
    parser.epilog = (
        "--config.KEY=VALUE changes a setting of every system that reads it, and --config.FAMILY.KEY=VALUE of one "
        "family's. Running the same command again continues."
    )
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> int:
    from ceg_jax.experiments.paper_tables import write_results
    from ceg_jax.experiments.reproduction import PAPER, describe_cost, plan_reproduction, requests_for_glove
    from ceg_jax.pipeline.config import parse_overrides

    if not args.seeds:
        raise UserError("--seeds is how many runs each system gets, so it must be at least 1.")
    root = storage.locate(args.workdir)
    works = plan_reproduction(
        args.systems or list(PAPER["systems"]), args.seeds, parse_overrides(args.overrides), root, args.config
    )

    # Planning also checks every system's inputs, before any of them trains.
    waiting = [work for work in works if work.to_do]
    for work in waiting:
        if not storage.exists(work.plan_file):
            log.info("Estimating the cost of %s.", work.title)
            status, interrupted = launching.call(work.plan_arguments)
            if status or interrupted:
                return status
    if waiting:
        print(describe_cost(waiting), end="\n\n", flush=True)
    for request in requests_for_glove(works):
        log.warning(request)

    launches = [launch for work in works for launch in work.launches]
    if args.dry_run:
        print("\n".join(launch.command for launch in launches))
        return 0
    if (stopped := launching.launch_all(launches)) is not None:
        return stopped
    print(write_results(works, root))
    log.info("The tables are in %s, and the report is %s.", root / "tables", root / "report.html")
    return 0
