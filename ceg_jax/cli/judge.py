"""`ceg judge`: a served language model fills in a blind sheet."""

import argparse
import logging

from ceg_jax import storage
from ceg_jax.cli.data_flags import whole_number
from ceg_jax.cli.served_flags import add_server_flags, asking_into, open_served
from ceg_jax.errors import UserError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sheet", type=storage.locate, metavar="SHEET.csv", help="a sheet that `ceg sheet` wrote")
    parser.add_argument("--model", required=True, metavar="NAME", help="the judge's name on the server")
    parser.add_argument("--output", type=storage.locate, required=True, metavar="RATED.csv", help="the filled sheet")
    parser.add_argument("--max_new_tokens", type=whole_number, metavar="N", help="the most tokens in an answer (50)")
    add_server_flags(parser, judging=True)


def run(args: argparse.Namespace) -> None:
    from ceg_jax.evaluation.sheets import NO_ENDING, SCALES, read_items, write_model_rated
    from ceg_jax.served.client import RECORD, Answer
    from ceg_jax.served.tasks import ask_ratings

    if args.output.suffix.lower() != ".csv":
        raise UserError(f"The sheet is a CSV file, so --output needs a name that ends in .csv, not {args.output}.")
    if storage.exists(args.output):
        raise UserError(f"{args.output} already exists and may hold ratings. Choose another name.")
    model, items = open_served(args, "rating"), read_items(args.sheet)
    written = [item for item in items if item.ending != NO_ENDING]
    folder = args.output.with_name(f"{args.output.stem}-answers")
    with asking_into(folder):
        answers = ask_ratings(model, [(item.context, item.ending) for item in written], folder)
        storage.write_json(folder / RECORD, model.review(answers, folder))
        # A missing ending gets the lowest ratings unasked, since a judge might find the stand-in fluent.
        by_item = dict.fromkeys(items, Answer("1" * len(SCALES))) | dict(zip(written, answers, strict=True))
        write_model_rated(by_item, model.name, args.output)
        log.info("Wrote %s, which is model-rated. Its prompt and answers are in %s.", args.output, folder)
