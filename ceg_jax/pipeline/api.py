"""A saved model, for a notebook or another training loop."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from upath import UPath

from ceg_jax import hub, storage
from ceg_jax.data.records import Prediction, Relation, Story
from ceg_jax.data.stories import story_from_text
from ceg_jax.errors import UserError, public
from ceg_jax.families.base import Family
from ceg_jax.families.generation import Generator, check_contexts
from ceg_jax.families.saved import load_params, load_spec, load_training, save_model
from ceg_jax.nn.compute import DTYPES, PRECISIONS, Compute
from ceg_jax.nn.loss import Losses
from ceg_jax.nn.tensors import Params
from ceg_jax.settings import decode_options


class Model:
    """What `load_model` returns. `params` is an ordinary tree of arrays, which may be replaced."""

    def __init__(self, spec: Family, params: Params, training: dict[str, Any] | None = None) -> None:
        self._spec, self._training = spec, training
        self._loaded = list(map(weakref.ref, jax.tree.leaves(params))) if training else []
        self.params = params

    @property
    def module(self) -> nn.Module:
        return self._spec.module

    @property
    def relations(self) -> tuple[Relation, ...]:
        return self._spec.relations

    @public
    def generate(
        self, stories: str | Story | Sequence[str | Story], *, events: str = "generated", **decoding: Any
    ) -> list[Prediction]:
        """One prediction for each story. A string is a whole context. The other keywords are the `decode.*` keys."""
        options, parsed = decode_options(decoding), _stories(stories, texts_too=True)
        check_contexts(self._spec, parsed)
        cued = self._spec.with_events(parsed, events, options)
        if events == "generated" and any(story.events for story in parsed):
            advice = 'the model infers its own, unless events="given"' if self.relations else "this model reads none"
            warnings.warn(f"The stories' events are not read: {advice}.", stacklevel=2)
        return list(Generator(self._spec, self.params, options, len(cued)).predictions(cued))

    @public
    def batch(self, stories: Sequence[Story]) -> Any:
        """Packs stories that have their endings, and for CEG their labelled events."""
        if not (stories := _stories(stories, texts_too=False)):
            raise UserError("A batch needs at least one story.")
        return self._spec.packer(self._spec.examples(stories), len(stories)).batch(np.arange(len(stories)))

    @public
    def loss(self, params: Params, batch: Any, dropout_key: jax.Array | None = None, *, step: Any = 1) -> Losses:
        """A pure function, for jax.jit and jax.grad. Dropout is on when there is a key. `step` sets the weights."""
        if not isinstance(params, Mapping):
            raise UserError(f"params must be a tree like Model.params, not {type(params).__name__}.")
        if not all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(batch) or [None]):
            raise UserError("The batch must be what Model.batch returns.")
        return Losses(self._spec.loss(params, batch, dropout_key), self._spec.weights(step))

    @public
    def save(self, folder: str | os.PathLike[str]) -> None:
        """The record of its training goes with it only while `params` are the arrays that were loaded."""
        is_unchanged = [id(array()) for array in self._loaded] == list(map(id, jax.tree.leaves(self.params)))
        save_model(_place(folder), self._spec, self.params, self._training if is_unchanged else None)


@public
def load_model(folder: str | os.PathLike[str], *, dtype: str = "float32", precision: str = "default") -> Model:
    if dtype not in DTYPES or precision not in PRECISIONS:
        raise UserError(f"dtype is one of {', '.join(DTYPES)}, and precision one of {', '.join(PRECISIONS)}.")
    place = _place(folder, hub.locate_model)
    spec = load_spec(place).with_compute(Compute(dtype, precision))
    return Model(spec, jax.device_put(load_params(place, spec)), load_training(place))


def _stories(given: Any, *, texts_too: bool) -> list[Story]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    stories = [story_from_text(story) if texts_too and isinstance(story, str) else story for story in listed]
    for story in stories:
        if not isinstance(story, Story):
            raise UserError(f"A story must be {'a text or ' * texts_too}a Story, not {type(story).__name__}.")
        optional = (text for text in (story.ending, *(story.events or ())) if text is not None)
        if not all(isinstance(text, str) for text in (*story.context, *optional, *(story.relations or ()))):
            raise UserError(f"A Story's sentences, ending, events and relations must be texts: {repr(story)[:200]}")
    return stories


def _place(folder: Any, locate: Callable[[Any], storage.Place] = storage.locate) -> storage.Place:
    if not isinstance(folder, str | os.PathLike | UPath):
        raise UserError(f"A model's folder must be a path or a URL, not {type(folder).__name__}.")
    return locate(folder)
