"""The flags of the commands that run a model: decoding, number formats and several hosts."""

import argparse
import dataclasses
import logging
from typing import TYPE_CHECKING, Any

from ceg_jax import hub
from ceg_jax.decoding.options import EVENT_CHOICES, DecodeOptions
from ceg_jax.errors import UserError
from ceg_jax.nn.compute import DTYPES, PRECISIONS, Compute

if TYPE_CHECKING:
    from ceg_jax.families.base import Family

EVENT_OPTIONS = ("event_beams", "max_new_tokens", "batch_size", "release_positions")


def add_decoding_flags(parser: argparse.ArgumentParser, *, events_only: bool = False) -> None:
    group = parser.add_argument_group("decoding")
    for option in dataclasses.fields(DecodeOptions):
        if events_only and option.name not in EVENT_OPTIONS:
            continue
        name, help = f"--{option.name}", option.metadata["help"]
        if option.type is bool:
            group.add_argument(name, action="store_true", help=help)
        else:
            group.add_argument(
                name, type=option.type, default=option.default, metavar="N", help=f"{help} (%(default)s)"
            )
    group.add_argument("--dtype", choices=DTYPES, default="float32", help="the type to compute in (%(default)s)")
    group.add_argument(
        "--precision", choices=PRECISIONS, default="default", help="JAX's matmul precision (%(default)s)"
    )


def add_events_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--events",
        choices=EVENT_CHOICES,
        default="generated",
        help="what the ending reads: the model's own events, the data's, another story's, or none (%(default)s)",
    )


def decode_options(args: argparse.Namespace) -> DecodeOptions:
    names = [option.name for option in dataclasses.fields(DecodeOptions)]
    return DecodeOptions(**{name: getattr(args, name) for name in names if name in args})


def other_way(options: DecodeOptions, changes: str) -> tuple[str, DecodeOptions]:
    """Applies "beams=4,length_penalty=2" to the settings. Also returns a folder's name for the result."""
    kinds: dict[str, Any] = {o.name: o.type for o in dataclasses.fields(options) if o.name not in EVENT_OPTIONS}
    try:
        pairs = [(name.strip(), value) for name, value in (change.split("=") for change in changes.split(","))]
        values = {name: kinds[name](value) for name, value in pairs}
    except (KeyError, ValueError):
        raise UserError(f"--also={changes}: give NAME=NUMBER, with commas between, of {', '.join(kinds)}.") from None
    return "-".join(f"{name}_{value}" for name, value in values.items()), dataclasses.replace(options, **values)


def open_model(args: argparse.Namespace) -> "Family":
    """Starts JAX and reads all of --model but its weights."""
    from ceg_jax import sharding
    from ceg_jax.families.saved import load_spec

    spec = load_spec(hub.locate_model(args.model)).with_compute(Compute(args.dtype, args.precision))
    start_jax(args)
    sharding.log_devices(sharding.make_mesh())
    return spec


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts")
    group.add_argument("--distributed", action="store_true", help="run as one of several processes")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="process 0; read from Slurm or the TPU if unset")
    group.add_argument("--num_processes", type=int, metavar="N")
    group.add_argument("--process_id", type=int, metavar="N")
    group.add_argument("--local_device_ids", type=device_ids, metavar="0,1", help="the devices that this process uses")


def device_ids(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def start_jax(args: argparse.Namespace) -> None:
    from ceg_jax import runtime, sharding

    runtime.configure()
    cluster = sharding.Cluster(*(getattr(args, field.name, None) for field in dataclasses.fields(sharding.Cluster)))
    if getattr(args, "distributed", False):
        cluster.join()
    elif cluster != sharding.Cluster():
        raise UserError("--coordinator, --num_processes, --process_id and --local_device_ids need --distributed.")
    if not sharding.is_lead():
        logging.getLogger("ceg_jax").setLevel(logging.ERROR)
