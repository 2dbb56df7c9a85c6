"""A saved model, for a notebook or another training loop."""

import os
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from ceg_jax import storage
from ceg_jax.data.records import Prediction, Relation, Story
from ceg_jax.data.stories import story_from_text
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.errors import UserError
from ceg_jax.families.base import Family
from ceg_jax.families.generation import Generator, check_contexts
from ceg_jax.families.saved import load_params, load_spec, save_model
from ceg_jax.nn.compute import DTYPES, PRECISIONS, Compute
from ceg_jax.nn.loss import Losses
from ceg_jax.nn.tensors import Params


class Model:
    """What `load_model` returns. `params` is an ordinary tree of arrays, which may be replaced."""

    def __init__(self, spec: Family, params: Params) -> None:
        self._spec = spec
        self.params = params

    @property
    def module(self) -> nn.Module:
        return self._spec.module

    @property
    def relations(self) -> tuple[Relation, ...]:
        return self._spec.relations

    def generate(self, stories: str | Story | Sequence[str | Story], **decoding: Any) -> list[Prediction]:
        """One prediction for each story. A string is a whole context. The keywords are the `decode.*` keys."""
        given = [stories] if isinstance(stories, str | Story) else stories
        parsed = [story_from_text(story) if isinstance(story, str) else story for story in given]
        check_contexts(self._spec, parsed)
        return list(Generator(self._spec, self.params, DecodeOptions(**decoding), len(parsed)).predictions(parsed))

    def batch(self, stories: Sequence[Story]) -> Any:
        """Packs stories that have their endings, and for CEG their labelled events."""
        if not stories:
            raise UserError("A batch needs at least one story.")
        return self._spec.packer(self._spec.examples(stories), len(stories)).batch(np.arange(len(stories)))

    def loss(self, params: Params, batch: Any, dropout_key: jax.Array | None = None, *, step: Any = 1) -> Losses:
        """A pure function, for jax.jit and jax.grad. Dropout is on when there is a key. `step` sets the weights."""
        return Losses(self._spec.loss(params, batch, dropout_key), self._spec.weights(step))

    def save(self, folder: str | os.PathLike[str]) -> None:
        save_model(storage.locate(folder), self._spec, self.params)


def load_model(folder: str | os.PathLike[str], *, dtype: str = "float32", precision: str = "default") -> Model:
    if dtype not in DTYPES or precision not in PRECISIONS:
        raise UserError(f"dtype is one of {', '.join(DTYPES)}, and precision one of {', '.join(PRECISIONS)}.")
    place = storage.locate(folder)
    spec = load_spec(place).with_compute(Compute(dtype, precision))
    return Model(spec, jax.device_put(load_params(place, spec)))
