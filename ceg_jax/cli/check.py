"""`ceg check`: this machine's devices beside its CPU, and their speed. It exits 1 on a mismatch."""

import argparse
import logging
import os

from ceg_jax.cli.model_flags import add_cluster_flags, start_jax
from ceg_jax.errors import UserError
from ceg_jax.storage import locate, replacing_file

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=locate, default="ceg-check.txt", metavar="FILE", help="(%(default)s)")
    add_cluster_flags(parser)
    parser.epilog = (
        "It downloads nothing, and takes a few minutes. With --distributed, each host checks its own devices."
    )


def run(args: argparse.Namespace) -> int:
    if args.output.is_dir():
        raise UserError(f"{args.output} is a folder. --output takes the name of a file.")
    if "cpu" not in (platforms := os.environ.get("JAX_PLATFORMS") or "cpu"):
        os.environ["JAX_PLATFORMS"] = f"{platforms},cpu"  # the first stays the default
    start_jax(args, saves=True)

    import jax

    from ceg_jax.devices import hosts, sharding
    from ceg_jax.devices.cluster import log_devices
    from ceg_jax.hardware.checking import Report, check_machine

    if number := jax.process_index():  # the hosts may share a folder
        args.output = args.output.with_name(f"{args.output.stem}-{number}{args.output.suffix}")

    def save(report: Report) -> None:
        with replacing_file(args.output) as file:
            print(report, file=file)

    log_devices(sharding.make_mesh())
    with hosts.alone():
        report = check_machine(save)
        print(report, flush=True)
    passed = all(hosts.gather(report.passed))
    log.info("This is also in %s, to paste into a bug report.", args.output)
    return 0 if passed else 1
