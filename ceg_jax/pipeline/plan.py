"""Everything that a run reads, checked before any weights load."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ceg_jax import storage
from ceg_jax.data.examples import Text
from ceg_jax.data.knowledge import read_knowledge, without_stories
from ceg_jax.data.preview import announce, counted
from ceg_jax.data.records import KnowledgeRow, Relation, Story
from ceg_jax.data.relations import keep_types, read_relations
from ceg_jax.data.stories import SPLITS, StorySource, check_event_counts, read_stories
from ceg_jax.errors import UserError
from ceg_jax.model.config import BartConfig, ModelConfig
from ceg_jax.model.pretrained import Pretrained
from ceg_jax.model.saved import ModelSpec, load_spec, weights_fingerprint
from ceg_jax.pipeline import texts
from ceg_jax.pipeline.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    settings: Settings
    source: StorySource
    stories: dict[str, Sequence[Story]]  # by split
    joint: ModelSpec
    teacher: ModelSpec | None  # None where nothing needs labelling
    knowledge: list[KnowledgeRow]  # empty where no teacher needs training

    def fingerprints(self) -> dict[str, str]:
        """Of what each key's path holds, so that a run's inputs can be moved but not swapped."""
        models = {"teacher.model": self.settings.teacher.model, "joint.init": self.settings.joint.init}
        stories = ((split, s.context, s.ending, s.events) for split in SPLITS for s in self.stories[split])
        rows = ((row.story, row.sentence, [(s.relation, s.event) for s in row.statements]) for row in self.knowledge)
        return {
            "data.stories": texts.fingerprint(stories),
            "data.knowledge": texts.fingerprint(rows),
            "model.relations": texts.fingerprint(map(dataclasses.astuple, self.joint.label_relations)),
            **{key: weights_fingerprint(storage.locate(folder)) for key, folder in models.items() if folder},
        }


def make_plan(settings: Settings, *, needs_knowledge: bool = True) -> Plan:
    """An estimate can do without the knowledge that a run on unlabelled stories needs."""
    relations = read_relations(settings.model.relations)
    kept = keep_types(relations, settings.model.relation_types)
    source = read_stories(settings.data.stories)
    limits = (settings.data.max_train_stories, settings.data.max_dev_stories, settings.data.max_test_stories)
    stories = {split: source.split(split)[: limit or None] for split, limit in zip(SPLITS, limits, strict=True)}
    for split in ("train", "test"):
        if not stories[split]:
            raise UserError(f"{source.name} has no {split} stories. Add more, or give a folder with its own splits.")
    sizes = ", ".join(f"{len(stories[split]):,} for {split}" for split in SPLITS)
    announce(f"{counted(len(source.split('all')))} from {source.name}, and took {sizes}", stories["train"][0])
    untaught = not needs_knowledge and _lacks_knowledge(settings, source)
    if not untaught:
        check_labelling_source(settings, source)

    needs_teacher = settings.model.memory != "none" and not source.labelled
    trains_teacher = needs_teacher and not (settings.teacher.model or untaught)
    knowledge = _knowledge(settings, source, relations) if trains_teacher else []
    provenance = {"sample": source.is_sample, "first_story": texts.story_fingerprint(stories["train"][0])}
    joint = _joint_spec(settings, relations, kept, provenance)
    teacher = _teacher_spec(settings, relations, source.is_sample) if needs_teacher else None

    everything = list(itertools.chain(*stories.values()))
    if source.labelled and joint.relations:
        check_event_counts(everything, relations)
    texts.check_fit((dataclasses.replace(texts.for_generation(s, joint), ending=s.ending) for s in everything), joint)
    if teacher:
        texts.check_fit((texts.for_labelling(story, teacher) for story in everything), teacher)
        texts.check_fit((Text.of_knowledge(row, relations) for row in knowledge), teacher)
    return Plan(settings, source, stories, joint, teacher, knowledge)


def check_labelling_source(settings: Settings, source: StorySource) -> None:
    named = [
        key
        for key, value in (("data.knowledge", settings.data.knowledge), ("teacher.model", settings.teacher.model))
        if value
    ]
    if source.labelled and named:
        raise UserError(f"{source.name} comes with events, so no teacher labels it. Unset {named[0]}.")
    if source.labelled and not settings.teacher.sees_ending:
        raise UserError(
            f"{source.name} comes with events, so a blind teacher (teacher.sees_ending=false) would change nothing. "
            "Give stories without events, or leave that variant out."
        )
    if len(named) == 2:
        raise UserError("teacher.model is already trained, so data.knowledge would go unused. Set only one of them.")
    if _lacks_knowledge(settings, source):
        raise UserError(
            f"{source.name} has no events, and a teacher trained on the bundled sample would label it with junk. "
            "Set data.knowledge to GLUCOSE's CSV, or to `sample` if junk will do."
        )


def _lacks_knowledge(settings: Settings, source: StorySource) -> bool:
    named = settings.data.knowledge or settings.teacher.model
    return not (named or source.labelled or source.is_sample or settings.model.memory == "none")


def _knowledge(settings: Settings, source: StorySource, relations: Sequence[Relation]) -> list[KnowledgeRow]:
    name = settings.data.knowledge or "sample"
    rows = read_knowledge(name, relations)
    first = Story(rows[0].story, events=tuple(s.event for s in rows[0].statements), origin=rows[0].origin)
    announce(f"{counted(len(rows), 'row', 'rows')} of knowledge from {name}", first)
    if settings.data.exclude_eval_stories:
        # All of dev and test, whatever their caps: the same teacher may be tested on more of them later.
        rows, left_out = without_stories(rows, [*source.split("dev"), *source.split("test")])
        log.info("Dev and test stories left out of the teacher's knowledge: %d.", left_out)
    if not settings.teacher.sees_ending:
        blind = [dataclasses.replace(row, story=row.story[:-1]) for row in rows if row.sentence < len(row.story) - 1]
        log.info("Rows about an ending left out, since the teacher sees none: %d.", len(rows) - len(blind))
        rows = blind
    if not rows:
        raise UserError(f"No knowledge is left in {name} for the teacher to learn from.")
    return rows


def _joint_spec(
    settings: Settings, relations: tuple[Relation, ...], kept: tuple[Relation, ...], provenance: dict
) -> ModelSpec:
    if settings.joint.init:
        start = load_spec(storage.locate(settings.joint.init))
        bart, tokenizer = start.config.bart, start.tokenizer
    else:
        pretrained = Pretrained.open(settings.model.pretrained)
        bart, tokenizer = pretrained.bart, pretrained.tokenizer
    config = ModelConfig(_with_dropout(bart, settings), settings.model.memory, compute=settings.model.compute)
    return ModelSpec(config, tokenizer, kept if config.writes_events else (), relations, provenance)


def _teacher_spec(settings: Settings, relations: tuple[Relation, ...], sample: bool) -> ModelSpec:
    if not settings.teacher.model:
        pretrained = Pretrained.open(settings.model.pretrained)
        config = ModelConfig(_with_dropout(pretrained.bart, settings), teacher=True, compute=settings.model.compute)
        provenance = {"sample": sample, "sees_ending": settings.teacher.sees_ending}
        return ModelSpec(config, pretrained.tokenizer, relations, relations, provenance)

    spec = load_spec(storage.locate(settings.teacher.model))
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
