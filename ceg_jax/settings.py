"""A run's settings, typed and checked. Their defaults are in configs/joint.py, and in a family's Options."""

import dataclasses
import difflib
import numbers
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic
from ml_collections import FieldReference
from pydantic import Field

from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.errors import UserError
from ceg_jax.nn.compute import Compute, DType, Precision

Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(ge=1)]


class CegDefault(FieldReference):
    """In a config, the default of one of CEG's own keys. Another family takes the value only once it is assigned."""

    def __init__(self, default: Any) -> None:
        super().__init__(default)
        self.is_assigned = False

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.is_assigned = True


@dataclass(frozen=True)
class ModelSettings:
    """The `model.*` keys that all families share."""

    family: str
    dropout: Annotated[float, Field(ge=0, le=0.99)] | None
    dtype: DType
    precision: Precision
    remat: bool

    @property
    def compute(self) -> Compute:
        return Compute(self.dtype, self.precision, self.remat)


@dataclass(frozen=True)
class DataSettings:
    stories: str
    knowledge: str
    graph: str
    max_train_stories: Count
    max_dev_stories: Count
    max_test_stories: Count
    max_labelled_stories: Count
    max_events_per_story: Count
    exclude_eval_stories: bool


@dataclass(frozen=True)
class StageSettings:
    epochs: Size
    max_steps: Count
    batch_size: Size
    micro_batch_size: Count
    learning_rate: Annotated[float, Field(ge=1e-12)]  # less moves no float32 weight, and would train nothing
    schedule: Literal["linear", "cosine", "constant"]
    warmup_ratio: Annotated[float, Field(ge=0, le=1)]
    clip_norm: Annotated[float, Field(ge=0)]
    weight_decay: Annotated[float, Field(ge=0)]
    checkpoint_every: Count


@dataclass(frozen=True)
class TeacherSettings(StageSettings):
    model: str
    sees_ending: bool


@dataclass(frozen=True)
class EndingsSettings(StageSettings):
    epochs: Count


@dataclass(frozen=True)
class JointSettings(StageSettings):
    init: str
    evals_per_epoch: Count
    select_by: Literal["bleu_1", "bleu_2", "bleu_3", "bleu_4", "loss"]
    keep_checkpoint: bool


@dataclass(frozen=True)
class MeshSettings:
    fsdp: Size


@dataclass(frozen=True)
class LogSettings:
    profile_steps: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"([1-9]\d*(-\d+)?)?", steps := self.profile_steps):
            raise UserError(f"log.profile_steps is {steps!r}; it must be a step or a range of steps, such as 10-12.")

    @property
    def profiled(self) -> range:
        steps = [int(step) for step in self.profile_steps.split("-") if step]
        return range(steps[0], steps[-1] + 1) if steps else range(0)


@dataclass(frozen=True)
class Settings:
    seed: int
    model: ModelSettings
    options: Any  # the family's own `model.*` keys
    data: DataSettings
    teacher: TeacherSettings
    endings: EndingsSettings
    joint: JointSettings
    decode: DecodeOptions
    mesh: MeshSettings
    log: LogSettings
    unread: tuple[str, ...] = ()  # keys that were changed, but are another family's
    began_in_version_2: bool = False  # or in 1: such a run continues on the stories that it began with

    @classmethod
    def of(cls, values: Mapping[str, Any], options: type) -> "Settings":
        """From a value for every key, named "group.key". A value may be text, as typed on a command line."""
        groups = _GROUPS | {"options": options}
        kinds: dict[str, Any] = {"seed": Annotated[int, Field(ge=0, lt=2**31)]}
        for group, kind in groups.items():
            hints = typing.get_type_hints(kind, include_extras=True)
            kinds |= {key: hints[name] for key, name in _keys(group, kind).items()}
        checked = {key: _checked(key, value, kinds) for key, value in values.items()}
        for option in dataclasses.fields(options):
            if option.default is dataclasses.MISSING and f"model.{option.name}" not in checked:
                raise UserError(f"model.{option.name} has no default, so it must be set.")
        filled = {
            group: kind(**{name: checked[key] for key, name in _keys(group, kind).items() if key in checked})
            for group, kind in groups.items()
        }
        return cls(checked["seed"], **filled)

    def changed(self, values: Mapping[str, Any]) -> "Settings":
        changed = self.of(self.flat() | dict(values), type(self.options))
        return dataclasses.replace(self, seed=changed.seed, **{g: getattr(changed, g) for g in ("options", *_GROUPS)})

    def flat(self) -> dict[str, Any]:
        """The order is part of the names of a sweep's folders."""
        groups = {group: getattr(self, group) for group in ("options", *_GROUPS)}
        return {"seed": self.seed} | {
            key: getattr(values, name) for group, values in groups.items() for key, name in _keys(group, values).items()
        }


_GROUPS: dict[str, Any] = {f.name: f.type for f in dataclasses.fields(Settings) if dataclasses.is_dataclass(f.type)}


def decode_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Checks keywords as the `decode.*` keys are checked."""
    kinds = {f"decode.{name}": kind for name, kind in typing.get_type_hints(DecodeOptions).items()}
    return {name: _checked(f"decode.{name}", value, kinds) for name, value in values.items()}


def is_harmless(key: str) -> bool:
    """Whether a run may continue with this key changed."""
    return (
        key in ("model.remat", "decode.batch_size", "joint.keep_checkpoint")
        or key.startswith(("mesh.", "log."))
        or key.endswith((".micro_batch_size", ".checkpoint_every"))
    )


def option_keys(options: type) -> list[str]:
    return list(_keys("options", options))


def _keys(group: str, kind: Any) -> dict[str, str]:
    return {f"{'model' if group == 'options' else group}.{f.name}": f.name for f in dataclasses.fields(kind)}


def _checked(key: str, value: Any, kinds: Mapping[str, Any]) -> Any:
    if key not in kinds:
        close = difflib.get_close_matches(key, kinds, n=1)
        raise UserError(f"There is no config key {key}." + (f" Did you mean {close[0]}?" if close else ""))
    given = str(value).strip() if isinstance(value, str | numbers.Number) or hasattr(value, "__fspath__") else value
    if type(None) in typing.get_args(kinds[key]) and str(given).lower() in ("", "none"):
        return None
    try:
        return pydantic.TypeAdapter(kinds[key], config={"allow_inf_nan": False}).validate_python(given)
    except pydantic.ValidationError as error:
        rule = error.errors()[0]["msg"].replace("Input should", "it must").partition(", unable")[0]
        raise UserError(f"{key} is {given!r}; {rule}.") from None
