"""Training and decoding speed, ours beside two PyTorch peers: `python -m benchmarks.speed`.

The sides take turns, round after round, so that a drift in the machine's speed falls on all of them alike.
"""

import argparse
import dataclasses
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import baselines, workload
from benchmarks.flags import listed, positive, run_command
from benchmarks.job import Failed, Job, Result, backend, measure
from ceg_jax.ceg.pytorch import is_installed
from ceg_jax.evaluation.tables import FORMATS, render_table
from ceg_jax.settings import DTYPES

SIDES = ("ours", "release-style", "tuned")
TASKS = {
    "train": {"task": "train"},
    "decode": {"task": "decode"},
    "label": {"task": "label"},
    "beams": {"task": "decode", "beams": 4},
    "samples": {"task": "decode", "samples": 16},
    **{name: {"task": name} for name in baselines.RECIPES},
}
OURS_ALONE = {"beams": "decode", "samples": "decode", "grf": "gpt2"}  # and the task that each is set against
CPU_BATCH_SIZES = [4]
ACCELERATOR_BATCH_SIZES = [16, 64, 128]

Key = tuple[str, str, int]  # task, side, batch size


def main() -> None:
    args = _parser().parse_args()
    on_cpu = backend()[0] == "cpu"
    dtype = args.dtype or ("float32" if on_cpu else "bfloat16")
    usual = CPU_BATCH_SIZES if on_cpu else ACCELERATOR_BATCH_SIZES
    own = {name: [recipe.batch_size] for name, recipe in baselines.RECIPES.items()}
    sizes = {task: args.batch_sizes or own.get(task, usual) for task in args.tasks}
    steps, sides = args.steps or (1 if on_cpu else 8), args.sides
    if sides != ["ours"] and not is_installed("torch", "transformers"):
        print("The peers are skipped: they need PyTorch and transformers.", file=sys.stderr)
        sides = ["ours"]
    bart = workload.SIZES[args.size]
    keys = [(t, s, n) for t in args.tasks for n in sizes[t] for s in sides if s == "ours" or t not in OURS_ALONE]

    results: dict[Key, list[Result]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "workload.npz"
        workload.load(args.data, args.pretrained, bart).save(path)
        for round_ in range(args.rounds):
            for task, side, size in list(keys):
                job = Job(side, "train", str(path), args.size, size, steps, dtype)
                job = dataclasses.replace(job, micro_batch_size=args.micro_batch_size, **TASKS[task])  # type: ignore[arg-type]
                try:
                    results[task, side, size].append(result := measure(job, Path(scratch)))
                    outcome = f"{sum(result.seconds) / (steps * size):.4g} s a story"
                except Failed as error:  # too large a batch, most often
                    keys.remove((task, side, size))
                    outcome = f"failed: {error}"
                print(f"round {round_ + 1}, {task}, {side}, {size} stories: {outcome}", file=sys.stderr, flush=True)
    measured = {key: found for key, found in results.items() if found}
    if not measured:
        raise SystemExit("Every measurement failed.")
    print(describe(measured, args.format))


def describe(results: dict[Key, list[Result]], format: str) -> str:
    def seconds(key: Key) -> list[float]:
        return [step / key[2] for result in results[key] for step in result.seconds]

    best: dict[tuple[str, str], Key] = {}
    for key in sorted(results, key=lambda key: -statistics.median(seconds(key))):
        best[key[:2]] = key

    rows = []
    for key in (key for key in results if best[key[:2]] == key):
        (task, side, size), found, times = key, results[key], seconds(key)
        ours = best.get((OURS_ALONE.get(task, task), "ours"))
        rows.append(
            [
                *(task, side, found[0].dtype, str(size)),
                f"{statistics.median(times):.3g} ({min(times):.3g} - {max(times):.3g})",
                f"{1 / statistics.median(times):.3g}",
                f"{statistics.median(times) / statistics.median(seconds(ours)):.2f}" if ours else "",
                f"{max(result.compile_seconds for result in found):.0f}",
                f"{max(result.peak_bytes for result in found) / 1e9:.1f}",
            ]
        )
    header = [
        "Task",
        "Side",
        "Type",
        "Batch",
        "s a story (range)",
        "Stories/s",
        "Time over ours",
        "Compile, s",
        "Peak GB",
    ]
    lines = [render_table(header, rows, format), "", f"Device: {next(iter(results.values()))[0].device}"]
    for side in SIDES:
        if rates := [x for key in results if key[1] == side for result in results[key] for x in result.matmul_rates]:
            lines.append(
                f"Matmul, {side}: ceiling {max(rates) / 1e9:,.0f} GFLOP/s, median {statistics.median(rates) / 1e9:,.0f}"
            )
    if ("train", "ours") in best:
        dtype_of_ours = results[best["train", "ours"]][0].dtype
        alike = [result for found in results.values() for result in found if result.dtype == dtype_of_ours]
        ceiling = max(rate for result in alike for rate in result.matmul_rates)
        lines.append(_utilisation(results[best["train", "ours"]], best["train", "ours"][2], ceiling))
    return "\n".join(lines)


def _utilisation(found: list[Result], batch_size: int, ceiling: float) -> str:
    """`ceiling` is that of the faster library."""
    steps = [pair for result in found for pair in zip(result.flops or (), result.seconds, strict=True)]
    rate = statistics.median(flops / seconds for flops, seconds in steps)
    matmuls = [matmul for result in found for matmul in result.matmul_rates]
    waiting = sum(result.input_wait_seconds for result in found) / sum(seconds for _, seconds in steps)
    return (
        f"Our training: {statistics.mean(flops for flops, _ in steps) / batch_size / 1e9:.3g} GFLOP a story at "
        f"{rate / 1e9:,.0f} GFLOP/s, {rate / ceiling:.0%} of the ceiling, {rate / max(matmuls):.0%} of XLA's and "
        f"{rate / statistics.median(matmuls):.0%} of XLA's median matmul; {waiting:.1%} of the time waiting for input"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    workload.add_flags(parser)
    parser.add_argument("--size", choices=workload.SIZES, default="base", help="of each model (%(default)s)")
    parser.add_argument("--tasks", type=listed(str, TASKS), default=list(TASKS), help=f"of {','.join(TASKS)}")
    parser.add_argument("--sides", type=listed(str, SIDES), default=list(SIDES), help=f"of {','.join(SIDES)}")
    parser.add_argument(
        "--batch_sizes", type=listed(positive), help="each side's best is shown (CPU: 4; 16,64,128; a baseline's own)"
    )
    parser.add_argument("--micro_batch_size", type=positive, default=0, help="ours, as joint.micro_batch_size")
    parser.add_argument("--dtype", choices=DTYPES, help="of ours and tuned (CPU: float32; bfloat16)")
    parser.add_argument("--rounds", type=positive, default=3, help="(%(default)s)")
    parser.add_argument("--steps", type=positive, help="timed in each round, after a warm-up (CPU: 1; 8)")
    parser.add_argument("--format", choices=FORMATS, default="text")
    return parser


if __name__ == "__main__":
    run_command(main)
