"""The interface between a family and everything that trains, decodes, saves and plans it."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import flax.linen as nn
import optax
from jax import Array
from jax.sharding import Mesh

from ceg_jax.batching.batches import Packer
from ceg_jax.batching.tokens import Tokenizer
from ceg_jax.data.records import Relation, Story
from ceg_jax.data.stories import StorySource
from ceg_jax.decoding.devices import Devices
from ceg_jax.decoding.options import EVENT_CHOICES, GIVEN_CHOICES, DecodeOptions
from ceg_jax.decoding.writer import Writer
from ceg_jax.errors import UserError
from ceg_jax.nn.compute import Compute
from ceg_jax.nn.loss import Term
from ceg_jax.nn.tensors import Params
from ceg_jax.run_folder import RunFolder
from ceg_jax.settings import Settings, StageSettings, option_keys
from ceg_jax.storage import Place
from ceg_jax.training.state import adam


def stored_options(kind: type, values: Mapping[str, Any], folder: Place) -> Any:
    """Builds a family's options from the values that the saved model in `folder` holds."""
    if unknown := sorted(values.keys() - {option.name for option in fields(kind)}):
        raise UserError(
            f"{folder} has {', '.join(f'model.{name}' for name in unknown)}, which this code does not know. "
            "Open it with the code that trained it, which is newer or was changed."
        )
    return kind(**values)


class Family(ABC):
    """A subclass is a family. An instance, called a *spec*, is all of one model but its weights."""

    Options: ClassVar[type]  # a dataclass of its own `model.*` keys
    OTHER_KEYS: ClassVar[tuple[str, ...]] = ()  # the starts of other keys that only it reads
    GATHERS_WEIGHTS: ClassVar[bool] = False  # whether `loss` takes FSDP's shards, and gathers each when it is needed
    CPU_DECODING_BATCH: ClassVar[int] = 32

    tokenizer: Tokenizer
    provenance: dict[str, Any]

    # Making one.

    @classmethod
    def owns(cls, key: str) -> bool:
        return key in option_keys(cls.Options) or key.startswith(cls.OTHER_KEYS)

    @classmethod
    @abstractmethod
    def plan(cls, inputs: "Inputs", *, estimate: bool = False) -> "Plan":
        """Checks all that a run reads, before any weights load. An estimate may do without some of it."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """For model.json."""

    def save_files(self, folder: Path) -> None:
        """What `restore` needs beside model.json."""
        self.tokenizer.save(folder)

    @classmethod
    @abstractmethod
    def restore(cls, stored: dict[str, Any], folder: Place) -> Self:
        """From model.json, and the saved model's folder."""

    @property
    @abstractmethod
    def compute(self) -> Compute: ...

    @abstractmethod
    def with_compute(self, compute: Compute) -> Self: ...

    def fused(self, mesh: Mesh, *, trial: bool = True) -> Self:
        """With the fused kernels, if it has any that suit these devices and pass a trial on them."""
        return self

    @abstractmethod
    def param_shapes(self) -> Params: ...

    @abstractmethod
    def initial_params(self, settings: Settings, start: Params | None) -> Params:
        """`start` is the weights that `joint.init` names."""

    # Training.

    @abstractmethod
    def examples(self, stories: Sequence[Story]) -> Any:
        """Tokenised for the loss, and with a length."""

    @abstractmethod
    def packer(self, examples: Any, batch_size: int, devices: int = 1, micro_batch_size: int = 0) -> Packer: ...

    def cpu_micro_batch(self, examples: Any) -> int:
        """The stories that keep a CPU busy; 0 is all."""
        return 0

    @abstractmethod
    def loss(self, params: Params, batch: Any, key: Array | None) -> dict[str, Term]:
        """Dropout is on when there is a key for it."""

    def weights(self, step: Any) -> dict[str, Any]:
        """Of the terms that do not weigh 1. Steps count from 1."""
        return {}

    def optimiser(self, rate: optax.Schedule, steps_per_epoch: int) -> optax.GradientTransformation:
        """Its update is also given `terms`, the step's means. A `rate_scale` in its state shows in the logged rate."""
        return adam(rate)

    @abstractmethod
    def flops(self, batch: Any) -> float:
        """That training on it needs, padding and recomputation left out."""

    # Decoding.

    @abstractmethod
    def check(self, stories: Sequence[Story]) -> None:
        """Refuses a context, or an ending if there is one, that the model cannot read."""

    @abstractmethod
    def writer(self, devices: Devices, options: DecodeOptions, batch_size: int) -> Writer: ...

    def with_events(
        self, stories: Sequence[Story], choice: str, options: DecodeOptions, *, from_file: bool = False
    ) -> Sequence[Story]:
        """The stories as its writer takes them under `--events`."""
        if choice not in EVENT_CHOICES:
            raise UserError(f"events is {choice!r}; it must be one of {', '.join(EVENT_CHOICES)}.")
        if choice in GIVEN_CHOICES and not self.relations:
            raise UserError(f"This model reads no events, so they cannot be {choice}.")
        return stories

    @property
    def writes_endings(self) -> bool:
        return True

    @property
    def relations(self) -> tuple[Relation, ...]:
        """Those that it writes events for."""
        return ()

    @property
    def module(self) -> nn.Module:
        raise UserError("This model's family has no Flax module from a batch to its losses. Use Model.loss.")

    # Telling apart the runs of a sweep.

    @classmethod
    def ignores(cls, values: Mapping[str, Any], labelled: bool) -> list[str]:
        """The starts of keys that a run with these settings does not read. `labelled` stories come with events."""
        return []

    @classmethod
    def effect_of(cls, key: str, inputs: "Inputs") -> Any:
        """A key's value, in a form that is equal wherever the run would be the same."""
        return inputs.settings.flat()[key]

    @classmethod
    def trains_on(cls, stage: str, inputs: "Inputs") -> Sequence[Any]:
        """What the stage `teacher`, `endings` or `joint` learns from. Empty if the run has no such stage."""
        return inputs.stories["train"] if stage == "joint" else ()

    # Sharing what `Plan.prepare` makes.

    @classmethod
    def shapes_preparation(cls, key: str) -> bool:
        return False

    @classmethod
    def reusing(cls, settings: Settings, source: StorySource, run: RunFolder) -> dict[str, str]:
        """The settings with which a run takes what another has prepared. Empty if there is nothing to prepare."""
        return {}

    @classmethod
    def shapes_teacher(cls, key: str) -> bool:
        """Some of the keys that shape the preparation."""
        return False

    @classmethod
    def reusing_teacher(cls, settings: Settings, run: RunFolder) -> dict[str, str]:
        """The settings with which a run labels by another's teacher. Empty if it trains none."""
        return {}


@dataclass(frozen=True)
class Inputs:
    settings: Settings
    source: StorySource
    stories: dict[str, Sequence[Story]]  # by split

    @property
    def provenance(self) -> dict[str, Any]:
        return {"sample": self.source.is_sample}

    @property
    def all_stories(self) -> list[Story]:
        return list(itertools.chain(*self.stories.values()))


@dataclass(frozen=True)
class Training:
    """A stage to be estimated."""

    spec: Family
    stage: StageSettings
    examples: Any
    cache_bytes: int = 0


@dataclass(frozen=True)
class Decoding:
    """A stage to be estimated."""

    spec: Family
    options: DecodeOptions
    passes: Sequence[Sequence[Story]]


@dataclass(frozen=True)
class Plan(Inputs):
    """One run. A family whose stories need more than tokenising subclasses it."""

    joint: Family

    @property
    def joint_stories(self) -> Sequence[Story]:
        """The training stories of the joint stage."""
        return self.stories["train"]

    def fingerprints(self) -> dict[str, str]:
        """Of what each of the family's own keys names, so that a run's inputs can be moved but not swapped."""
        return {}

    def starting_points(self) -> dict[str, Callable[[], str]]:
        """How to fingerprint what its weights start from. These files are large, so a finished run leaves them."""
        return {}

    def prepare(self, run: RunFolder, stop_after: str | None) -> None:
        """Makes what the stories still need. It skips what the folder holds, and continues what it began."""
        if stop_after:
            raise UserError(f"{self.settings.model.family} has no teacher and no labels to stop after.")

    def initial_params(self, run: RunFolder, start: Params | None) -> Params:
        """`start` is the weights that `joint.init` names."""
        return self.joint.initial_params(self.settings, start)

    def examples(self, run: RunFolder) -> AbstractContextManager[Any]:
        """The training examples, until the model is saved."""
        return nullcontext(self.joint.examples(self.joint_stories))

    def estimate(self, stage: str) -> Training | Decoding | str:
        """The work of `joint` or of a stage before it, or else why the run has no such stage."""
        if stage != "joint":
            return f"{self.settings.model.family} has none"
        return Training(self.joint, self.settings.joint, self.joint.examples(self.joint_stories))
