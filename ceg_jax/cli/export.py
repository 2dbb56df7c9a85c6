"""`ceg export`: a saved model, for the authors' release or for transformers."""

import argparse
import logging

from ceg_jax.errors import UserError
from ceg_jax.storage import locate, require_vacant
from ceg_jax.storage.hub import locate_model

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=locate_model, required=True, metavar="DIR", help="a saved model")
    parser.add_argument(
        "--output",
        type=locate,
        required=True,
        metavar="PATH",
        help="FILE.ckpt for the release; any other name is a new folder for transformers",
    )


def run(args: argparse.Namespace) -> None:
    from ceg_jax.ceg.family import load_ceg
    from ceg_jax.ceg.pytorch.checkpoint_file import require_torch
    from ceg_jax.ceg.pytorch.convert import export_bart, export_checkpoint
    from ceg_jax.family.saved import load_params

    spec = load_ceg(args.model)
    require_vacant(args.output)
    if keys := spec.config.method.departures:
        raise UserError(f"{args.model} sets {keys}, which neither the release nor transformers has.")
    if args.output.suffix.lower() == ".ckpt":
        if spec.config.teacher:
            raise UserError("The release has no teacher. Name a folder as --output, and transformers can load it.")
        if not spec.tokenizer.release_tokens:
            raise UserError(
                f"{args.model} reads <s> before its context, and the release does not put one there. "
                "Train with configs/release.py, or with model.release_tokens=true, for a model that it can run."
            )
        require_torch()
        export_checkpoint(spec, load_params(args.model, spec), args.output)
    else:
        if spec.config.writes_events and spec.config.writes_endings:
            raise UserError(
                f"{args.model} has two decoders, and a folder for transformers holds one: a teacher, or a model with "
                "memory none. For the release's format, give an --output that ends in .ckpt."
            )
        export_bart(spec, load_params(args.model, spec), args.output)
    log.info("Wrote %s.", args.output)
