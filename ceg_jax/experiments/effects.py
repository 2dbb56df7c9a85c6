"""What a setting does to a run. Two runs whose settings have the same effects are the same run."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ceg_jax.batching.batches import total_steps
from ceg_jax.data.fingerprints import file_fingerprint
from ceg_jax.families.base import Family, Inputs
from ceg_jax.settings import is_harmless

STAGES = ("teacher", "endings", "joint")


def is_read(key: str, values: Mapping[str, Any], family: type[Family], *, labelled: bool, has_dev: bool = True) -> bool:
    """Whether a key can change a run's results, given its other `values` and whether its stories come with events."""
    ignored = [*family.ignores(values, labelled)]
    if not values["decode.samples"]:
        ignored += ["decode.top_p", "decode.temperature"]
    if values["decode.beams"] == 1:
        ignored += ["decode.length_penalty"]
    if not (has_dev and values["joint.evals_per_epoch"]):
        ignored += ["joint.select_by", "data.max_dev_stories"]
    if not has_dev:
        ignored += ["joint.evals_per_epoch"]
    return key in values and not is_harmless(key) and not key.startswith(tuple(ignored))


def effect_of(key: str, inputs: Inputs, family: type[Family]) -> Any:
    """Of a key that the run reads. It is equal for two spellings of a value, and for two caps that are not reached."""
    match key.split("."):
        case ["data", "stories"]:
            return inputs.stories
        case ["data", "max_dev_stories" | "max_test_stories" as name]:
            return inputs.stories[name.split("_")[1]]
        case ["data", "max_train_stories" | "max_labelled_stories"]:
            return [family.trains_on(stage, inputs) for stage in ("endings", "joint")]
        case ["data", "knowledge" | "exclude_eval_stories"]:
            return [family.trains_on(stage, inputs) for stage in STAGES]
        case ["data", "graph"]:
            return _contents(inputs.settings.data.graph or "sample")
        case [stage, "epochs" | "max_steps" | "batch_size" | "warmup_ratio" | "evals_per_epoch"] if stage in STAGES:
            return _schedule(stage, inputs, family)[key]
    return _contents(family.effect_of(key, inputs))


def _schedule(name: str, inputs: Inputs, family: type[Family]) -> dict[str, int]:
    stage, examples = getattr(inputs.settings, name), len(family.trains_on(name, inputs))
    steps = total_steps(examples, stage.batch_size, stage.epochs, stage.max_steps)
    return {
        f"{name}.epochs": steps,
        f"{name}.max_steps": steps,
        f"{name}.batch_size": min(stage.batch_size, examples),
        f"{name}.warmup_ratio": round(stage.warmup_ratio * steps),
        f"{name}.evals_per_epoch": min(inputs.settings.joint.evals_per_epoch, math.ceil(examples / stage.batch_size)),
    }


def _contents(value: Any) -> Any:
    """A value that names a local file or folder stands for what that holds."""
    if not (isinstance(value, str) and value and (path := Path(value).expanduser()).exists()):
        return value
    files = filter(Path.is_file, [path, *path.glob("*")])
    return {file.relative_to(path): file_fingerprint(file) for file in files} or path.resolve()
