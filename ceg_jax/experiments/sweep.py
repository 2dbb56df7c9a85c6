"""A sweep's runs: every variant with every seed, sharing a teacher and its labels wherever they are the same."""

import functools
import shlex
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.data.stories import read_stories
from ceg_jax.errors import UserError
from ceg_jax.evaluation.metrics import SCORE_KEYS
from ceg_jax.families.base import Family
from ceg_jax.families.registry import family_named
from ceg_jax.pipeline.config import implied_settings, load_settings
from ceg_jax.run_folder import RunFolder
from ceg_jax.settings import is_harmless
from ceg_jax.storage import Place


@dataclass(frozen=True)
class Launch:
    """One call of `ceg train`."""

    config: str
    overrides: Mapping[str, str]
    workdir: Place
    variant: str | None  # None for a run that only labels

    @property
    def arguments(self) -> list[str]:
        stop = [] if self.variant else ["--stop_after=labels"]
        return ["train", f"--config={self.config}", f"--workdir={self.workdir}", *stop, *self.settings]

    @property
    def settings(self) -> list[str]:
        return [f"--config.{key}={value}" for key, value in self.overrides.items()]

    @property
    def is_done(self) -> bool:
        return RunFolder(self.workdir).is_finished if self.variant else RunFolder(self.workdir).is_labelled

    @property
    def command(self) -> str:
        return shlex.join(["ceg", *self.arguments])


def plan_sweep(
    config: str, variants: Sequence[str], seeds: Sequence[int], overrides: Mapping[str, str], root: Place
) -> list[Launch]:
    """The labelling runs, then the others. A seed changes the joint model; the teacher keeps the config's."""
    labelling: dict[Place, Launch] = {}
    launches = []
    source_of, usual = functools.cache(read_stories), load_settings(config, {}).flat()
    for variant in variants:
        name = f"{config}:{variant}"
        alone = load_settings(name, {})
        default = implied_settings(alone.model.family) | usual
        changes = {key: value for key, value in alone.flat().items() if value != default[key]}
        if clashes := changes.keys() & overrides.keys():
            raise UserError(f"The variant {variant} sets {min(clashes)} itself. Leave out the variant or the override.")
        settings = load_settings(name, overrides)
        family = family_named(settings.model.family)
        folder = root / _labels_name(changes, family)
        if reusing := family.reusing(settings, source_of(settings.data.stories), RunFolder(folder)):
            labelling.setdefault(folder, Launch(name, overrides, folder, None))
        own = dict(overrides) | reusing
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


def _labels_name(changes: Mapping[str, Any], family: type[Family]) -> str:
    """By the variant's own changes alone: the run in the folder refuses other overrides and other data itself."""
    shaping = [
        (key, value) for key, value in changes.items() if family.shapes_preparation(key) and not is_harmless(key)
    ]
    return f"labels-{fingerprint(shaping)[:8]}" if shaping else "labels"
