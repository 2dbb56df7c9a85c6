"""The check of a folder of seeds, sparing the settings that its model does not read."""

from collections.abc import Sequence
from typing import Any

from ceg_jax.evaluation.seeds import Seed, check_seeds, differing_keys
from ceg_jax.storage import Place


def require_seeds(paths: Sequence[Place]) -> None:
    check_seeds(paths, _differing_keys_that_are_read)


def _differing_keys_that_are_read(first: dict[str, Any], second: dict[str, Any], seeds: Sequence[Seed]) -> list[str]:
    # These import JAX, which takes seconds, and the seeds of a sweep do without them.
    from ceg_jax.ceg.sweeps import read_own_events
    from ceg_jax.experiments.effects import is_read
    from ceg_jax.pipeline.config import implied_settings

    family = str(first.get("model.family", "ceg"))
    implied = implied_settings(family) | {"model.family": family}
    both = implied | first, implied | second
    labelled = all(read_own_events(seed.settings, seed.fingerprints) for seed in seeds)
    return [key for key in differing_keys(*both) if any(is_read(key, values, labelled=labelled) for values in both)]
