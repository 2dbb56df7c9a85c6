"""A saved model, for a notebook or another training loop."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ceg_jax import storage
from ceg_jax.data.batches import Batch, Division, Packer
from ceg_jax.data.records import Prediction, Relation, Story
from ceg_jax.data.stories import story_from_text
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.errors import UserError
from ceg_jax.model.ceg import CEG, Params, losses
from ceg_jax.model.config import DTYPES, PRECISIONS, Compute
from ceg_jax.model.loss import Losses
from ceg_jax.model.saved import ModelSpec, load_params, load_spec, save_model
from ceg_jax.pipeline import texts
from ceg_jax.pipeline.generation import Generator, require_ending_writer


class Model:
    """What `load_model` returns. `params` is an ordinary Flax parameter tree, which may be replaced."""

    def __init__(self, spec: ModelSpec, params: Params) -> None:
        self._spec = spec
        self.params = params

    @property
    def module(self) -> CEG:
        return CEG(self._spec.config)

    @property
    def relations(self) -> tuple[Relation, ...]:
        return self._spec.relations

    def generate(self, stories: str | Story | Sequence[str | Story], **decoding: Any) -> list[Prediction]:
        """One prediction for each story. A string is a whole context. The keywords are the `decode.*` keys."""
        require_ending_writer(self._spec)
        given = [stories] if isinstance(stories, str | Story) else stories
        parsed = [story_from_text(story) if isinstance(story, str) else story for story in given]
        return list(Generator(self._spec, self.params, DecodeOptions(**decoding), len(parsed)).predictions(parsed))

    def batch(self, stories: Sequence[Story]) -> Batch:
        """Packs stories that have their endings and labelled events."""
        if not stories:
            raise UserError("A batch needs at least one story.")
        examples = texts.examples_of(texts.for_training(stories, self._spec), self._spec)
        packer = Packer(examples, Division.of(len(stories)), with_text=self._spec.config.reads_text)
        return packer.batch(np.arange(len(stories)))

    def loss(self, params: Params, batch: Batch, dropout_key: jax.Array | None = None) -> Losses:
        """A pure function, for jax.jit and jax.grad. Dropout is on when there is a key for it."""
        return losses(self._spec.config, params, batch, dropout_key)

    def save(self, folder: str | os.PathLike[str]) -> None:
        save_model(storage.locate(folder), self._spec, self.params)


def load_model(folder: str | os.PathLike[str], *, dtype: str = "float32", precision: str = "default") -> Model:
    if dtype not in DTYPES or precision not in PRECISIONS:
        raise UserError(f"dtype is one of {', '.join(DTYPES)}, and precision one of {', '.join(PRECISIONS)}.")
    place = storage.locate(folder)
    spec = load_spec(place).with_compute(Compute(dtype, precision))
    return Model(spec, jax.device_put(load_params(place, spec)))
