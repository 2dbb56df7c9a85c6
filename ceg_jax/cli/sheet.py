"""`ceg sheet`: a blind, shuffled sheet of endings for raters, and its key."""

import argparse
import logging

from ceg_jax import storage
from ceg_jax.cli.data_flags import whole_number
from ceg_jax.cli.system_flags import add_system_flags, select_systems
from ceg_jax.errors import UserError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_system_flags(parser)
    parser.add_argument(
        "--output", type=storage.locate, required=True, metavar="FILE.csv", help="the sheet, for the raters"
    )
    parser.add_argument(
        "--key", type=storage.locate, required=True, metavar="FILE.json", help="who wrote what; not for raters"
    )
    parser.add_argument("--stories", type=whole_number, default=200, metavar="N", help="how many (default: 200)")
    parser.add_argument("--seed", type=whole_number, default=0, metavar="N", help="for the draw (default: 0)")


def run(args: argparse.Namespace) -> None:
    from ceg_jax.evaluation.sheets import draw_key, write_sheet_and_key
    from ceg_jax.evaluation.systems import locate

    if args.output.suffix.lower() != ".csv":
        raise UserError(f"The sheet is a CSV file, so --output needs a name that ends in .csv, not {args.output}.")
    if not args.stories:
        raise UserError("--stories is at least 1.")
    key = draw_key(select_systems(args, locate(args.systems)), args.stories, args.seed)
    write_sheet_and_key(key, args.output, args.key)
    drawn = len({item.story for item in key.items})
    if drawn < args.stories:
        logger.warning("There are only %d stories, not %d, so the sheet has them all.", drawn, args.stories)
    logger.info("Wrote %s: %d endings of %d stories. Give each rater a copy.", args.output, len(key.items), drawn)
    logger.info("Wrote %s. Keep it from the raters; `ceg ratings` needs it.", args.key)
