"""CEG as a family. Its teacher is a model of this family too."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

from jax import Array
from jax.sharding import Mesh

from ceg_jax.batching.batches import Division, stories_for_a_cpu
from ceg_jax.ceg.batch import Batch, EventPacker, training_flops
from ceg_jax.ceg.config import CegOptions, Method, ModelConfig
from ceg_jax.ceg.examples import BartTokenizer, Examples, Preprocessor
from ceg_jax.ceg.given_events import given_events
from ceg_jax.ceg.model import CEG, param_shapes
from ceg_jax.ceg.writer import CegWriter
from ceg_jax.data.records import Relation, Story
from ceg_jax.decoding.writer import Devices
from ceg_jax.errors import UserError
from ceg_jax.family.base import Family, stored_options
from ceg_jax.family.registry import name_of
from ceg_jax.family.saved import load_spec
from ceg_jax.nn.bart import BartConfig
from ceg_jax.nn.fusion import checked_fusion, planned_fusion
from ceg_jax.nn.loss import Term
from ceg_jax.settings import EVENT_CHOICES, GIVEN_CHOICES, Compute, DecodeOptions
from ceg_jax.storage import Place
from ceg_jax.storage.tensors import Params


@dataclass(frozen=True)
class CegFamily(Family):
    Options = CegOptions
    OTHER_KEYS = (
        *("teacher.", "endings.", "decode.event_beams", "decode.release_positions"),
        *("data.knowledge", "data.max_labelled_stories", "data.max_events_per_story"),
    )
    GATHERS_WEIGHTS = True
    CPU_DECODING_BATCH = 4

    config: ModelConfig
    tokenizer: BartTokenizer
    relations: tuple[Relation, ...] = ()  # none with memory `none`
    label_relations: tuple[Relation, ...] = ()  # the order of events that name none; `relations` is a subset
    provenance: dict[str, Any] = field(default_factory=dict)
    events_per_story: int = 0  # to label or to train on; 0 is all. It is no part of a saved model.

    @functools.cached_property
    def preprocessor(self) -> Preprocessor:
        reads_ending = self.config.teacher and self.provenance.get("sees_ending", True)
        return Preprocessor(
            self.config, self.tokenizer, self.relations, self.label_relations, reads_ending, self.events_per_story
        )

    def describe(self) -> dict[str, Any]:
        return {
            "teacher": self.config.teacher,
            "memory": self.config.memory,
            "release_tokens": self.tokenizer.release_tokens,
            "method": dataclasses.asdict(self.config.method),
            "bart": dataclasses.asdict(self.config.bart),
            "relations": [relation.name for relation in self.relations],
            "label_relations": [dataclasses.asdict(relation) for relation in self.label_relations],
        }

    @classmethod
    def restore(cls, stored: dict[str, Any], folder: Place) -> Self:
        label_relations = tuple(Relation(**relation) for relation in stored["label_relations"])
        method = stored_options(Method, stored.get("method", {}), folder)  # version 1 has only the paper's
        release_tokens = stored["format_version"] < 3 or stored["release_tokens"]
        return cls(
            config=ModelConfig(BartConfig(**stored["bart"]), stored["memory"], stored["teacher"], method),
            tokenizer=BartTokenizer.load(folder, as_trained=True).with_release_tokens(release_tokens),
            relations=tuple(relation for relation in label_relations if relation.name in stored["relations"]),
            label_relations=label_relations,
            provenance=stored["provenance"],
        )

    @property
    def usage(self) -> str:
        if self.config.teacher:
            return (
                "This is a teacher, which labels stories with events. Name it as `teacher.model` in a run of ceg-jax."
            )
        return super().usage

    @property
    def compute(self) -> Compute:
        return self.config.compute

    def with_compute(self, compute: Compute) -> Self:
        return replace(self, config=replace(self.config, compute=compute))

    def fused(self, mesh: Mesh, *, trial: bool = True) -> Self:
        return replace(self, config=checked_fusion(self.config, mesh) if trial else planned_fusion(self.config, mesh))

    def param_shapes(self) -> Params:
        return param_shapes(self.config)

    def examples(self, stories: Sequence[Story]) -> Examples:
        return self.preprocessor.tokenise(map(self.preprocessor.for_training, stories))

    def packer(self, examples: Examples, batch_size: int, devices: int = 1, micro_batch_size: int = 0) -> EventPacker:
        return EventPacker(
            examples, Division.of(batch_size, devices, micro_batch_size), with_text=self.config.reads_text
        )

    def cpu_micro_batch(self, examples: Examples) -> int:
        return stories_for_a_cpu(len(examples), len(examples.events.values) + len(examples.contexts.values))

    def loss(self, params: Params, batch: Batch, key: Array | None) -> dict[str, Term]:
        """Dropout is on when there is a key for it."""
        rngs = None if key is None else {"dropout": key}
        terms = CEG(self.config).apply({"params": params}, batch, train=key is not None, rngs=rngs, method=CEG.loss)
        return cast(dict[str, Term], terms)

    def weights(self, step: Any) -> dict[str, Any]:
        return self.config.loss_weights

    def flops(self, batch: Batch) -> float:
        return training_flops(self.config, batch)

    def check(self, stories: Sequence[Story]) -> None:
        if self.config.teacher:
            raise UserError("This model is a teacher: it writes events, not endings. A run's joint model is in model/.")
        long = self.preprocessor.may_not_fit(stories)
        self.preprocessor.check_fit(replace(self.preprocessor.for_generation(s), ending=s.ending) for s in long)

    def writer(self, devices: Devices, options: DecodeOptions, batch_size: int) -> CegWriter:
        return CegWriter(self.preprocessor, devices, options, batch_size)


def with_events(
    spec: Family, stories: Sequence[Story], choice: str, options: DecodeOptions, *, from_file: bool = False
) -> Sequence[Story]:
    """Returns the stories as a model of any family takes them under `--events`."""
    if choice not in EVENT_CHOICES:
        raise UserError(f"events is {choice!r}; it must be one of {', '.join(EVENT_CHOICES)}.")
    if choice in GIVEN_CHOICES and not spec.relations:
        raise UserError(f"This model reads no events, so they cannot be {choice}.")
    if choice == "generated" or not (spec.relations and isinstance(spec, CegFamily)):
        return stories
    return given_events(stories, spec.preprocessor, choice, options.seed, from_file)


def load_ceg(folder: Place) -> CegFamily:
    return require_ceg(load_spec(folder), folder)


def require_ceg(spec: Family, name: object) -> CegFamily:
    if not isinstance(spec, CegFamily):
        raise UserError(f"{name} is a model of {name_of(type(spec))}, and this needs one of CEG.")
    return spec
