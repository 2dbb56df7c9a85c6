"""CEG as a family. Its teacher is a model of this family too."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from jax import Array
from jax.sharding import Mesh

from ceg_jax.batching.batches import Division, stories_for_a_cpu
from ceg_jax.data.labels import events_for, names_of
from ceg_jax.data.records import KnowledgeRow, Relation, Story
from ceg_jax.data.relations import keep_types, read_relations
from ceg_jax.data.stories import StorySource
from ceg_jax.decoding.devices import Devices
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.errors import UserError
from ceg_jax.families.base import Family, Inputs, Plan, stored_options
from ceg_jax.families.ceg import texts
from ceg_jax.families.ceg.chosen_events import cued_stories
from ceg_jax.families.ceg.config import CegOptions, Method, ModelConfig
from ceg_jax.families.ceg.decoding.stories import StoryWriter
from ceg_jax.families.ceg.examples import Examples
from ceg_jax.families.ceg.flops import training_flops
from ceg_jax.families.ceg.model import CEG, losses, param_shapes
from ceg_jax.families.ceg.new_weights import completed_params
from ceg_jax.families.ceg.packer import Batch, EventPacker
from ceg_jax.families.ceg.pretrained import Pretrained
from ceg_jax.families.ceg.sources import check_labelling_source, needs_teacher, teachers_knowledge
from ceg_jax.families.ceg.tokens import BartTokenizer
from ceg_jax.families.registry import name_of
from ceg_jax.families.saved import load_spec
from ceg_jax.hub import locate_model
from ceg_jax.nn.bart.config import BartConfig
from ceg_jax.nn.bart.fusion import checked_fusion, planned_fusion
from ceg_jax.nn.compute import Compute
from ceg_jax.nn.loss import Term
from ceg_jax.nn.tensors import Params
from ceg_jax.run_folder import RunFolder
from ceg_jax.settings import Settings, StageSettings
from ceg_jax.storage import Place

SHAPING_LABELS = (
    "seed",
    *(f"model.{name}" for name in ("pretrained", "relations", "release_tokens", "dropout", "dtype", "precision")),
)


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
    events_per_story: int = 0  # that it labels or trains on; 0 is all. It is no part of a saved model.

    @property
    def reads_ending(self) -> bool:
        """A teacher's encoder reads the whole story, unless it was trained blind."""
        return self.config.teacher and self.provenance.get("sees_ending", True)

    def events_of(self, story: Story) -> tuple[str | None, ...]:
        """Those of the relations that it reads, in its own order."""
        return events_for(story, names_of(self.relations), names_of(self.label_relations)) if self.relations else ()

    @classmethod
    def plan(cls, inputs: Inputs, *, estimate: bool = False) -> Plan:
        from ceg_jax.families.ceg.plan import plan_ceg  # which builds on this class

        return plan_ceg(cls, inputs, estimate)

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
    def compute(self) -> Compute:
        return self.config.compute

    def with_compute(self, compute: Compute) -> Self:
        return replace(self, config=replace(self.config, compute=compute))

    def fused(self, mesh: Mesh, *, trial: bool = True) -> Self:
        return replace(self, config=checked_fusion(self.config, mesh) if trial else planned_fusion(self.config, mesh))

    def param_shapes(self) -> Params:
        return param_shapes(self.config)

    def initial_params(self, settings: Settings, start: Params | None) -> Params:
        # A teacher's decoder would write endings that read like events, so it never stands in for the other one.
        if not start or (self.config.writes_endings and "generation_decoder" not in start):
            start = Pretrained.open(settings.options.pretrained).params(self.config) | (start or {})
        return completed_params(
            self.config, {"inference_decoder": start.get("generation_decoder")} | start, settings.seed
        )

    def examples(self, stories: Sequence[Story]) -> Examples:
        return texts.examples_of(texts.for_training(stories, self), self)

    def packer(self, examples: Examples, batch_size: int, devices: int = 1, micro_batch_size: int = 0) -> EventPacker:
        return EventPacker(
            examples, Division.of(batch_size, devices, micro_batch_size), with_text=self.config.reads_text
        )

    def cpu_micro_batch(self, examples: Examples) -> int:
        return stories_for_a_cpu(len(examples), len(examples.events.values) + len(examples.contexts.values))

    def loss(self, params: Params, batch: Batch, key: Array | None) -> dict[str, Term]:
        return losses(self.config, params, batch, key).terms

    def weights(self, step: Any) -> dict[str, Any]:
        return self.config.loss_weights

    def flops(self, batch: Batch) -> float:
        return training_flops(self.config, batch)

    def check(self, stories: Sequence[Story]) -> None:
        texts.check_fit((replace(texts.for_generation(story, self), ending=story.ending) for story in stories), self)

    def writer(self, devices: Devices, options: DecodeOptions, batch_size: int) -> StoryWriter:
        return StoryWriter(self, devices, options, batch_size)

    def with_events(
        self, stories: Sequence[Story], choice: str, options: DecodeOptions, *, from_file: bool = False
    ) -> Sequence[Story]:
        super().with_events(stories, choice, options)
        if choice == "generated" or not self.relations:
            return stories
        return cued_stories(stories, self, choice, options, from_file)

    @property
    def writes_endings(self) -> bool:
        return self.config.writes_endings

    @property
    def module(self) -> CEG:
        return CEG(self.config)

    @classmethod
    def ignores(cls, values: Mapping[str, Any], labelled: bool) -> list[str]:
        has_events, stage_keys = values["model.memory"] != "none", StageSettings.__dataclass_fields__
        ignored = [] if values["decode.samples"] else ["decode.seed"]
        if not has_events:
            ignored += ["model.relation", "model.event_", "data.max_events_per_story"]
            ignored += ["decode.event_beams", "decode.release_positions"]
        if not has_events or (labelled and not values["teacher.model"]):
            ignored += ["model.inference_init"]
        if not has_events or (labelled and values["model.inference_init"] != "teacher"):
            ignored += ["teacher."]
        if not has_events or labelled or values["teacher.model"]:
            ignored += ["data.knowledge", *(f"teacher.{name}" for name in stage_keys)]
        if values["joint.init"]:
            ignored += ["endings."]
            trains_teacher = has_events and not (labelled or values["teacher.model"])
            with suppress(UserError):  # a finished run's start may be gone
                start = load_ceg(locate_model(values["joint.init"])).config
                ignored += ["model.inference_init"] if start.writes_events else []
                ignored += [] if start.teacher or trains_teacher else ["model.pretrained"]
        elif not values["endings.epochs"]:
            ignored += [f"endings.{name}" for name in stage_keys if name != "epochs"]
        return ignored

    @classmethod
    def effect_of(cls, key: str, inputs: Inputs) -> Any:
        options, value = inputs.settings.options, super().effect_of(key, inputs)
        relations = read_relations(options.relations)
        kept = keep_types(relations, options.relation_types)
        match key:
            case "model.relations":
                return relations
            case "model.relation_types":
                return kept
            case "model.keep_events":
                return min(value, len(kept) * max(len(story.context) for story in inputs.all_stories))
            case "data.max_events_per_story":
                most = len(relations) * max((len(story.context) for story in cls.trains_on("joint", inputs)), default=0)
                return min(value or most, most)
            case "model.dropout" if value is None and not inputs.settings.joint.init:
                bart = Pretrained.open(options.pretrained).bart
                return bart.dropout if bart.dropout == bart.attention_dropout == bart.activation_dropout else None
        return value

    @classmethod
    def trains_on(cls, stage: str, inputs: Inputs) -> Sequence[Any]:
        settings, stories = inputs.settings, inputs.stories["train"]
        if stage == "joint":
            return stories[: settings.data.max_labelled_stories or None]
        if stage == "endings":
            return stories if settings.endings.epochs and not settings.joint.init else ()
        if settings.teacher.model or not needs_teacher(settings, inputs.source):
            return ()
        return _knowledge(settings.changed({"teacher.epochs": 1, "teacher.max_steps": 0}), inputs.source)

    @classmethod
    def shapes_preparation(cls, key: str) -> bool:
        return key in (*SHAPING_LABELS, "decode.max_new_tokens") or key.startswith(("teacher.", "data."))

    @classmethod
    def reusing(cls, settings: Settings, source: StorySource, run: RunFolder) -> dict[str, str]:
        check_labelling_source(settings, source)
        keep_types(read_relations(settings.options.relations), settings.options.relation_types)  # before any labelling
        if not needs_teacher(settings, source):
            return {}
        no_teacher = {"data.knowledge": "", "teacher.model": "", "teacher.sees_ending": "true"}
        if settings.options.inference_init == "teacher":
            no_teacher["teacher.model"] = settings.teacher.model or str(run.teacher / "model")
        return no_teacher | {"data.stories": str(run.labelled)}

    @classmethod
    def shapes_teacher(cls, key: str) -> bool:
        return cls.shapes_preparation(key) and not key.startswith(("decode.", "data.max_"))

    @classmethod
    def reusing_teacher(cls, settings: Settings, run: RunFolder) -> dict[str, str]:
        return {} if settings.teacher.model else {"data.knowledge": "", "teacher.model": str(run.teacher / "model")}


FAMILY = CegFamily


@functools.lru_cache(maxsize=1)  # a grid over the teacher's steps asks at each of its points
def _knowledge(settings: Settings, source: StorySource) -> list[KnowledgeRow]:
    return teachers_knowledge(settings, source, read_relations(settings.options.relations))


def load_ceg(folder: Place) -> CegFamily:
    """For what only CEG can do."""
    return require_ceg(load_spec(folder), folder)


def require_ceg(spec: Family, name: object) -> CegFamily:
    if not isinstance(spec, CegFamily):
        raise UserError(f"{name} is a model of {name_of(type(spec))}, and this needs one of CEG.")
    return spec
