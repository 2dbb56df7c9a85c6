"""Where a run's models and events come from: BART or a saved model; the stories themselves, a teacher or knowledge."""

import dataclasses
import functools
import logging
from typing import cast

from ceg_jax.ceg.config import ModelConfig
from ceg_jax.ceg.family import CegFamily, load_ceg
from ceg_jax.ceg.knowledge import KnowledgeRow, read_knowledge, without_stories
from ceg_jax.ceg.pretrained import Pretrained
from ceg_jax.ceg.relations import keep_types
from ceg_jax.data.preview import announce, counted
from ceg_jax.data.records import Relation, Story
from ceg_jax.data.stories import StorySource
from ceg_jax.errors import UserError
from ceg_jax.family.registry import family_named
from ceg_jax.nn.bart import BartConfig
from ceg_jax.settings import DataSettings, Settings
from ceg_jax.storage.hub import locate_model

log = logging.getLogger(__name__)


def needs_teacher(settings: Settings, source: StorySource) -> bool:
    return settings.options.memory != "none" and not source.labelled


def check_labelling_source(settings: Settings, source: StorySource) -> None:
    if settings.teacher.server and source.labelled:
        raise UserError(f"{source.name} comes with events, so no teacher labels it. Unset teacher.server and .model.")
    named = [
        key
        for key, value in (("data.knowledge", settings.data.knowledge), ("teacher.model", settings.teacher.model))
        if value
    ]
    unused = [key for key in named if key != "teacher.model" or settings.options.inference_init != "teacher"]
    if source.labelled and unused:
        raise UserError(f"{source.name} comes with events, so no teacher labels it. Unset {unused[0]}.")
    if source.labelled and not settings.teacher.sees_ending:
        raise UserError(
            f"{source.name} comes with events, so a blind teacher (teacher.sees_ending=false) would change nothing. "
            "Give stories without events, or leave that variant out."
        )
    if len(named) == 2:
        raise UserError("teacher.model is already trained, so data.knowledge would go unused. Set only one of them.")
    if lacks_knowledge(settings, source):
        raise UserError(
            f"{source.name} has no events, and a teacher trained on the bundled sample would label it with junk. "
            "Set data.knowledge to GLUCOSE's CSV, or to `sample` if junk will do, or name a teacher.server."
        )


def lacks_knowledge(settings: Settings, source: StorySource) -> bool:
    named = settings.data.knowledge or settings.teacher.model
    return needs_teacher(settings, source) and not (named or source.is_sample)


@functools.lru_cache(maxsize=1)  # a grid over the teacher's steps asks at each of its points
def teachers_knowledge(
    data: DataSettings, sees_ending: bool, source: StorySource, relations: tuple[Relation, ...]
) -> list[KnowledgeRow]:
    name = data.knowledge or "sample"
    rows = read_knowledge(name, relations)
    first = Story(rows[0].story, events=tuple(s.event for s in rows[0].statements), origin=rows[0].origin)
    announce(f"{counted(len(rows), 'row', 'rows')} of knowledge from {name}", first)
    if data.exclude_eval_stories:
        # All of dev and test, whatever their caps: the same teacher may be tested on more of them later.
        rows, left_out = without_stories(rows, [*source.split("dev"), *source.split("test")])
        log.info("Dev and test stories left out of the teacher's knowledge: %d.", left_out)
    if not sees_ending:
        blind = [dataclasses.replace(row, story=row.story[:-1]) for row in rows if row.sentence < len(row.story) - 1]
        log.info("Rows about an ending left out, since the teacher sees none: %d.", len(rows) - len(blind))
        rows = blind
    if not rows:
        raise UserError(f"No knowledge is left in {name} for the teacher to learn from.")
    return rows


def joint_spec(settings: Settings, relations: tuple[Relation, ...], provenance: dict) -> CegFamily:
    options, init = settings.options, settings.joint.init
    if init:
        start = load_ceg(locate_model(init))
        bart, tokenizer = start.config.bart, start.tokenizer
        if options.release_tokens and not tokenizer.release_tokens:
            raise UserError(f"{init} reads <s> before its context, so it cannot go on with model.release_tokens.")
        if takes_pretrained_decoder(settings, start):
            why = f"{init} is a teacher, so the generation decoder starts from model.pretrained"
            require_same_bart(start, _new_teacher(settings, relations, {}), why)
    else:
        pretrained = Pretrained.open(options.pretrained, release_tokens=options.release_tokens)
        bart, tokenizer = pretrained.bart, pretrained.tokenizer
    compute = settings.model.compute
    config = ModelConfig(
        bart.with_dropout(settings.model.dropout), options.memory, method=options.method, compute=compute
    )
    kept = keep_types(relations, options.relation_types)
    family = cast(type[CegFamily], family_named(settings.model.family))  # it may be a user's subclass
    return family(config, tokenizer, kept if config.writes_events else (), relations, provenance)


def takes_pretrained_decoder(settings: Settings, start: CegFamily) -> bool:
    """Tells whether the generation decoder starts from model.pretrained, although `joint.init` names `start`."""
    return start.config.teacher and not settings.began_in_version_2


def teacher_spec(settings: Settings, relations: tuple[Relation, ...], sample: bool) -> CegFamily:
    if not settings.teacher.model:
        return _new_teacher(settings, relations, {"sample": sample, "sees_ending": settings.teacher.sees_ending})
    spec = saved_teacher(settings.teacher.model)
    if spec.relations != relations:
        raise UserError(f"{settings.teacher.model} was trained on other relations than model.relations names.")
    if spec.preprocessor.reads_ending != settings.teacher.sees_ending:
        raise UserError(
            f"{settings.teacher.model} was trained with teacher.sees_ending={not settings.teacher.sees_ending}."
        )
    return spec.with_compute(settings.model.compute)


def _new_teacher(settings: Settings, relations: tuple[Relation, ...], provenance: dict) -> CegFamily:
    pretrained = Pretrained.open(settings.options.pretrained, release_tokens=settings.options.release_tokens)
    config = ModelConfig(
        pretrained.bart.with_dropout(settings.model.dropout), teacher=True, compute=settings.model.compute
    )
    return CegFamily(config, pretrained.tokenizer, relations, relations, provenance)


def saved_teacher(name: str) -> CegFamily:
    spec = load_ceg(locate_model(name))
    if not spec.config.teacher:
        raise UserError(f"{name} is a joint model. teacher.model takes a run's teacher/model.")
    return spec


def require_same_bart(one: CegFamily, other: CegFamily, why: str) -> None:
    def identity(spec: CegFamily) -> tuple[BartConfig, int]:
        return spec.config.bart.with_dropout(0), spec.tokenizer.checksum

    if identity(one) != identity(other):
        raise UserError(f"{why}, which is a BART of other sizes or another vocabulary. Set model.pretrained to match.")
