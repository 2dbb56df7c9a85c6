"""A run of CEG: what it reads, checked before any weights load, and the two stages before joint training."""

import dataclasses
import logging
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from ceg_jax import sharding, storage
from ceg_jax.batching.typical import EVENT_LENGTH, typical_lengths
from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.data.labels import names_of, refuse_doubtful_order
from ceg_jax.data.records import KnowledgeRow, Relation
from ceg_jax.data.relations import keep_types, read_relations
from ceg_jax.data.stories import read_stories
from ceg_jax.errors import UserError
from ceg_jax.families.base import Decoding, Inputs, Plan, Training
from ceg_jax.families.ceg import texts
from ceg_jax.families.ceg.config import ModelConfig
from ceg_jax.families.ceg.decoding.rehearsal import with_events
from ceg_jax.families.ceg.examples import Examples, Text
from ceg_jax.families.ceg.family import CegFamily, load_ceg
from ceg_jax.families.ceg.pretrained import Pretrained
from ceg_jax.families.ceg.sources import check_labelling_source, lacks_knowledge, needs_teacher, teachers_knowledge
from ceg_jax.families.ceg.teacher import knowledge_examples, label_stories, labelling_options, train_teacher
from ceg_jax.families.saved import weights_fingerprint
from ceg_jax.nn.bart.config import BartConfig
from ceg_jax.run_folder import RunFolder, checkpoint_steps
from ceg_jax.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CegPlan(Plan):
    joint: CegFamily
    teacher: CegFamily | None  # None where nothing needs labelling
    knowledge: list[KnowledgeRow]  # empty where no teacher needs training

    def fingerprints(self) -> dict[str, str]:
        rows = ((row.story, row.sentence, [(s.relation, s.event) for s in row.statements]) for row in self.knowledge)
        teacher, relations = self.settings.teacher.model, self.joint.label_relations
        usual = names_of(relations)
        orders = ((n, s.relations) for n, s in enumerate(self.all_stories) if s.relations not in (None, usual))
        return {
            "data.knowledge": fingerprint(rows),
            "model.relations": fingerprint([*map(dataclasses.astuple, relations), *orders]),
            **({"teacher.model": weights_fingerprint(storage.locate(teacher))} if teacher else {}),
        }

    def prepare(self, run: RunFolder, stop_after: str | None) -> None:
        if not self.teacher:
            if self.joint.relations and not sharding.on_lead(lambda: run.has_joint_work):  # a begun run keeps its order
                refuse_doubtful_order(self.all_stories, names_of(self.joint.label_relations))
            log.info("No teacher and no labelling: %s.", self._why_no_teacher)
            return
        train_teacher(self.settings, self.teacher, self.knowledge, run)
        if stop_after != "teacher":
            label_stories(self, self.teacher, run)

    @contextmanager
    def examples(self, run: RunFolder) -> Iterator[Examples]:
        """Tokenising 40 events a story takes minutes, so a restart finds them in a cache."""
        cache = run.joint / "tokens.npz"

        def is_cached() -> bool:
            # Until the first checkpoint a run's settings may still change, and its tokens with them.
            if not checkpoint_steps(run.joint / "checkpoints") or not storage.exists(cache):
                return False
            if self.joint.tokenizer.added:  # an earlier release's cache may have these in pieces
                return False
            with storage.reaching(cache), cache.open("rb") as file:
                return zipfile.is_zipfile(file)

        def tokenise() -> None:
            stories = read_stories(str(run.labelled)).split("train") if self.teacher else self.stories["train"]
            with storage.replacing(cache) as draft:
                self.joint.examples(stories).save(draft)

        if not sharding.on_lead(is_cached):
            sharding.on_lead(tokenise)
        with storage.on_disk(cache) as file:
            examples = Examples.load(file)
        yield examples
        sharding.on_lead(lambda: storage.remove(cache))

    def estimate(self, stage: str) -> Training | Decoding | str:
        if stage == "joint":
            examples = self._with_typical_events() if self.teacher else self.joint.examples(self.stories["train"])
            return Training(self.joint, self.settings.joint, examples, examples.events.values.nbytes)
        if not self.teacher:
            return self._why_no_teacher
        if stage == "labelling":
            return Decoding(self.teacher, labelling_options(self.settings), list(self.stories.values()))
        if self.settings.teacher.model:
            return "teacher.model is trained already"
        if not self.knowledge:
            return "its cost depends on data.knowledge, which a run on these stories needs"
        return Training(self.teacher, self.settings.teacher, knowledge_examples(self.knowledge, self.teacher))

    def _with_typical_events(self) -> Examples:
        spec = self.joint
        examples = texts.examples_of((Text.of_story(story, spec.relations) for story in self.stories["train"]), spec)
        room = spec.config.bart.max_position_embeddings - examples.prompt_lengths
        most = np.minimum(room, self.settings.decode.max_new_tokens + 1)
        return with_events(examples, typical_lengths(EVENT_LENGTH, len(room), most))

    @property
    def _why_no_teacher(self) -> str:
        return "the stories come with events" if self.joint.relations else "memory is none"


def plan_ceg(family: type[CegFamily], inputs: Inputs, estimate: bool) -> CegPlan:
    """An estimate can do without the knowledge that a run on unlabelled stories needs."""
    settings, source, everything = inputs.settings, inputs.source, inputs.all_stories
    relations = read_relations(settings.options.relations)
    kept = keep_types(relations, settings.options.relation_types)
    untaught = estimate and lacks_knowledge(settings, source)
    if not untaught:
        check_labelling_source(settings, source)

    trains_teacher = needs_teacher(settings, source) and not (settings.teacher.model or untaught)
    knowledge = teachers_knowledge(settings, source, relations) if trains_teacher else []
    joint = _joint_spec(family, settings, relations, kept, inputs.provenance)
    teacher = _teacher_spec(settings, relations, source.is_sample) if needs_teacher(settings, source) else None

    if source.labelled and joint.relations:
        for story in everything:
            if story.events is not None:
                texts.labels_of(story, joint)
    joint.check(everything)
    if teacher:
        texts.check_fit((texts.for_labelling(story, teacher) for story in everything), teacher)
        texts.check_fit((Text.of_knowledge(row, relations) for row in knowledge), teacher)
    return CegPlan(settings, source, inputs.stories, joint, teacher, knowledge)


def _joint_spec(
    family: type[CegFamily],
    settings: Settings,
    relations: tuple[Relation, ...],
    kept: tuple[Relation, ...],
    provenance: dict,
) -> CegFamily:
    if settings.joint.init:
        start = load_ceg(storage.locate(settings.joint.init))
        bart, tokenizer = start.config.bart, start.tokenizer
    else:
        pretrained = Pretrained.open(settings.options.pretrained)
        bart, tokenizer = pretrained.bart, pretrained.tokenizer
    options, compute = settings.options, settings.model.compute
    config = ModelConfig(_with_dropout(bart, settings), options.memory, method=options.method, compute=compute)
    return family(config, tokenizer, kept if config.writes_events else (), relations, provenance)


def _teacher_spec(settings: Settings, relations: tuple[Relation, ...], sample: bool) -> CegFamily:
    if not settings.teacher.model:
        pretrained = Pretrained.open(settings.options.pretrained)
        config = ModelConfig(_with_dropout(pretrained.bart, settings), teacher=True, compute=settings.model.compute)
        provenance = {"sample": sample, "sees_ending": settings.teacher.sees_ending}
        return CegFamily(config, pretrained.tokenizer, relations, relations, provenance)

    spec = load_ceg(storage.locate(settings.teacher.model))
    if not spec.config.teacher:
        raise UserError(f"{settings.teacher.model} is a joint model. teacher.model takes a run's teacher/model.")
    if spec.relations != relations:
        raise UserError(f"{settings.teacher.model} was trained on other relations than model.relations names.")
    if spec.reads_ending != settings.teacher.sees_ending:
        raise UserError(
            f"{settings.teacher.model} was trained with teacher.sees_ending={not settings.teacher.sees_ending}."
        )
    return spec.with_compute(settings.model.compute)


def _with_dropout(bart: BartConfig, settings: Settings) -> BartConfig:
    rate = settings.model.dropout
    return (
        bart
        if rate is None
        else dataclasses.replace(bart, dropout=rate, attention_dropout=rate, activation_dropout=rate)
    )
