"""The flags that add metrics and references, shared by `evaluate`, `compare` and `report`."""

import argparse
from typing import TYPE_CHECKING

from ceg_jax import storage
from ceg_jax.cli.data_flags import names
from ceg_jax.evaluation.extra_metrics import BERTSCORE, TITLES

if TYPE_CHECKING:
    from ceg_jax.evaluation.results import Scoring


def add_scoring_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("scoring")
    group.add_argument(
        "--metrics",
        type=_metrics,
        default=[],
        metavar="A,B",
        help=f"also show some of {', '.join(TITLES)}; `all` is all but the last",
    )
    group.add_argument(
        "--references",
        type=storage.locate,
        action="append",
        default=[],
        metavar="FILE",
        help="a further gold ending for each story, one a line; may be repeated",
    )
    group.add_argument(
        "--bertscore_model", default="FacebookAI/roberta-large", metavar="NAME", help="or a folder (%(default)s)"
    )


def add_as_written_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--as_written", action="store_true", help="the special tokens, subword marks or indices in endings are meant"
    )


def scoring_of(args: argparse.Namespace, available: int | None, *, beside_jax: bool = False) -> "Scoring":
    from ceg_jax.evaluation.bertscore import BertScorer
    from ceg_jax.evaluation.results import Scoring

    device = "cpu" if beside_jax else None  # JAX holds most of a GPU's memory
    bert = BertScorer(args.bertscore_model, device) if BERTSCORE in args.metrics else None
    return Scoring(args.metrics, args.references, available, bert, args.as_written)


def _metrics(text: str) -> list[str]:
    chosen = []
    for name in names(text.lower().replace("-", "_")):
        found = [key for key in TITLES if name in (key, TITLES[key].lower()) or (name == "all" and key != BERTSCORE)]
        if not found:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(TITLES)} or all")
        chosen += found
    return list(dict.fromkeys(chosen))
