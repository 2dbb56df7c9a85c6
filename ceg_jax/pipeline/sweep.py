"""A sweep's runs: every variant with every seed, sharing a teacher and its labels wherever they are the same."""

import functools
import shlex
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ceg_jax.data.stories import read_stories
from ceg_jax.evaluation.metrics import SCORE_KEYS
from ceg_jax.pipeline.config import load_settings
from ceg_jax.pipeline.settings import BY_CONTENTS, Settings, is_harmless, shapes_labels
from ceg_jax.pipeline.texts import fingerprint


@dataclass(frozen=True)
class Launch:
    """One call of `ceg train`."""

    config: str
    overrides: Mapping[str, str]
    workdir: Path
    variant: str | None  # None for a run that only labels

    @property
    def arguments(self) -> list[str]:
        stop = [] if self.variant else ["--stop_after=labels"]
        settings = [f"--config.{key}={value}" for key, value in self.overrides.items()]
        return ["train", f"--config={self.config}", f"--workdir={self.workdir}", *stop, *settings]

    @property
    def command(self) -> str:
        return shlex.join(["ceg", *self.arguments])


def plan_sweep(
    config: str, variants: Sequence[str], seeds: Sequence[int], overrides: Mapping[str, str], root: Path
) -> list[Launch]:
    """The labelling runs, then the others. A seed changes the joint model; the teacher keeps the config's."""
    labelling: dict[Path, Launch] = {}
    launches = []
    comes_labelled = functools.cache(lambda source: read_stories(source).labelled)
    for variant in variants:
        name = f"{config}:{variant}"
        settings, own = load_settings(name, overrides), dict(overrides)
        if settings.model.memory != "none" and not comes_labelled(settings.data.stories):
            folder = root / f"labels-{_labels_fingerprint(settings)}"
            labelling.setdefault(folder, Launch(name, overrides, folder, None))
            own |= {"data.stories": str(folder / "labelled"), "data.knowledge": "", "teacher.model": ""}
        launches += [
            Launch(name, own | {"seed": str(seed)}, root / variant / f"seed-{seed}", variant) for seed in seeds
        ]
    return [*labelling.values(), *launches]


def summarise(results: Mapping[str, Sequence[Mapping[str, Any]]]) -> list[list[str]]:
    """A row for each variant: its seeds, and each score's mean and sample standard deviation over them."""

    def cell(scores: list[float]) -> str:
        return f"{statistics.mean(scores):.2f}" + (f" ± {statistics.stdev(scores):.2f}" if len(scores) > 1 else "")

    return [
        [variant, str(len(runs)), *(cell([run[key] for run in runs]) for key in SCORE_KEYS)]
        for variant, runs in results.items()
    ]


def _labels_fingerprint(settings: Settings) -> str:
    """Files count by name here, so that variants with different files get different labels."""
    return fingerprint(
        (key, value)
        for key, value in settings.flat().items()
        if shapes_labels(key) and (key in BY_CONTENTS or not is_harmless(key))
    )[:8]
