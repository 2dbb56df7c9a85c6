"""`ceg report`: one HTML page of scores, training curves and stories."""

import argparse
import logging

from ceg_jax import storage
from ceg_jax.cli.system_flags import add_comparison_flags, add_system_flags, compare_systems, select_systems
from ceg_jax.errors import UserError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_system_flags(parser)
    add_comparison_flags(parser)
    parser.add_argument(
        "--output", type=storage.locate, required=True, metavar="FILE.html", help="replaced if it exists"
    )


def run(args: argparse.Namespace) -> None:
    from ceg_jax.evaluation.comparison import warnings
    from ceg_jax.evaluation.report import render_report
    from ceg_jax.evaluation.systems import locate, with_floors

    if args.output.suffix.lower() not in (".html", ".htm") or args.output.is_dir():
        raise UserError(f"--output names the page's file, such as report.html, and {args.output} is not one.")
    locations = locate(args.systems)
    for location in locations:
        if location.is_unfinished:
            logger.warning("%s has not finished, so the page has only its curves.", location.path)
    systems = select_systems(args, [location for location in locations if not location.is_unfinished])
    systems = with_floors(systems, copy=args.copy, fixed=args.fixed)
    comparison = None
    if systems:
        comparison = compare_systems(args, systems)
        for warning in warnings(comparison):
            logger.warning(warning)
    with storage.replacing_file(args.output) as file:
        file.write(render_report(locations, systems, comparison))
    logger.info("Wrote %s.", args.output)
