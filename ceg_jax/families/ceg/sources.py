"""Where a run's events come from: the stories themselves, a saved teacher, or knowledge to train one on."""

import dataclasses
import logging
from collections.abc import Sequence

from ceg_jax.data.knowledge import read_knowledge, without_stories
from ceg_jax.data.preview import announce, counted
from ceg_jax.data.records import KnowledgeRow, Relation, Story
from ceg_jax.data.stories import StorySource
from ceg_jax.errors import UserError
from ceg_jax.settings import Settings

log = logging.getLogger(__name__)


def needs_teacher(settings: Settings, source: StorySource) -> bool:
    return settings.options.memory != "none" and not source.labelled


def check_labelling_source(settings: Settings, source: StorySource) -> None:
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
            "Set data.knowledge to GLUCOSE's CSV, or to `sample` if junk will do."
        )


def lacks_knowledge(settings: Settings, source: StorySource) -> bool:
    named = settings.data.knowledge or settings.teacher.model
    return needs_teacher(settings, source) and not (named or source.is_sample)


def teachers_knowledge(settings: Settings, source: StorySource, relations: Sequence[Relation]) -> list[KnowledgeRow]:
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
