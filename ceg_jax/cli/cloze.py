"""`ceg cloze`: Story Cloze accuracy, choosing by likelihood."""

import argparse

from ceg_jax import storage
from ceg_jax.cli.data_flags import whole_number
from ceg_jax.cli.model_flags import add_decoding_flags, open_model
from ceg_jax.data.preview import announce, counted
from ceg_jax.evaluation.tables import FORMATS, render_table

_RULES = {"mean": "log-probability a token", "sum": "total log-probability"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR", help="a saved model")
    parser.add_argument(
        "--data", type=storage.locate, required=True, metavar="FILE", help="a Story Cloze CSV, with its answers"
    )
    parser.add_argument("--limit", type=whole_number, default=0, metavar="N", help="the first N items (0 is all)")
    parser.add_argument("--format", choices=FORMATS, default="text", help="default: text")
    add_decoding_flags(parser, events_only=True)


def run(args: argparse.Namespace) -> None:
    from ceg_jax.data.cloze import read_cloze
    from ceg_jax.family.saved import load_params
    from ceg_jax.pipeline.cloze import check_cloze, cloze_accuracy

    items = read_cloze(args.data)[: args.limit or None]
    announce(f"{counted(len(items))} from {args.data}, each with two endings", items[0].story)
    spec, options = open_model(args)
    check_cloze(items, spec)
    accuracies = cloze_accuracy(items, spec, load_params(storage.locate(args.model), spec), options)
    rows = [
        [_RULES[rule], str(len(items)), f"{found.value:.1f}", f"({found.low:.1f}, {found.high:.1f})"]
        for rule, found in accuracies.items()
    ]
    print(render_table(["Chosen by", "Items", "Accuracy", "95% interval"], rows, args.format))
