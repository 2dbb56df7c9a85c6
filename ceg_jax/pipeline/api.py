"""A run and a saved model, for a notebook or another training loop."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from upath import UPath

from ceg_jax import storage
from ceg_jax.baselines.former_choice import with_former_choice
from ceg_jax.ceg.family import CegFamily, with_events
from ceg_jax.ceg.model import CEG
from ceg_jax.console import showing_log
from ceg_jax.data.records import Prediction, Relation, Story
from ceg_jax.data.stories import story_from_text
from ceg_jax.devices import hosts, runtime
from ceg_jax.errors import UserError, public
from ceg_jax.evaluation.results import PREDICTIONS
from ceg_jax.family.base import Family
from ceg_jax.family.generation import Generator, check_contexts
from ceg_jax.family.saved import decoding_record, load_for_decoding, load_params, load_seen, load_training, save_model
from ceg_jax.interrupts import Stopped
from ceg_jax.nn.loss import Losses
from ceg_jax.pipeline.config import load_settings
from ceg_jax.pipeline.experiment import default_workdir, run_experiment
from ceg_jax.settings import DTYPES, PRECISIONS, DecodeOptions, decode_values
from ceg_jax.storage import hub
from ceg_jax.storage.buckets import reaching
from ceg_jax.storage.run_folder import RunFolder
from ceg_jax.storage.tensors import Params


class Model:
    """What `load_model` returns. `params` is an ordinary tree of arrays, which may be replaced."""

    def __init__(
        self,
        spec: Family,
        params: Params,
        training: dict[str, Any] | None = None,
        options: DecodeOptions | None = None,
        seen: frozenset[str] | None = None,
    ) -> None:
        self._spec, self._training, self._options = spec, training, options or DecodeOptions()
        self._loaded = list(map(weakref.ref, jax.tree.leaves(params))) if training else []
        self._seen, self.params = seen, params

    @property
    def module(self) -> nn.Module:
        if not isinstance(self._spec, CegFamily):
            raise UserError("This model's family has no Flax module from a batch to its losses. Use Model.loss.")
        return CEG(self._spec.config)

    @property
    def relations(self) -> tuple[Relation, ...]:
        return self._spec.relations

    @public
    def generate(
        self, stories: str | Story | Sequence[str | Story], *, events: str | None = None, **decoding: Any
    ) -> list[Prediction]:
        """Returns one prediction for each story.

        A string is a whole context. Other keywords change its `decode.*` keys.
        """
        options, parsed = self._options.changed(decode_values(decoding)), _stories(stories, texts_too=True)
        self._options.refuse_idle_changes(options)
        check_contexts(self._spec, parsed)
        if events is None and self.relations and any(story.events for story in parsed):
            events, parsed = "given", [story if story.events else self._to_infer(story) for story in parsed]
        asked = with_events(self._spec, parsed, "generated" if events is None else events, options)
        return list(Generator(self._spec, self.params, options, len(asked)).predictions(asked))

    def _to_infer(self, story: Story) -> Story:
        return replace(story, events=(None,) * (len(story.context) * len(self.relations)), relations=None)

    @public
    def batch(self, stories: Sequence[Story]) -> Any:
        """Packs stories that have their endings, and for CEG their labelled events."""
        if not (stories := _stories(stories, texts_too=False)):
            raise UserError("A batch needs at least one story.")
        return self._spec.packer(self._spec.examples(stories), len(stories)).batch(np.arange(len(stories)))

    @public
    def loss(self, params: Params, batch: Any, dropout_key: jax.Array | None = None, *, step: Any = 1) -> Losses:
        """This is a pure function, for jax.jit and jax.grad.

        Dropout is on when there is a key. `step` sets the weights.
        """
        if not isinstance(params, Mapping):
            raise UserError(f"params must be a tree like Model.params, not {type(params).__name__}.")
        if not all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(batch) or [None]):
            raise UserError("The batch must be what Model.batch returns.")
        return Losses(self._spec.loss(params, batch, dropout_key), self._spec.weights(step))

    @public
    def save(self, folder: str | os.PathLike[str]) -> None:
        """The record of its training goes with it only while `params` are the arrays that were loaded."""
        is_unchanged = [id(array()) for array in self._loaded] == list(map(id, jax.tree.leaves(self.params)))
        if self._training and is_unchanged:
            save_model(_place(folder), self._spec, self.params, self._training, self._seen)
        else:
            decoding = decoding_record(self._spec.compute, self._options)
            save_model(_place(folder), self._spec, self.params, seen=self._seen, decoding=decoding)


@public
def load_model(folder: str | os.PathLike[str], *, dtype: str | None = None, precision: str | None = None) -> Model:
    if dtype not in (None, *DTYPES) or precision not in (None, *PRECISIONS):
        raise UserError(f"dtype is one of {', '.join(DTYPES)}, and precision one of {', '.join(PRECISIONS)}.")
    place = _place(folder, hub.locate_model)
    spec, options = load_for_decoding(place, dtype, precision)
    return Model(spec, jax.device_put(load_params(place, spec)), load_training(place), options, load_seen(place))


@dataclass(frozen=True)
class FinishedRun:
    """What `train` returns: where the run, its model and its test endings are, and its test scores."""

    workdir: storage.Place
    model: storage.Place
    predictions: storage.Place
    metrics: dict[str, Any] = field(repr=False)


@public
def train(
    config: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    workdir: str | os.PathLike[str] | None = None,
) -> FinishedRun:
    """Does what `ceg train` does. `overrides` are keyed as in {"joint.epochs": 2}.

    An interruption saves the work and raises KeyboardInterrupt, and the same call then continues the run.
    """
    overrides = {} if overrides is None else overrides
    if not isinstance(config, str | os.PathLike):
        raise UserError(f"A config is a name or a path, not {type(config).__name__}. Give changes as overrides.")
    if not isinstance(overrides, Mapping) or any(
        not isinstance(key, str) or isinstance(value, Mapping) for key, value in overrides.items()
    ):
        raise UserError('overrides must be a flat dict, such as {"joint.epochs": 2}.')
    if workdir == "":
        raise UserError("workdir is empty.")
    runtime.configure()
    if hosts.count() > 1:
        raise UserError("This machine is one host of several. Run `ceg train --distributed` on each.")
    with showing_log(), reaching("a bucket"):
        folder = RunFolder(_place(default_workdir(os.fspath(config)) if workdir is None else workdir))
        settings = load_settings(os.fspath(config), with_former_choice(overrides, [folder]))
        try:
            metrics = run_experiment(settings, folder)
        except Stopped:
            raise KeyboardInterrupt(f"The work so far is saved in {folder.root}. The same call continues it.") from None
    assert metrics is not None
    return FinishedRun(folder.root, folder.model, folder.test / PREDICTIONS, metrics)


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
        raise UserError(f"A folder must be a path or a URL, not {type(folder).__name__}.")
    return locate(folder)
