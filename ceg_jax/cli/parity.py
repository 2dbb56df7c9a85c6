"""`ceg parity`: our numbers beside the release's and the twin's. It exits 1 on a miss."""

import argparse
import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ceg_jax import storage
from ceg_jax.ceg.pytorch import HOW_TO_INSTALL, is_installed
from ceg_jax.cli.data_flags import whole_number
from ceg_jax.cli.model_flags import start_jax
from ceg_jax.errors import UserError
from ceg_jax.evaluation.tables import FORMATS, render_table
from ceg_jax.settings import MEMORIES
from ceg_jax.storage import hub

if TYPE_CHECKING:
    from ceg_jax.ceg.pytorch.parity import Check

log = logging.getLogger(__name__)

BART_BASE = "facebook/bart-base"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", type=hub.locate_model, metavar="DIR", help="check this against the twin, in BART-base's place"
    )
    parser.add_argument("--pretrained", default=BART_BASE, metavar="DIR", help="a folder that holds BART-base")
    parser.add_argument("--only", choices=("release", "twin"), help="skip the other check")
    parser.add_argument("--steps", type=whole_number, default=0, metavar="N", help="also train N steps beside the twin")
    parser.add_argument("--learning_rate", type=float, default=4e-5, metavar="X", help="for --steps (%(default)s)")
    parser.add_argument("--twin_device", default="cpu", metavar="NAME", help="torch's device (%(default)s)")
    parser.add_argument("--format", choices=FORMATS, default="text", help="default: text")


def run(args: argparse.Namespace) -> int:
    from ceg_jax.ceg.family import CegFamily, load_ceg
    from ceg_jax.ceg.pretrained import Pretrained, completed_params
    from ceg_jax.ceg.pytorch import parity
    from ceg_jax.ceg.pytorch.parity import ask_twin
    from ceg_jax.devices import sharding
    from ceg_jax.devices.cluster import log_devices
    from ceg_jax.family.saved import load_params
    from ceg_jax.storage.tensors import Params

    has_twin = is_installed("torch", "transformers")
    if args.only == "twin" and not has_twin:
        raise UserError(f"The twin needs PyTorch and transformers. {HOW_TO_INSTALL}")
    saved = load_ceg(args.model).with_compute(parity.EXACT) if args.model else None
    if saved and (keys := saved.config.method.departures):
        raise UserError(f"{args.model} sets {keys}, which the twin does not have.")
    start_jax(args)
    log_devices(sharding.make_mesh())

    def untrained(memory: str, *, release_tokens: bool = False) -> tuple[CegFamily, Params]:
        pretrained = Pretrained.open(args.pretrained, release_tokens=release_tokens)
        spec = parity.untrained(pretrained, memory)
        return spec, completed_params(spec.config, pretrained.params(spec.config), seed=0)

    def against_release() -> Iterator[tuple[str, "Check"]]:
        expected = storage.read_json(parity.REFERENCE / "expected.json")
        for memory in MEMORIES:
            spec, params = untrained(memory, release_tokens=True)
            ours = parity.compute(spec, params, parity.reference_stories(spec), 0, args.learning_rate)
            yield from ((memory, check) for check in parity.against_release(ours, expected[memory]))

    def against_twin() -> Iterator[tuple[str, "Check"]]:
        for name in ["saved model"] if saved else MEMORIES:
            spec, params = (saved, load_params(args.model, saved)) if saved else untrained(name)
            stories = parity.reference_stories(spec)
            ours = parity.compute(spec, params, stories, args.steps, args.learning_rate)
            training = {"steps": args.steps, "learning_rate": args.learning_rate}
            theirs = ask_twin(spec, params, stories, device=args.twin_device, **training)
            yield from ((name, check) for check in parity.against_twin(ours, theirs, spec.config))

    misses = 0
    if args.only != "twin":
        misses += _report("the authors' release", against_release(), args.format)
    if args.only != "release" and has_twin:
        misses += _report("the PyTorch twin", against_twin(), args.format)
    elif args.only is None:
        log.warning("The twin was not checked, since PyTorch or transformers is missing. %s", HOW_TO_INSTALL)
    log.info(
        f"{misses} quantities are outside their tolerance." if misses else "Every quantity is within its tolerance."
    )
    return 1 if misses else 0


def _report(peer: str, checks: Iterable[tuple[str, "Check"]], format: str) -> int:
    log.info("Checking against %s.", peer)
    rows = [
        [name, c.quantity, f"{c.ours:.6f}", f"{c.theirs:.6f}", f"{c.difference:.1e}", f"{c.tolerance:.1e}", _verdict(c)]
        for name, c in checks
    ]
    header = ["model", "quantity", "ours", "theirs", "difference", "tolerance", "result"]
    print(render_table(header, rows, format), end="\n\n", flush=True)
    return sum(row[-1] != "ok" for row in rows)


def _verdict(check: "Check") -> str:
    return "ok" if check.passed else "MISS"
