"""`ceg score-events`: sacreBLEU of events against GLUCOSE's test key, for each dimension."""

import argparse
import itertools
import json
import logging

from ceg_jax import storage
from ceg_jax.cli.data_flags import whole_number
from ceg_jax.cli.model_flags import add_decoding_flags, open_model
from ceg_jax.data.preview import announce, counted
from ceg_jax.data.records import Story
from ceg_jax.errors import UserError
from ceg_jax.evaluation.tables import FORMATS, render_note, render_table
from ceg_jax.storage.hub import locate_model

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR", help="a saved teacher or joint model")
    parser.add_argument(
        "--key", type=storage.locate, required=True, metavar="FILE", help="GLUCOSE's test_set_answer_key.csv"
    )
    parser.add_argument("--limit", type=whole_number, default=0, metavar="N", help="the key's first N items (0 is all)")
    parser.add_argument(
        "--output", type=storage.locate, metavar="FILE.jsonl", help="also write each item's event to a new file"
    )
    parser.add_argument("--format", choices=FORMATS, default="text", help="default: text")
    add_decoding_flags(parser, events_only=True)


def run(args: argparse.Namespace) -> None:
    from ceg_jax.ceg.answer_key import NOT_COMPARABLE, answerable, event_bleu, key_texts, read_answer_key
    from ceg_jax.ceg.family import load_ceg, require_ceg
    from ceg_jax.ceg.writer import answers
    from ceg_jax.family.generation import Generator
    from ceg_jax.family.saved import load_params

    key = read_answer_key(args.key)[: args.limit or None]
    what = f"{counted(len(key), 'item', 'items')} about {counted(len({item.story for item in key}))} from {args.key}"
    announce(what, Story(key[0].story, origin=key[0].origin))
    if args.output:
        storage.require_vacant(args.output)
    if load_ceg(locate_model(args.model)).config.teacher:  # it labels greedily, whatever its run's test does
        args.event_beams = 1 if args.event_beams is None else args.event_beams
        args.release_positions = bool(args.release_positions)
    opened, options = open_model(args)
    spec = require_ceg(opened, args.model)
    items = answerable(key, spec.preprocessor)
    if not items:
        raise UserError(f"{args.model} can answer none of the key's items: it needs some of the paper's relations.")
    if len(items) < len(key):
        log.info("Items left out, about an ending or a relation that the model lacks: %d.", len(key) - len(items))
    asked = key_texts(items, spec.preprocessor)
    spec.preprocessor.check_fit(asked)
    generator = Generator(spec, load_params(storage.locate(args.model), spec), options, len(asked))
    events = itertools.chain(*answers(generator, asked, lambda text: text, "events"))
    answered = list(zip(items, events, strict=True))

    def row(dimension: str, relation: str) -> list[str]:
        chosen = [(item, event) for item, event in answered if relation in ("", item.relation)]
        score = event_bleu([event for _, event in chosen], [item.references for item, _ in chosen])
        return [dimension, relation, str(len(chosen)), f"{score:.2f}"]

    rows = [row(str(number), name) for number, name in sorted({(item.dimension, item.relation) for item in items})]
    print(render_table(["Dimension", "Relation", "Items", "sacreBLEU"], [*rows, row("all", "")], args.format))
    if args.format == "csv":
        log.info(NOT_COMPARABLE)
    else:
        print(f"\n{render_note(NOT_COMPARABLE, args.format)}")
    if args.output:
        with storage.replacing_file(args.output) as file:
            for item, event in answered:
                line = {"story": item.story, "sentence": item.sentence, "relation": item.relation, "event": event}
                file.write(json.dumps(line | {"references": item.references}, ensure_ascii=False) + "\n")
