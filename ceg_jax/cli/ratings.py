"""`ceg ratings`: each system's mean ratings and the raters' agreement, from filled sheets."""

import argparse
import logging

from ceg_jax import storage
from ceg_jax.evaluation.tables import FORMATS, render_table

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sheets", nargs="+", type=storage.locate, metavar="SHEET", help="a filled sheet for each rater, as CSV"
    )
    parser.add_argument(
        "--key", type=storage.locate, required=True, metavar="FILE.json", help="the key that `ceg sheet` wrote"
    )
    parser.add_argument("--format", choices=FORMATS, default="text", help="default: text")


def run(args: argparse.Namespace) -> None:
    from ceg_jax.evaluation.ratings import read_sheets, summarise
    from ceg_jax.evaluation.sheets import SCALES, read_key

    key = read_key(args.key)
    raters = read_sheets(args.sheets, key)
    scales = [summarise(raters, key, scale) for scale in SCALES]
    rows = [[system, *(_figure(scale.means.get(system)) for scale in scales)] for system in key.systems]
    rows += [
        ["Stories", *(str(scale.stories) for scale in scales)],
        ["Krippendorff's alpha", *(_figure(scale.alpha) for scale in scales)],
        ["Exact agreement", *(_figure(scale.exact_agreement) for scale in scales)],
    ]
    title = "System (sample data)" if key.is_sample else "System"
    print(render_table([title, *map(str.capitalize, SCALES)], rows, args.format))
    if any(scale.alpha is None for scale in scales):
        logger.warning("Alpha needs two raters of the same endings, and ratings that are not all the same.")


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"
