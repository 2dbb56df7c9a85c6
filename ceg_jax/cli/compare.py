"""`ceg compare`: systems in one table, with intervals and p-values for BLEU."""

import argparse
import logging

from ceg_jax.cli.system_flags import add_comparison_flags, add_system_flags, select_systems
from ceg_jax.evaluation.tables import FORMATS

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_system_flags(parser)
    add_comparison_flags(parser)
    parser.add_argument("--format", choices=FORMATS, default="text", help="default: text")


def run(args: argparse.Namespace) -> None:
    from ceg_jax.evaluation.comparison import compare, render_comparison, warnings
    from ceg_jax.evaluation.systems import locate

    systems = select_systems(args, locate(args.systems), copy=args.copy)
    comparison = compare(systems, baseline=args.baseline, published=args.published, seed=args.seed)
    print(render_comparison(comparison, args.format))
    for warning in warnings(comparison):
        logger.warning(warning)
