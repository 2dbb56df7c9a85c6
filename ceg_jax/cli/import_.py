"""`ceg import`: a checkpoint of the authors' release, as a saved model."""

import argparse
import shlex

from ceg_jax.settings import MEMORIES
from ceg_jax.storage import locate, require_vacant


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", type=locate, required=True, metavar="FILE.ckpt")
    parser.add_argument(
        "--pretrained", default="facebook/bart-base", help="the BART that gives its size and tokenizer (%(default)s)"
    )
    parser.add_argument("--memory", choices=MEMORIES, help="default: the checkpoint's inference_type")
    parser.add_argument("--output", type=locate, required=True, metavar="DIR", help="a new folder")


def run(args: argparse.Namespace) -> None:
    from ceg_jax.ceg.pretrained import Pretrained
    from ceg_jax.ceg.pytorch.checkpoint_file import require_torch
    from ceg_jax.ceg.pytorch.convert import import_checkpoint
    from ceg_jax.family.saved import save_model

    require_torch()
    require_vacant(args.output)
    spec, params = import_checkpoint(args.checkpoint, Pretrained.open(args.pretrained), args.memory)
    save_model(args.output, spec, params)
    command = ["python", "evaluate.py", f"--model={args.output}", "--data=data", "--release_positions"]
    print(f"Saved {args.output}, with memory {spec.config.memory} and {len(spec.relations)} relations.")
    print("This reproduces the release's outputs, where data is the release's data folder:")
    print(shlex.join([*command, "--precision=highest"]))
