"""A run's settings: their types, their defaults and their checks. docs/configuration.md explains each key."""

import dataclasses
import difflib
import numbers
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, get_args

import pydantic
from pydantic import Field

from ceg_jax.errors import UserError

DType = Literal["float32", "bfloat16"]
Precision = Literal["default", "high", "highest"]
Memory = Literal["states", "text", "none"]  # what CEG's ending reads of its events
DTYPES, PRECISIONS, MEMORIES = get_args(DType), get_args(Precision), get_args(Memory)
GIVEN_CHOICES = ("given", "shuffled")  # under which the data's events are read
EVENT_CHOICES = ("generated", *GIVEN_CHOICES, "none")
_NEEDS = {"length_penalty": "beams", "top_p": "samples", "temperature": "samples"}
Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
LearningRate = Annotated[float, Field(ge=1e-12)]  # less moves no float32 weight, and would train nothing

SEED = 44  # the release's
STAGES = ("teacher", "endings", "joint")  # those that train, in order; each has a group of keys and a folder
MODEL_KEYS = ("model.pretrained", "joint.init", "teacher.model")  # each names a model, perhaps on the hub


@dataclass(frozen=True)
class Compute:
    """How a model's numbers are computed. These choices leave the model the same, and are not saved with it."""

    dtype: str = "float32"
    precision: str = "default"
    remat: bool = False
    fused: bool = False  # the kernels of `nn.kernels`; they have no forward-mode derivative


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class DecodeOptions:
    """The `decode.*` keys and the commands' decoding flags. The defaults are the paper's: greedy search."""

    beams: int = _option(1, "beams for the ending")
    event_beams: int = _option(1, "beams for each event")
    length_penalty: float = _option(1.0, "an ending's score is its log-probability over length to this power")
    no_repeat_ngram: int = _option(0, "an ending repeats no n-gram of this size; 0 is off")
    max_new_tokens: int = _option(50, "the most tokens in an event or an ending")
    samples: int = _option(0, "sample this many endings and keep the one of minimum Bayes risk; 0 searches")
    top_p: float = _option(0.9, "sample from the likeliest tokens that hold this much probability")
    temperature: float = _option(1.0, "divides the logits when sampling")
    seed: int = _option(0, "for sampling, and for shuffled events")
    batch_size: int = _option(0, "stories decoded at once on each host; 0 is 64 a device, or fewer on a CPU")
    release_positions: bool = _option(False, "reproduce the release's position fault in events")

    def __post_init__(self) -> None:
        for name, lowest, highest in (
            ("beams", 1, 64),
            ("event_beams", 1, 16),
            ("length_penalty", -10, 10),
            ("no_repeat_ngram", 0, 16),
            ("max_new_tokens", 1, 1024),
            ("samples", 0, 256),
            ("top_p", 0.001, 1),
            ("temperature", 0.001, 100),
            ("seed", 0, 2**31 - 1),
            ("batch_size", 0, 65536),
        ):
            if not lowest <= getattr(self, name) <= highest:
                raise UserError(
                    f"The decoding setting {name} is {getattr(self, name)}; it runs from {lowest} to {highest}."
                )
        if self.samples and self.beams > 1:
            raise UserError("Endings are either sampled or searched for: set samples or beams, not both.")

    def changed(self, values: Mapping[str, Any]) -> "DecodeOptions":
        """Asking for beams ends sampling, and asking for samples ends the search."""
        displaced: dict[str, Any] = {"samples": 0} if "beams" in values else {}
        displaced |= {"beams": 1} if values.get("samples") else {}
        return replace(self, **(displaced | dict(values)))

    def reads(self, name: str) -> bool:
        return name not in self.idle(self.beams, self.samples)

    @staticmethod
    def idle(beams: int, samples: int) -> list[str]:
        """Names the settings that change nothing with so many beams and samples."""
        return [name for name, needed in _NEEDS.items() if not (beams > 1 if needed == "beams" else samples)]

    def refuse_idle_changes(self, *changed: "DecodeOptions") -> None:
        """Refuses a change in the first that none of them reads, since equal scores would pass for a null result."""
        for name, needed in _NEEDS.items():
            if getattr(changed[0], name) != getattr(self, name) and not any(other.reads(name) for other in changed):
                raise UserError(f"The decoding setting {name} would change nothing without {needed}. Set {needed} too.")


@dataclass(frozen=True)
class ModelSettings:
    """The `model.*` keys that all families share."""

    family: str = "ceg"
    dropout: Annotated[float, Field(ge=0, le=0.99)] | None = None
    dtype: DType = "float32"
    precision: Precision = "default"
    remat: bool = False

    @property
    def compute(self) -> Compute:
        return Compute(self.dtype, self.precision, self.remat)


@dataclass(frozen=True)
class DataSettings:
    stories: str = "sample"
    knowledge: str = ""
    graph: str = ""
    max_train_stories: Count = 0
    max_dev_stories: Count = 0
    max_test_stories: Count = 0
    max_labelled_stories: Count = 0
    max_events_per_story: Count = 0
    exclude_eval_stories: bool = True


@dataclass(frozen=True)
class StageSettings:
    epochs: Size = 8
    max_steps: Count = 0
    batch_size: Size = 4
    micro_batch_size: Count = 0
    learning_rate: LearningRate = 4e-5
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup_ratio: Share = 0.0
    clip_norm: Amount = 0.0
    weight_decay: Amount = 0.0
    checkpoint_every: Count = 5000


@dataclass(frozen=True)
class TeacherSettings(StageSettings):
    """The paper publishes no recipe for the teacher, so this one is ours."""

    epochs: Size = 1
    learning_rate: LearningRate = 1e-4
    warmup_ratio: Share = 0.06
    clip_norm: Amount = 1.0
    model: str = ""
    sees_ending: bool = True
    server: str = ""  # with one, `model` is the name of a language model there
    prompt: str = ""
    parallel: Size = 8

    def __post_init__(self) -> None:
        if self.server:
            check_server(self.server, "teacher.server")
            if not self.model:
                raise UserError("teacher.server needs teacher.model, the model's name on that server.")
        elif self.prompt:
            raise UserError("teacher.prompt is for a served teacher, so it needs teacher.server.")

    @property
    def saved_model(self) -> str:
        """Names the teacher of another run, if this run labels with one."""
        return "" if self.server else self.model


@dataclass(frozen=True)
class EndingsSettings(StageSettings):
    """The paper has no such stage, so it is off."""

    epochs: Count = 0
    batch_size: Size = 32
    learning_rate: LearningRate = 8e-5
    warmup_ratio: Share = 0.06
    clip_norm: Amount = 1.0


@dataclass(frozen=True)
class JointSettings(StageSettings):
    init: str = ""
    evals_per_epoch: Count = 4
    select_by: Literal["bleu_1", "bleu_2", "bleu_3", "bleu_4", "loss"] = "bleu_1"
    keep_checkpoint: bool = True


@dataclass(frozen=True)
class MeshSettings:
    fsdp: Size = 1


@dataclass(frozen=True)
class LogSettings:
    profile_steps: str = ""
    wandb: str = ""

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
        """Checks values keyed "group.key", which may be text from a command line. Other keys take their defaults."""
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
        return cls(checked.get("seed", SEED), **filled)

    def changed(self, values: Mapping[str, Any]) -> "Settings":
        changed = self.of(self.flat() | dict(values), type(self.options))
        return dataclasses.replace(self, seed=changed.seed, **{g: getattr(changed, g) for g in ("options", *_GROUPS)})

    def changes_from(self, usual: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in self.flat().items() if value != usual.get(key, value)}

    def flat(self) -> dict[str, Any]:
        """Returns every key's value. Their order is part of the names of a sweep's folders."""
        groups = {group: getattr(self, group) for group in ("options", *_GROUPS)}
        return {"seed": self.seed} | {
            key: getattr(values, name) for group, values in groups.items() for key, name in _keys(group, values).items()
        }


_GROUPS: dict[str, Any] = {f.name: f.type for f in dataclasses.fields(Settings) if dataclasses.is_dataclass(f.type)}


def decode_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Checks keywords as the `decode.*` keys are checked."""
    kinds = {f"decode.{name}": kind for name, kind in typing.get_type_hints(DecodeOptions).items()}
    return {name: _checked(f"decode.{name}", value, kinds) for name, value in values.items()}


def check_server(url: str, name: str) -> None:
    """A URL is recorded and shown, so it may hold no password or key. For that reason a wrong one is not repeated."""
    found = re.fullmatch(r"https?://(?:[\w.-]+|\[[\da-fA-F:]+\])(?::(\d+))?(?:/[^\s@?#]*)?", url)
    if not found or int(found[1] or 0) > 65535:
        raise UserError(f"{name} must be a URL such as http://127.0.0.1:8000/v1. Any key belongs in OPENAI_API_KEY.")


def may_change_on_resume(key: str) -> bool:
    return (
        key in ("model.remat", "decode.batch_size", "joint.keep_checkpoint", "teacher.server", "teacher.parallel")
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
