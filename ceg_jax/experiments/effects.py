"""What a setting does to a run. Two runs whose settings have the same effects are the same run."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ceg_jax.batching.batches import total_steps
from ceg_jax.data.fingerprints import file_fingerprint
from ceg_jax.family.run import Run
from ceg_jax.pipeline.experiment import run_type
from ceg_jax.settings import STAGES, DecodeOptions, may_change_on_resume


def is_read(key: str, values: Mapping[str, Any], *, labelled: bool, has_dev: bool = True) -> bool:
    """Tells whether a key can change a run's results, given its other `values` and whether its stories come with
    events.
    """
    ignored = run_type(values["model.family"]).ignored_keys(values, labelled)
    ignored += [f"decode.{name}" for name in DecodeOptions.idle(values["decode.beams"], values["decode.samples"])]
    if not (has_dev and values["joint.evals_per_epoch"]):
        ignored += ["joint.select_by", "data.max_dev_stories"]
    if not has_dev:
        ignored += ["joint.evals_per_epoch"]
    return key in values and not may_change_on_resume(key) and not key.startswith(tuple(ignored))


def effect_of(key: str, run: Run) -> Any:
    """`key` is one that the run reads.

    Its effect is equal for two spellings of a value, and for two caps that are not reached.
    """
    match key.split("."):
        case ["data", "stories"]:
            return run.stories
        case ["data", "max_dev_stories" | "max_test_stories" as name]:
            return run.stories[name.split("_")[1]]
        case ["data", "max_train_stories" | "max_labelled_stories"]:
            return [run.trains_on(stage) for stage in ("endings", "joint")]
        case ["data", "graph"]:
            return _contents(run.settings.data.graph or "sample")
        case [stage, "epochs" | "max_steps" | "batch_size" | "warmup_ratio" | "evals_per_epoch"] if stage in STAGES:
            return _schedule(stage, run)[key]
    return _contents(run.effect_of(key))


def _schedule(name: str, run: Run) -> dict[str, int]:
    stage, examples = getattr(run.settings, name), len(run.trains_on(name))
    steps = total_steps(examples, stage.batch_size, stage.epochs, stage.max_steps)
    return {
        f"{name}.epochs": steps,
        f"{name}.max_steps": steps,
        f"{name}.batch_size": min(stage.batch_size, examples),
        f"{name}.warmup_ratio": round(stage.warmup_ratio * steps),
        f"{name}.evals_per_epoch": min(run.settings.joint.evals_per_epoch, math.ceil(examples / stage.batch_size)),
    }


def _contents(value: Any) -> Any:
    """A value that names a local file or folder stands for what that holds."""
    if not (isinstance(value, str) and value and (path := Path(value).expanduser()).exists()):
        return value
    files = filter(Path.is_file, [path, *path.glob("*")])
    return {file.relative_to(path): file_fingerprint(file) for file in files} or path.resolve()
