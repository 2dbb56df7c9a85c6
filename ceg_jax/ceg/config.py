"""What fixes CEG: BART's sizes, what the generation decoder reads, and how it computes."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Literal

from pydantic import Field

from ceg_jax.errors import UserError
from ceg_jax.nn.bart import StackConfig
from ceg_jax.settings import Memory

ONLY_IN_TRAINING = ("event_weight", "ending_weight", "event_dropout", "label_smoothing")


@dataclass(frozen=True, kw_only=True)
class Method:
    """How the joint model learns. The defaults are the paper's, and the teacher's."""

    event_weight: Annotated[float, Field(ge=0)] = 1.0
    ending_weight: Annotated[float, Field(ge=0)] = 1.0
    event_dropout: Annotated[float, Field(ge=0, le=1)] = 0.0  # the chance that the ending does not see an event
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    keep_events: Annotated[int, Field(ge=0)] = 0  # of each story, by a learnt score; 0 is all, with no score

    @property
    def departures(self) -> str:
        """Names the keys that make the trained model compute something other than the paper's does."""
        changed = (option.name for option in fields(Method) if getattr(self, option.name) != option.default)
        return ", ".join(f"model.{name}" for name in changed if name not in ONLY_IN_TRAINING)


@dataclass(frozen=True)
class CegOptions(Method):
    """CEG's own `model.*` keys."""

    pretrained: str = "facebook/bart-base"
    memory: Memory = "states"
    relations: str = ""
    relation_types: str = ""
    release_tokens: bool = False
    inference_init: Literal["pretrained", "teacher"] = "pretrained"

    def __post_init__(self) -> None:
        if not self.ending_weight and (self.memory == "none" or not self.event_weight):
            raise UserError("Every loss has a weight of 0, so nothing would be learnt. Raise model.ending_weight.")
        if self.keep_events and (self.memory == "none" or not self.ending_weight):
            raise UserError("model.keep_events needs events to choose from, and the ending's loss to learn from.")

    @property
    def method(self) -> Method:
        return Method(**{option.name: getattr(self, option.name) for option in fields(Method)})


@dataclass(frozen=True)
class ModelConfig(StackConfig):
    memory: str = "states"
    teacher: bool = False  # plain BART that writes events: it has no generation decoder
    method: Method = field(default_factory=Method)

    @property
    def writes_events(self) -> bool:
        return self.teacher or self.memory != "none"

    @property
    def writes_endings(self) -> bool:
        return not self.teacher

    @property
    def loss_weights(self) -> dict[str, float]:
        event = {"event": self.method.event_weight} if self.writes_events else {}
        return event | ({"ending": self.method.ending_weight} if self.writes_endings else {})

    @property
    def reads_text(self) -> bool:
        return self.writes_endings and self.memory == "text"
