"""A run's settings, typed and checked. Their defaults are in configs/joint.py."""

import dataclasses
import difflib
import math
import re
from dataclasses import dataclass
from typing import Any

from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.errors import UserError
from ceg_jax.model.config import DTYPES, MEMORIES, PRECISIONS, Compute


@dataclass(frozen=True)
class ModelSettings:
    pretrained: str
    memory: str
    relations: str
    relation_types: str
    dropout: float | None
    dtype: str
    precision: str
    remat: bool

    @property
    def compute(self) -> Compute:
        return Compute(self.dtype, self.precision, self.remat)


@dataclass(frozen=True)
class DataSettings:
    stories: str
    knowledge: str
    max_train_stories: int
    max_dev_stories: int
    max_test_stories: int
    exclude_eval_stories: bool


@dataclass(frozen=True)
class StageSettings:
    epochs: int
    max_steps: int
    batch_size: int
    micro_batch_size: int
    learning_rate: float
    warmup_ratio: float
    clip_norm: float
    checkpoint_every: int


@dataclass(frozen=True)
class TeacherSettings(StageSettings):
    model: str
    sees_ending: bool


@dataclass(frozen=True)
class JointSettings(StageSettings):
    init: str
    evals_per_epoch: int


@dataclass(frozen=True)
class MeshSettings:
    fsdp: int


@dataclass(frozen=True)
class LogSettings:
    profile_steps: str  # "10-12", or "10"

    @property
    def profiled(self) -> range:
        steps = [int(step) for step in self.profile_steps.split("-") if step]
        return range(steps[0], steps[-1] + 1) if steps else range(0)


@dataclass(frozen=True)
class Settings:
    seed: int
    model: ModelSettings
    data: DataSettings
    teacher: TeacherSettings
    joint: JointSettings
    decode: DecodeOptions
    mesh: MeshSettings
    log: LogSettings

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Settings":
        """From a value for every key, named "group.key". A value may be text, as typed on a command line."""
        checked = {key: _checked(key, value) for key, value in values.items()}
        groups = {
            group: kind(**{field.name: checked[f"{group}.{field.name}"] for field in dataclasses.fields(kind)})
            for group, kind in _GROUPS.items()
        }
        return cls(seed=checked["seed"], **groups)

    def flat(self) -> dict[str, Any]:
        return {
            key: getattr(getattr(self, key.split(".")[0]), key.split(".")[1]) if "." in key else self.seed
            for key in _TYPES
        }


_GROUPS: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Settings) if field.name != "seed"}
_TYPES: dict[str, Any] = {"seed": int} | {
    f"{group}.{field.name}": field.type for group, kind in _GROUPS.items() for field in dataclasses.fields(kind)
}
_CHOICES = {"model.memory": MEMORIES, "model.dtype": DTYPES, "model.precision": PRECISIONS}
_BOUNDS = {
    "seed": (0, 2**31 - 1),
    "dropout": (0, 0.99),
    "learning_rate": (1e-12, math.inf),  # less than this moves no float32 weight, and the run would train nothing
    "warmup_ratio": (0, 1),
    **dict.fromkeys(("epochs", "batch_size", "fsdp"), (1, math.inf)),
}


def is_harmless(key: str) -> bool:
    """Whether a run may continue with this key changed."""
    return (
        key in ("model.remat", "decode.batch_size")
        or key.startswith(("mesh.", "log."))
        or key.endswith((".micro_batch_size", ".checkpoint_every"))
    )


def shapes_labels(key: str) -> bool:
    """Whether the teacher or its labels can depend on this key."""
    later = key.startswith(("joint.", "decode.")) or key in ("model.memory", "model.relation_types")
    return key == "decode.max_new_tokens" or not later


def _checked(key: str, value: Any) -> Any:
    if key not in _TYPES:
        close = difflib.get_close_matches(key, _TYPES, n=1)
        raise UserError(f"There is no config key {key}." + (f" Did you mean {close[0]}?" if close else ""))
    kind, text = _TYPES[key], str(value).strip()
    if kind is str:
        if not isinstance(value, str) and not hasattr(value, "__fspath__"):
            raise UserError(f"{key} is {value!r}; it must be a string.")
        if key in _CHOICES and text not in _CHOICES[key]:
            raise UserError(f"{key} is {text!r}; it must be one of {', '.join(_CHOICES[key])}.")
        if key == "log.profile_steps" and not re.fullmatch(r"([1-9]\d*(-\d+)?)?", text):
            raise UserError(f"{key} is {text!r}; it must be a step or a range of steps, such as 10-12.")
        return text
    if kind is bool:
        if text.lower() not in ("true", "false", "1", "0"):
            raise UserError(f"{key} is {value!r}; it must be true or false.")
        return text.lower() in ("true", "1")
    if kind == float | None and text.lower() in ("", "none"):
        return None
    return _number(key, text, int if kind is int else float)


def _number(key: str, text: str, kind: type) -> float:
    try:
        number = kind(text)
    except ValueError:
        raise UserError(f"{key} is {text!r}; it must be a {'whole ' if kind is int else ''}number.") from None
    lowest, highest = _BOUNDS.get(key.rpartition(".")[2], (0, math.inf))
    if not key.startswith("decode.") and not (lowest <= number <= highest and math.isfinite(number)):
        bounds = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise UserError(f"{key} is {text}; it must be {bounds}.")
    return number
