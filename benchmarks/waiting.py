"""All that the devices wait for in a whole run, which is run on stand-ins for them: `python -m benchmarks.waiting`.

The host does its real work, with BART-base's tokenizer and a state of its size. A program is traced and lowered as with
a warm compile cache, and is never run: a step sleeps, and a search answers at once with random words.
"""

import argparse
import collections
import csv
import dataclasses
import itertools
import logging
import pkgutil
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.flags import positive, run_command
from benchmarks.job import peak_host_bytes
from ceg_jax.batching.tokens import Tokenizer
from ceg_jax.ceg.pretrained import Pretrained
from ceg_jax.data.formats import SPLITS
from ceg_jax.data.stories import read_stories
from ceg_jax.data.story_files import release_line
from ceg_jax.decoding.search import Items
from ceg_jax.decoding.writer import ENDING_LENGTH, EVENT_LENGTH, Devices, Written, compiled, typical_lengths
from ceg_jax.devices import runtime, sharding
from ceg_jax.evaluation.tables import render_table
from ceg_jax.pipeline.config import load_settings, parse_overrides
from ceg_jax.pipeline.experiment import run_experiment
from ceg_jax.storage.run_folder import RunFolder
from ceg_jax.training.step import Outcome, Stage, TrainState

PARTS = {
    "reading and checking the inputs": ("pipeline.experiment.open_run", "pipeline.experiment._input_fingerprints"),
    "loading weights": ("training.loop.Trainer._open",),
    "tokenising for training": ("ceg.family.CegFamily.examples", "ceg.stages.CegRun._knowledge_examples"),
    "choosing shapes": ("family.run.make_stage",),
    "between steps": ("training.loop.Trainer._run_steps",),
    "saving": ("training.loop.Trainer._save", "training.loop.Trainer._result", "family.run.save_model"),
    "labelling": ("ceg.stages.CegRun._label",),
    "dev passes": ("training.loop.Trainer._evaluate",),
    "the test": ("pipeline.experiment.score_model",),
}
BUSY, TRACING, REST = "the devices' own work", "tracing and lowering", "the rest"
COMMON_TOKENS = 4000  # BART's vocabulary is in order of frequency


class Stopwatch:
    """Gives each second to the innermost part that is running."""

    def __init__(self) -> None:
        self.seconds = collections.defaultdict[str, float](float)
        self._running, self._since = [REST], time.perf_counter()

    def timed(self, part: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **keywords: Any) -> Any:
            self.lap()
            self._running.append(part)
            try:
                return work(*arguments, **keywords)
            finally:
                self.lap()
                self._running.pop()

        return run

    def lap(self) -> None:
        before, self._since = self._since, time.perf_counter()
        self.seconds[self._running[-1]] += self._since - before


class StandIns:
    def __init__(self, stopwatch: Stopwatch, step_seconds: float, tokenizer: Tokenizer) -> None:
        self._stopwatch, self._step_seconds = stopwatch, step_seconds
        self._words = [id for id in range(COMMON_TOKENS) if re.fullmatch(r" [a-z]+", tokenizer.token(id))]
        self.programs: dict[Any, Any] = {}
        self._random, self._busy_until = np.random.default_rng(0), 0.0

    def update(self, stage: Stage, state: TrainState, batch: Any, _: Any = None) -> tuple[TrainState, Outcome]:
        """Returns once the step before this one has ended, as the loop does on an accelerator."""
        _, outcome = self._results(id(stage), batch, lambda: stage.traced(batch))
        time.sleep(max(self._busy_until - time.perf_counter(), 0))
        self._busy_until = time.perf_counter() + self._step_seconds
        self._stopwatch.seconds[BUSY] += self._step_seconds
        self._stopwatch.seconds["between steps"] -= self._step_seconds
        return state, jax.tree.map(lambda like: np.full(like.shape, like.dtype != bool, like.dtype), outcome)

    def call(self, devices: Devices, program: Callable[..., Any], *packed: Any, **static: Any) -> Any:
        jitted = compiled(program, devices.mesh, **static)
        results = self._results(jitted, packed, lambda: jitted.trace(devices.params, packed))
        results = sharding.abstract(results, devices.mesh, sharding.BY_PACK)
        if isinstance(results, jax.ShapeDtypeStruct):  # likelihoods
            return np.full(results.shape, -30, results.dtype)

        def written(node: Any) -> Any:
            if not isinstance(node, Written):
                return node
            [items] = (x for x in jax.tree.leaves(packed, lambda x: isinstance(x, Items)) if isinstance(x, Items))
            length = ENDING_LENGTH if isinstance(results, Written) else EVENT_LENGTH
            lengths = self._random.permutation(typical_lengths(length, items.limits.size, node.tokens.shape[-1]))
            made_up: dict[str, Any] = {
                "tokens": self._random.choice(self._words, node.tokens.shape),
                "lengths": np.minimum(lengths.reshape(node.lengths.shape), items.limits),
            }
            return Written(**made_up)

        return jax.tree.map(written, results, is_leaf=lambda node: isinstance(node, Written))

    def _results(self, program: Any, inputs: Any, trace: Callable[[], Any]) -> Any:
        key = program, tuple(array.shape for array in jax.tree.leaves(inputs))
        if key not in self.programs:
            self.programs[key] = self._stopwatch.timed(TRACING, lambda: trace().lower().out_info)()
        return self.programs[key]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.waiting", description=__doc__)
    parser.add_argument("--data", required=True, help="stories with no events")
    parser.add_argument("--knowledge", required=True, help="a CSV file of GLUCOSE")
    parser.add_argument("--stories", type=positive, default=90_000, help="to train on; a few repeat (%(default)s)")
    parser.add_argument("--rows", type=positive, default=65_522, help="of knowledge, likewise (%(default)s)")
    parser.add_argument("--step_ms", type=positive, default=15, help="about the bound on eight H100s (%(default)s)")
    parser.epilog = "--config.KEY=VALUE changes a setting of gpu_80gb."
    args, overrides = parser.parse_known_args()
    runtime.configure()
    logging.getLogger("ceg_jax").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        inputs = _enlarged(args, Path(scratch))
        whole = {f"{stage}.micro_batch_size": 64 for stage in ("teacher", "joint")}  # as on an accelerator
        settings = load_settings("gpu_80gb", inputs | whole | parse_overrides(overrides))
        stopwatch = Stopwatch()
        stand_ins = StandIns(stopwatch, args.step_ms / 1000, Pretrained.open(settings.options.pretrained).tokenizer)
        changes: dict[str, Any] = {
            name: stopwatch.timed(part, pkgutil.resolve_name(f"ceg_jax.{name}"))
            for part, names in PARTS.items()
            for name in names
        } | {
            "training.step.Stage.update": lambda *given: stand_ins.update(*given),
            "decoding.writer.Devices.call": lambda *given, **static: stand_ins.call(*given, **static),
            "training.loop._runs_ahead": lambda: True,
            "family.generation.rounded_weights": lambda params, _: params,
            "family.run.matmul_ceiling": lambda _: 1e15,
        }
        for name, replacement in changes.items():
            stack.enter_context(mock.patch(f"ceg_jax.{name}", replacement))
        run_experiment(settings, RunFolder(Path(scratch) / "run"))
        stopwatch.lap()
    busy = stopwatch.seconds.pop(BUSY)
    rows = [[part, f"{stopwatch.seconds[part]:.1f}"] for part in (*PARTS, TRACING, REST)]
    print(
        render_table(["The devices wait for", "Seconds"], [*rows, ["in all", f"{sum(stopwatch.seconds.values()):.1f}"]])
    )
    print(f"\n{len(stand_ins.programs)} programs, {busy:.0f} s of steps, {peak_host_bytes() / 1e9:.1f} GB at the peak.")


def _enlarged(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """Writes the inputs at the wanted size. A story that comes again starts with another word."""
    source = read_stories(args.data)
    (folder / "stories").mkdir()
    for split in SPLITS:
        stories = source.split(split)
        with (folder / "stories" / f"{split}.txt").open("w", encoding="utf-8") as file:
            for number in range(args.stories if split == "train" else len(stories)):
                again, index = divmod(number, len(stories))
                first, *rest = stories[index].context
                file.write(
                    release_line(dataclasses.replace(stories[index], context=("So " * again + first, *rest))) + "\n"
                )
    with Path(args.knowledge).open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    with (folder / "knowledge.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *itertools.islice(itertools.cycle(rows), args.rows)])
    return {"data.stories": folder / "stories", "data.knowledge": folder / "knowledge.csv"}


if __name__ == "__main__":
    run_command(main)
