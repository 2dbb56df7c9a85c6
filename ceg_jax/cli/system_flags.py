"""The arguments that name systems and say how to compare them, shared by `compare`, `report` and `sheet`."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ceg_jax.cli.data_flags import add_data_flags, names, select_stories, whole_number
from ceg_jax.cli.scoring_flags import add_as_written_flag, add_scoring_flags, scoring_of
from ceg_jax.data.preview import announce, counted
from ceg_jax.data.records import Story
from ceg_jax.errors import UserError
from ceg_jax.evaluation.extra_metrics import TITLES

if TYPE_CHECKING:
    from ceg_jax.evaluation.comparison import Comparison
    from ceg_jax.evaluation.systems import Location, System


def add_system_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "systems",
        nargs="+",
        metavar="[NAME=]PATH",
        help="a run, an output of `ceg evaluate`, a file or folder of your own endings, or a folder of seeds of these",
    )
    add_data_flags(parser, required=False)
    add_as_written_flag(parser)


def add_comparison_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--baseline", metavar="NAME", help="the system to test the others against (default: the first)")
    parser.add_argument("--copy", action="store_true", help="add a system that copies each context's last sentence")
    parser.add_argument("--fixed", action="store_true", help="add a system that ends every story with one sentence")
    parser.add_argument("--published", action="store_true", help="add GRF's and the paper's figures, not rerun")
    parser.add_argument("--seed", type=whole_number, default=0, metavar="N", help="for the bootstrap (default: 0)")
    add_scoring_flags(parser)
    group = parser.add_argument_group("what to report", conflict_handler="resolve")  # more than `evaluate` can show
    group.add_argument(
        "--metrics",
        type=_metrics,
        default=[],
        metavar="A,B",
        help=f"the LaTeX table's columns, which other formats add to theirs: bleu_N, distinct_N, {', '.join(TITLES)} "
        "or names in the endings' own `scores`; `all` is all of ours but the last (default: BLEU and DISTINCT)",
    )
    group.add_argument("--lower_is_better", type=names, default=[], metavar="A,B", help="among your own scores")


def compare_systems(args: argparse.Namespace, systems: "Sequence[System]") -> "Comparison":
    from ceg_jax.evaluation.comparison import compare

    return compare(
        systems,
        baseline=args.baseline,
        published=args.published,
        seed=args.seed,
        scoring=scoring_of(args, systems[0].available),
        lower_is_better=args.lower_is_better,
    )


def select_systems(args: argparse.Namespace, locations: "Sequence[Location]") -> "list[System]":
    from ceg_jax.evaluation.systems import Data, read_systems
    from ceg_jax.experiments.seeds import require_seeds

    if args.split and not args.data:
        raise UserError("--split chooses among the stories of --data. A run or an output brings its own stories.")
    data = None
    if args.data:
        selection = select_stories(args)
        data = Data(selection.stories, selection.available, selection.source.is_sample)
    systems = read_systems(locations, data, args.limit, args.as_written)
    for location in locations:
        require_seeds([run.path for run in location.runs])
    if systems and not data:
        first = systems[0].predictions[0]
        what = f"{counted(len(systems[0].predictions))} from {locations[0].path}"
        announce(what, Story(first.story, first.target, origin=systems[0].name))
    return systems


def _metrics(text: str) -> list[str]:
    from ceg_jax.evaluation.columns import metric_keys

    return metric_keys(names(text))
