"""A run of CEG: what it reads, checked before any weights load, and the stages before joint training."""

import dataclasses
import itertools
import logging
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from ceg_jax import sharding, storage
from ceg_jax.batching.typical import EVENT_LENGTH, typical_lengths
from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.data.formats import Format
from ceg_jax.data.labels import names_of, refuse_doubtful_order
from ceg_jax.data.records import KnowledgeRow, Relation, Story
from ceg_jax.data.relations import keep_types, read_relations
from ceg_jax.data.story_files import file_stories
from ceg_jax.errors import UserError
from ceg_jax.families.base import Decoding, Inputs, Plan, Training
from ceg_jax.families.ceg import texts
from ceg_jax.families.ceg.config import ModelConfig
from ceg_jax.families.ceg.decoding.rehearsal import with_events
from ceg_jax.families.ceg.examples import Examples, Text
from ceg_jax.families.ceg.family import CegFamily, load_ceg
from ceg_jax.families.ceg.pretrained import Pretrained
from ceg_jax.families.ceg.sources import check_labelling_source, lacks_knowledge, needs_teacher, teachers_knowledge
from ceg_jax.families.ceg.teacher import (
    knowledge_examples,
    label_stories,
    labelling_options,
    stories_to_label,
    teacher_folder,
    train_teacher,
)
from ceg_jax.families.fitting import fit
from ceg_jax.families.saved import load_params, weights_fingerprint
from ceg_jax.hub import locate_model
from ceg_jax.nn.bart.config import BartConfig
from ceg_jax.nn.tensors import Params
from ceg_jax.run_folder import RunFolder, checkpoint_steps
from ceg_jax.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CegPlan(Plan):
    joint: CegFamily
    teacher: CegFamily | None  # None where nothing needs labelling
    knowledge: list[KnowledgeRow]  # empty where no teacher needs training

    @property
    def joint_stories(self) -> Sequence[Story]:
        return self.stories["train"][: self.settings.data.max_labelled_stories or None]

    @property
    def plain_bart(self) -> CegFamily | None:
        """The model of the endings stage, if the run has one."""
        if not self.settings.endings.epochs or self.settings.joint.init:
            return None
        config = ModelConfig(self.joint.config.bart, "none", compute=self.joint.compute)
        return dataclasses.replace(self.joint, config=config, relations=())

    def fingerprints(self) -> dict[str, str]:
        rows = ((row.story, row.sentence, [(s.relation, s.event) for s in row.statements]) for row in self.knowledge)
        teacher, relations = self.settings.teacher.model, self.joint.label_relations
        usual = names_of(relations)
        orders = ((n, s.relations) for n, s in enumerate(self.all_stories) if s.relations not in (None, usual))
        return {
            "data.knowledge": fingerprint(rows),
            "model.relations": fingerprint([*map(dataclasses.astuple, relations), *orders]),
            **({"teacher.model": weights_fingerprint(locate_model(teacher))} if teacher else {}),
        }

    def starting_points(self) -> dict[str, Callable[[], str]]:
        init, name = self.settings.joint.init, self.settings.options.pretrained
        if init and not self.knowledge and not takes_pretrained_decoder(self.settings, load_ceg(locate_model(init))):
            return {}
        return {"model.pretrained": lambda: Pretrained.open(name).fingerprint()}

    def prepare(self, run: RunFolder, stop_after: str | None) -> None:
        if self.teacher:
            train_teacher(self.settings, self.teacher, self.knowledge, run)
            if stop_after != "teacher":
                label_stories(self, self.teacher, run)
        else:
            if self.joint.relations and not sharding.on_lead(lambda: run.has_joint_work):  # a begun run keeps its order
                refuse_doubtful_order(self.all_stories, names_of(self.joint.label_relations))
            log.info("No teacher and no labelling: %s.", self._why_no_teacher)
        if (spec := self.plain_bart) and not stop_after:
            self._learn_endings(spec, run)

    def _learn_endings(self, spec: CegFamily, run: RunFolder) -> None:
        if sharding.on_lead(lambda: run.has_joint_work or storage.is_whole(run.endings / "model")):
            return
        stories = self.stories["train"]
        fit(
            spec,
            self.settings,
            spec.examples(stories),
            stories,
            lambda: spec.initial_params(self.settings, None),
            folder=run.endings,
            saved_as=run.endings / "model",
        )

    def initial_params(self, run: RunFolder, start: Params | None) -> Params:
        """The teacher gives only the parts that `joint.init` or the endings stage has not."""
        if spec := self.plain_bart:
            start = load_params(run.endings / "model", spec)
        if self.settings.options.inference_init == "teacher" and self.joint.relations:
            folder = teacher_folder(self.settings, run)
            start = load_params(folder, load_ceg(folder)) | (start or {})
        if self.settings.began_in_version_2 and start and "generation_decoder" not in start:  # as such a run began
            start = start | {"generation_decoder": start["inference_decoder"], "generation_output": start["embedding"]}
        return self.joint.initial_params(self.settings, start)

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
            file = run.labelled / "train.txt"  # its stories were checked as the run read them
            stories = file_stories(file, Format.JSON_LINES, True) if self.teacher else self.stories["train"]
            with storage.replacing(cache) as draft:
                self.in_training.examples(stories[: len(self.joint_stories)]).save(draft)

        if not sharding.on_lead(is_cached):
            sharding.on_lead(tokenise)
        with storage.on_disk(cache) as file:
            examples = Examples.load(file)
        yield examples
        sharding.on_lead(lambda: storage.remove(cache))

    def estimate(self, stage: str) -> Training | Decoding | str:
        if stage == "joint":
            examples = self._with_typical_events() if self.teacher else self.in_training.examples(self.joint_stories)
            return Training(self.joint, self.settings.joint, examples, examples.events.values.nbytes)
        if stage == "endings":
            if not (spec := self.plain_bart):
                return "joint.init takes its place" if self.settings.endings.epochs else "endings.epochs is 0"
            return Training(spec, self.settings.endings, spec.examples(self.stories["train"]))
        if not self.teacher:
            return self._why_no_teacher
        if stage == "labelling":
            return Decoding(self.teacher, labelling_options(self.settings), list(stories_to_label(self).values()))
        if self.settings.teacher.model:
            return "teacher.model is trained already"
        if not self.knowledge:
            return "its cost depends on data.knowledge, which a run on these stories needs"
        return Training(self.teacher, self.settings.teacher, knowledge_examples(self.knowledge, self.teacher))

    def _with_typical_events(self) -> Examples:
        spec = self.in_training
        examples = texts.examples_of((texts.with_drawn_events(story, spec) for story in self.joint_stories), spec)
        room = spec.config.bart.max_position_embeddings - examples.prompt_lengths
        most = np.minimum(room, self.settings.decode.max_new_tokens + 1)
        return with_events(examples, typical_lengths(EVENT_LENGTH, len(room), most))

    @property
    def in_training(self) -> CegFamily:
        """The joint model as it trains. Dev and test read all of a story's events."""
        return dataclasses.replace(self.joint, events_per_story=self.settings.data.max_events_per_story)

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
    settings = settings.changed({"model.release_tokens": joint.tokenizer.release_tokens})
    has_teacher = needs_teacher(settings, source) or settings.teacher.model
    if settings.options.inference_init == "teacher" and joint.relations and not has_teacher:
        log.info("These stories come with events and teacher.model names no teacher, so no decoder starts from one.")
        settings = settings.changed({"model.inference_init": "pretrained"})  # as the saved model will say
    teacher = _teacher_spec(settings, relations, source.is_sample) if needs_teacher(settings, source) else None
    if teacher:
        teacher = dataclasses.replace(teacher, events_per_story=settings.data.max_events_per_story)
    plan = CegPlan(settings, source, inputs.stories, joint, teacher, knowledge)

    if settings.options.inference_init == "teacher" and joint.relations:
        lender = teacher or _saved_teacher(settings.teacher.model)
        _require_same_bart(lender, joint, "model.inference_init=teacher starts the inference decoder from the teacher")
    if source.labelled and joint.relations:
        for story in plan.joint_stories:
            texts.labels_of(story, plan.in_training)
        for story in (*inputs.stories["dev"], *inputs.stories["test"]):
            if story.events is not None:
                texts.labels_of(story, joint)
    joint.check(everything)
    if teacher:
        to_label = itertools.chain(*stories_to_label(plan).values())
        texts.check_fit((texts.for_labelling(story, teacher) for story in to_label), teacher)
        texts.check_fit((Text.of_knowledge(row, relations) for row in knowledge), teacher)
    return plan


def _joint_spec(
    family: type[CegFamily],
    settings: Settings,
    relations: tuple[Relation, ...],
    kept: tuple[Relation, ...],
    provenance: dict,
) -> CegFamily:
    options, init = settings.options, settings.joint.init
    if init:
        start = load_ceg(locate_model(init))
        bart, tokenizer = start.config.bart, start.tokenizer
        if options.release_tokens and not tokenizer.release_tokens:
            raise UserError(f"{init} reads <s> before its context, so it cannot go on with model.release_tokens.")
        if takes_pretrained_decoder(settings, start):
            why = f"{init} is a teacher, so the generation decoder starts from model.pretrained"
            _require_same_bart(start, _new_teacher(settings, relations, {}), why)
    else:
        pretrained = Pretrained.open(options.pretrained, release_tokens=options.release_tokens)
        bart, tokenizer = pretrained.bart, pretrained.tokenizer
    compute = settings.model.compute
    config = ModelConfig(_with_dropout(bart, settings), options.memory, method=options.method, compute=compute)
    return family(config, tokenizer, kept if config.writes_events else (), relations, provenance)


def takes_pretrained_decoder(settings: Settings, start: CegFamily) -> bool:
    """Whether the generation decoder starts from model.pretrained, although `joint.init` names `start`."""
    return start.config.teacher and not settings.began_in_version_2


def _teacher_spec(settings: Settings, relations: tuple[Relation, ...], sample: bool) -> CegFamily:
    if not settings.teacher.model:
        return _new_teacher(settings, relations, {"sample": sample, "sees_ending": settings.teacher.sees_ending})
    spec = _saved_teacher(settings.teacher.model)
    if spec.relations != relations:
        raise UserError(f"{settings.teacher.model} was trained on other relations than model.relations names.")
    if spec.reads_ending != settings.teacher.sees_ending:
        raise UserError(
            f"{settings.teacher.model} was trained with teacher.sees_ending={not settings.teacher.sees_ending}."
        )
    return spec.with_compute(settings.model.compute)


def _new_teacher(settings: Settings, relations: tuple[Relation, ...], provenance: dict) -> CegFamily:
    pretrained = Pretrained.open(settings.options.pretrained, release_tokens=settings.options.release_tokens)
    config = ModelConfig(_with_dropout(pretrained.bart, settings), teacher=True, compute=settings.model.compute)
    return CegFamily(config, pretrained.tokenizer, relations, relations, provenance)


def _saved_teacher(name: str) -> CegFamily:
    spec = load_ceg(locate_model(name))
    if not spec.config.teacher:
        raise UserError(f"{name} is a joint model. teacher.model takes a run's teacher/model.")
    return spec


def _require_same_bart(one: CegFamily, other: CegFamily, why: str) -> None:
    def identity(spec: CegFamily) -> tuple[BartConfig, int]:
        bart = dataclasses.replace(spec.config.bart, dropout=0, attention_dropout=0, activation_dropout=0)
        return bart, spec.tokenizer.checksum

    if identity(one) != identity(other):
        raise UserError(f"{why}, which is a BART of other sizes or another vocabulary. Set model.pretrained to match.")


def _with_dropout(bart: BartConfig, settings: Settings) -> BartConfig:
    rate = settings.model.dropout
    return (
        bart
        if rate is None
        else dataclasses.replace(bart, dropout=rate, attention_dropout=rate, activation_dropout=rate)
    )
