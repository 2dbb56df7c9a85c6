"""`ceg compare`: systems in one table, with intervals and p-values."""

import argparse
import logging

from ceg_jax.cli.system_flags import add_comparison_flags, add_system_flags, compare_systems, select_systems
from ceg_jax.evaluation.tables import FORMATS

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_system_flags(parser)
    add_comparison_flags(parser)
    parser.add_argument("--format", choices=FORMATS, default="text", help="default: text")


def run(args: argparse.Namespace) -> None:
    from ceg_jax.evaluation.comparison import render_comparison, warnings
    from ceg_jax.evaluation.systems import locate, with_floors

    systems = with_floors(select_systems(args, locate(args.systems)), copy=args.copy, fixed=args.fixed)
    comparison = compare_systems(args, systems)
    print(render_comparison(comparison, args.format))
    for warning in warnings(comparison):
        logger.warning(warning)
