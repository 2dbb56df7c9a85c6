"""Training throughput over device counts, meshes, batch sizes, types and model sizes: `python -m benchmarks.scaling`.

Each launch appends to one CSV, which `python -m benchmarks.plot` draws.
"""

import argparse
import csv
import itertools
import statistics
import sys
import tempfile
from pathlib import Path

import filelock

from benchmarks import workload
from benchmarks.flags import listed, positive, run_command
from benchmarks.job import Failed, Job, Result, backend, measure
from ceg_jax.cli.model_flags import add_cluster_flags, start_jax
from ceg_jax.errors import UserError
from ceg_jax.hardware.scaling_figure import SETTINGS
from ceg_jax.settings import DTYPES

FIGURES = ("stories_per_second", "step_seconds", "fastest", "slowest", "utilisation", "compile_seconds", "peak_gb")
COLUMNS = (*SETTINGS, *FIGURES, "error")


def main() -> None:
    args = _parser().parse_args()
    _check_header(args.output)
    hosts, lead, run = 1, True, measure
    if args.distributed:  # the hosts must stay in step, so all the measurements share this process
        import jax

        from benchmarks import ours

        start_jax(args)
        hosts, lead, run = jax.process_count(), jax.process_index() == 0, lambda job, _: ours.run(job)  # type: ignore[assignment]
        platform, available = jax.default_backend(), jax.device_count()
    else:
        platform, available = backend()
    counts = args.devices or ([available] if hosts > 1 else [n for n in (1, 2, 4, 8, 16) if n <= available])
    if max(counts) > available or (hosts > 1 and counts != [available]):
        raise UserError(f"--devices: there are {available} devices, and with several hosts a launch uses them all.")

    shares = args.per_device or ([] if args.batch_sizes else [4 if platform == "cpu" else 32])
    dtypes = args.dtypes or ["float32" if platform == "cpu" else "bfloat16"]
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "workload.npz"
        for size in args.sizes:
            bart = workload.SIZES[size]
            workload.load(args.data, args.pretrained, bart).save(path)
            for dtype, fsdp, devices in itertools.product(dtypes, args.fsdp, counts):
                if devices % fsdp:
                    continue
                for batch_size in sorted({*args.batch_sizes, *(share * devices for share in shares)}):
                    settings = {"dtype": dtype, "fsdp": fsdp, "devices": devices, "batch_size": batch_size}
                    settings |= {"remat": args.remat, "micro_batch_size": args.micro_batch_size}
                    job = Job("ours", "train", str(path), size, steps=args.steps, **settings)
                    try:
                        row = _figures(job, run(job, Path(scratch)))
                    except Failed as error:
                        row = {"error": str(error)}
                    if lead:
                        _append(args.output, settings | {"size": size, "hosts": hosts} | row)


def _figures(job: Job, result: Result) -> dict[str, object]:
    seconds = statistics.median(result.seconds)
    figures = (
        job.batch_size / seconds,
        seconds,
        min(result.seconds),
        max(result.seconds),
        sum(result.flops or ()) / sum(result.seconds) / (max(result.matmul_rates) * job.devices),
        result.compile_seconds,
        result.peak_bytes / 1e9,
    )
    return {"device": result.device} | {name: f"{value:.5g}" for name, value in zip(FIGURES, figures, strict=True)}


def _check_header(path: Path) -> None:
    if path.exists() and path.stat().st_size:
        with path.open(encoding="utf-8-sig", newline="") as file:
            if tuple(next(csv.reader(file))) != COLUMNS:
                raise UserError(f"{path} has other columns than this benchmark writes. Choose another --output.")


def _append(path: Path, row: dict[str, object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock"), path.open("a", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        if not file.tell():
            writer.writeheader()
        writer.writerow(row)
    print(", ".join(f"{name} {value}" for name, value in row.items()), file=sys.stderr, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    workload.add_flags(parser)
    parser.add_argument("--output", type=Path, default=Path("scaling.csv"), help="appended to (%(default)s)")
    parser.add_argument("--devices", type=listed(positive), help="device counts (1,2,4,... up to all)")
    parser.add_argument("--fsdp", type=listed(positive), default=[1], help="each is tried where it divides the devices")
    parser.add_argument("--batch_sizes", type=listed(positive), default=[], help="stories a step, for strong scaling")
    parser.add_argument("--per_device", type=listed(positive), help="stories a device, for weak scaling (CPU: 4; 32)")
    parser.add_argument("--dtypes", type=listed(str, DTYPES), help="(CPU: float32; bfloat16)")
    parser.add_argument("--sizes", type=listed(str, workload.SIZES), default=["base"], help="of tiny,base,large")
    parser.add_argument("--micro_batch_size", type=positive, default=0)
    parser.add_argument("--remat", action="store_true")
    parser.add_argument("--steps", type=positive, default=5, help="timed, after a warm-up (%(default)s)")
    add_cluster_flags(parser)
    return parser


if __name__ == "__main__":
    run_command(main)
