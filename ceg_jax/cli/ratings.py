"""`ceg ratings`: each system's mean ratings with their significance, and the raters' agreement, from filled sheets."""

import argparse
import logging
from itertools import zip_longest
from typing import TYPE_CHECKING

from ceg_jax import storage
from ceg_jax.cli.data_flags import whole_number
from ceg_jax.data.preview import printable
from ceg_jax.evaluation.significance import (
    DIFFERENCE_TITLES,
    FEW_STORIES,
    FEW_STORIES_NOTE,
    TEST_COLUMNS,
    baseline_place,
)
from ceg_jax.evaluation.tables import FORMATS, render_table, with_notes

if TYPE_CHECKING:
    from ceg_jax.evaluation.ratings import Summary

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sheets", nargs="+", type=storage.locate, metavar="SHEET", help="a filled sheet for each rater, as CSV"
    )
    parser.add_argument(
        "--key", type=storage.locate, required=True, metavar="FILE.json", help="the key that `ceg sheet` wrote"
    )
    parser.add_argument("--baseline", metavar="NAME", help="the system to test the others against (default: the first)")
    parser.add_argument("--seed", type=whole_number, default=0, metavar="N", help="for the bootstrap (default: 0)")
    parser.add_argument("--format", choices=FORMATS, default="text", help="default: text")
    parser.add_argument(
        "--output",
        type=storage.locate,
        metavar="DIR",
        help="for each system's rated endings, which `ceg compare` reads",
    )


def run(args: argparse.Namespace) -> None:
    from ceg_jax.evaluation.ratings import MODEL_RATED, read_sheets, summarise, write_rated_systems
    from ceg_jax.evaluation.sheets import SCALES, read_key

    key = read_key(args.key)
    baseline = baseline_place(key.systems, args.baseline or None)
    raters, models = read_sheets(args.sheets, key)
    prefix = MODEL_RATED if models else ""
    scales = {prefix + name: summarise(raters, key, name, baseline, args.seed) for name in SCALES}
    if args.output:
        stories = write_rated_systems(raters, key, models, args.output)
        logger.info("Wrote %d stories to %s, for `ceg compare --metrics=%s`.", stories, args.output, ",".join(scales))
    summaries = scales.values()
    rows = [[name, *(_figure(s.means[name].score.value) if s.means else "" for s in summaries)] for name in key.systems]
    rows += [
        ["Stories", *(str(scale.stories) for scale in summaries)],
        ["Krippendorff's alpha", *(_figure(scale.alpha) for scale in summaries)],
        ["Exact agreement", *(_figure(scale.exact_agreement) for scale in summaries)],
    ]
    header = ["System (sample data)" if key.is_sample else "System", *map(_title, scales)]
    notes = ["; ".join(key.caveats.get(name, ())) for name in key.systems]
    if args.format == "csv":
        header, rows = _with_test_columns(header, rows, scales)
    noted = [[*row, note] for row, note in zip_longest(rows, notes, fillvalue="")]
    print(render_table(*with_notes(header, noted), args.format))
    if args.format != "csv":
        print(f"\n{_tests(scales, key.systems[baseline], args.format)}")
    if models:
        logger.info("These ratings are model-rated, by %s.", printable(" and ".join(models)))
    if any(scale.alpha is None for scale in summaries) and len(models) != 1:
        logger.warning("Alpha needs two raters of the same endings, and ratings that are not all the same.")
    if any(scale.stories < FEW_STORIES for scale in summaries):
        logger.info(FEW_STORIES_NOTE)


def _tests(scales: "dict[str, Summary]", baseline: str, format: str) -> str:
    rows = [
        [
            _title(scale),
            system,
            test.score.interval(".3f"),
            *([""] * len(DIFFERENCE_TITLES) if system == baseline else test.difference_cells(3)),
        ]
        for scale, summary in scales.items()
        for system, test in summary.means.items()
    ]
    header = ["Scale", f"Against {baseline}", "95% interval of the mean", *DIFFERENCE_TITLES]
    return render_table(header, rows, format)


def _with_test_columns(
    header: list[str], rows: list[list[str]], scales: "dict[str, Summary]"
) -> tuple[list[str], list[list[str]]]:
    for scale, summary in scales.items():
        header = [*header, *(f"{scale}_{column}" for column in TEST_COLUMNS)]
        added = [test.csv_cells for test in summary.means.values()]
        rows = [row + more for row, more in zip_longest(rows, added, fillvalue=[""] * len(TEST_COLUMNS))]
    return header, rows


def _title(scale: str) -> str:
    return scale.replace("_", " ").capitalize()


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"
