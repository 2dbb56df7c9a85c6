"""The flags of the commands that run a model: decoding, number formats and several hosts."""

import argparse
import dataclasses
import logging
from typing import TYPE_CHECKING, Any

from ceg_jax.errors import UserError
from ceg_jax.settings import DTYPES, EVENT_CHOICES, PRECISIONS, DecodeOptions
from ceg_jax.storage import hub

if TYPE_CHECKING:
    from ceg_jax.family.base import Family

log = logging.getLogger(__name__)

EVENT_OPTIONS = ("event_beams", "max_new_tokens", "batch_size", "release_positions")


def add_decoding_flags(parser: argparse.ArgumentParser, *, events_only: bool = False) -> None:
    group = parser.add_argument_group(
        "decoding", "The defaults are the model's own. Those in brackets are for a model that records none."
    )
    for option in dataclasses.fields(DecodeOptions):
        if events_only and option.name not in EVENT_OPTIONS:
            continue
        name, help = f"--{option.name}", option.metadata["help"]
        if option.type is bool:
            group.add_argument(name, action=argparse.BooleanOptionalAction, help=f"{help} (off)")
        else:
            group.add_argument(name, type=option.type, metavar="N", help=f"{help} ({option.default})")
    group.add_argument("--dtype", choices=DTYPES, help="the type to compute in (float32)")
    group.add_argument("--precision", choices=PRECISIONS, help="JAX's matmul precision (default)")


def add_events_flag(parser: argparse.ArgumentParser, default: str | None) -> None:
    parser.add_argument(
        "--events",
        choices=EVENT_CHOICES,
        default=default,
        help="what the ending reads: the model's own events, the data's, another story's, or none "
        f"({default or 'given for a predictions.jsonl, otherwise generated'})",
    )


def other_decoding(options: DecodeOptions, changes: str) -> tuple[str, DecodeOptions]:
    """Applies "beams=4,length_penalty=2" to the settings. Also returns a folder's name for the result."""
    kinds: dict[str, Any] = {o.name: o.type for o in dataclasses.fields(options) if o.name not in EVENT_OPTIONS}
    try:
        pairs = [(name.strip(), value) for name, value in (change.split("=") for change in changes.split(","))]
        values = {name: kinds[name](value) for name, value in pairs}
    except (KeyError, ValueError):
        raise UserError(f"--also={changes}: give NAME=NUMBER, with commas between, of {', '.join(kinds)}.") from None
    other = options.changed(values)
    options.refuse_idle_changes(other)
    return "-".join(f"{name}_{value}" for name, value in values.items()), other


def open_model(args: argparse.Namespace) -> "tuple[Family, DecodeOptions]":
    """Starts JAX and reads all of --model but its weights. The flags change the model's own decoding settings."""
    from ceg_jax.devices import sharding
    from ceg_jax.devices.cluster import log_devices
    from ceg_jax.family.saved import load_for_decoding

    spec, own = load_for_decoding(hub.locate_model(args.model), args.dtype, args.precision)
    usual = dataclasses.asdict(DecodeOptions())
    options = own.changed({name: value for name in usual if (value := getattr(args, name, None)) is not None})
    own.refuse_idle_changes(options, *(other_decoding(options, text)[1] for text in getattr(args, "also", ())))
    start_jax(args)
    log_devices(sharding.make_mesh())
    in_use = {name: value for name, value in vars(options).items() if name in args and options.reads(name)}
    unusual = [f"{name}={value}" for name, value in in_use.items() if value != usual[name]]
    log.info("Decoding in %s with %s.", spec.compute.dtype, ", ".join(unusual) or "the paper's settings")
    return spec, options


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts")
    group.add_argument("--distributed", action="store_true", help="run as one of several processes")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="process 0; read from Slurm or the TPU if unset")
    group.add_argument("--num_processes", type=int, metavar="N")
    group.add_argument("--process_id", type=int, metavar="N")
    group.add_argument("--local_device_ids", type=device_ids, metavar="0,1", help="the devices that this process uses")


def device_ids(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def start_jax(args: argparse.Namespace, *, saves: bool = False) -> None:
    """`saves` is for a command that writes checkpoints, which orbax does on a pod only if its hosts have joined."""
    from ceg_jax.devices import hosts, runtime
    from ceg_jax.devices.cluster import Cluster

    runtime.configure()
    cluster = Cluster(*(getattr(args, field.name, None) for field in dataclasses.fields(Cluster)))
    if getattr(args, "distributed", False):
        cluster.join()
    elif cluster != Cluster():
        raise UserError("--coordinator, --num_processes, --process_id and --local_device_ids need --distributed.")
    elif saves and hosts.count() > 1:
        raise UserError("This machine is one host of several. Add --distributed, and run the command on each.")
    if not hosts.is_lead():
        logging.getLogger("ceg_jax").setLevel(logging.ERROR)
