"""The interface between a model and everything that trains, decodes, saves and plans it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar, Self

import optax
from jax import Array
from jax.sharding import Mesh

from ceg_jax.batching.batches import Packer
from ceg_jax.batching.tokens import Tokenizer
from ceg_jax.data.records import Relation, Story
from ceg_jax.decoding.writer import Devices, Writer
from ceg_jax.errors import UserError
from ceg_jax.nn.loss import Term
from ceg_jax.settings import Compute, DecodeOptions, option_keys
from ceg_jax.storage import Place
from ceg_jax.storage.tensors import Params


class Family(ABC):
    """A subclass is a family of models. An instance, called a *spec*, is all of one model but its weights."""

    Options: ClassVar[type]  # a dataclass of its own `model.*` keys, with their defaults
    OTHER_KEYS: ClassVar[tuple[str, ...]] = ()  # the starts of other keys that only it reads
    GATHERS_WEIGHTS: ClassVar[bool] = False  # whether `loss` takes FSDP's shards, and gathers each when it is needed
    CPU_DECODING_BATCH: ClassVar[int] = 32

    tokenizer: Tokenizer
    provenance: dict[str, Any]

    @classmethod
    def owns(cls, key: str) -> bool:
        return key in option_keys(cls.Options) or key.startswith(cls.OTHER_KEYS)

    @property
    @abstractmethod
    def compute(self) -> Compute: ...

    @abstractmethod
    def with_compute(self, compute: Compute) -> Self: ...

    def fused(self, mesh: Mesh, *, trial: bool = True) -> Self:
        """Turns on the fused kernels, if the model has any that suit these devices and pass a trial on them."""
        return self

    # Training.

    @abstractmethod
    def param_shapes(self) -> Params: ...

    @abstractmethod
    def examples(self, stories: Sequence[Story]) -> Any:
        """Tokenises stories for the loss. The result has a length."""

    @abstractmethod
    def packer(self, examples: Any, batch_size: int, devices: int = 1, micro_batch_size: int = 0) -> Packer: ...

    def cpu_micro_batch(self, examples: Any) -> int:
        """Returns how many stories keep a CPU busy, or 0 for all."""
        return 0

    @abstractmethod
    def loss(self, params: Params, batch: Any, key: Array | None) -> dict[str, Term]:
        """Dropout is on when there is a key for it."""

    def weights(self, step: Any) -> dict[str, Any]:
        """Returns the weight of each term that does not weigh 1. Steps count from 1."""
        return {}

    def optimiser(self, rate: optax.Schedule, steps_per_epoch: int) -> optax.GradientTransformation:
        """Its update is also given `terms`, the step's mean of each term."""
        return optax.adamw(rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0.0)

    def logged_rate(self, scheduled: Array, optimiser: optax.OptState) -> Array:
        """Returns the learning rate in effect, for an optimiser that changes the schedule's."""
        return scheduled

    @abstractmethod
    def flops(self, batch: Any) -> float:
        """Counts the FLOP to train on this batch, without padding or recomputation."""

    # Decoding.

    @abstractmethod
    def check(self, stories: Sequence[Story]) -> None:
        """Refuses a story for which the model cannot write an ending, or whose gold ending it cannot read."""

    @abstractmethod
    def writer(self, devices: Devices, options: DecodeOptions, batch_size: int) -> Writer: ...

    @property
    def relations(self) -> tuple[Relation, ...]:
        """The relations for which the model writes events."""
        return ()

    # Saving.

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Returns the model's own entries in model.json."""

    def save_files(self, folder: Path) -> None:
        """Writes what `restore` needs beside model.json."""
        self.tokenizer.save(folder)

    @classmethod
    @abstractmethod
    def restore(cls, stored: dict[str, Any], folder: Place) -> Self:
        """Builds a spec from the contents of model.json and the saved model's folder."""

    @property
    def usage(self) -> str:
        """What the model card says of its use."""
        call = 'load_model("FOLDER_OR_HUB_NAME").generate("Mia baked a cake. Her dog saw it.")'
        return f"It writes a story's ending.\n\n```python\nfrom ceg_jax import load_model\n\n{call}\n```"


def stored_options(kind: type, values: Mapping[str, Any], folder: Place) -> Any:
    """Builds a family's options from the values that the saved model in `folder` holds."""
    if unknown := sorted(values.keys() - {option.name for option in fields(kind)}):
        raise UserError(
            f"{folder} has {', '.join(f'model.{name}' for name in unknown)}, which this code does not know. "
            "Open it with the code that trained it, which is newer or was changed."
        )
    return kind(**values)
