"""What fixes CEG: BART's sizes, what the generation decoder reads, and how it computes."""

from dataclasses import dataclass
from typing import Literal, get_args

from ceg_jax.nn.bart.config import StackConfig

Memory = Literal["states", "text", "none"]
MEMORIES = get_args(Memory)


@dataclass(frozen=True)
class CegOptions:
    """Its own `model.*` keys. Their defaults are in configs/joint.py."""

    pretrained: str
    memory: Memory
    relations: str
    relation_types: str


@dataclass(frozen=True)
class ModelConfig(StackConfig):
    memory: str = "states"
    teacher: bool = False  # plain BART that writes events: it has no generation decoder

    @property
    def writes_events(self) -> bool:
        return self.teacher or self.memory != "none"

    @property
    def writes_endings(self) -> bool:
        return not self.teacher

    @property
    def reads_text(self) -> bool:
        return self.writes_endings and self.memory == "text"
