"""Stages 1 and 2: train the teacher on the knowledge, and have it label the stories."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

from ceg_jax import sharding, storage
from ceg_jax.data.formats import SPLITS
from ceg_jax.data.label_counts import write_counts
from ceg_jax.data.labels import names_of
from ceg_jax.data.records import KnowledgeRow, Story
from ceg_jax.data.stories import SAMPLE_MARK
from ceg_jax.data.story_files import release_line
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.decoding.resumable import is_done, write_lines
from ceg_jax.families.base import Plan
from ceg_jax.families.ceg import texts
from ceg_jax.families.ceg.decoding.stories import EventGenerator
from ceg_jax.families.ceg.examples import Examples, Text
from ceg_jax.families.ceg.family import CegFamily
from ceg_jax.families.fitting import fit
from ceg_jax.families.saved import load_params
from ceg_jax.run_folder import RunFolder
from ceg_jax.settings import Settings
from ceg_jax.storage import Place


def knowledge_examples(knowledge: Sequence[KnowledgeRow], spec: CegFamily) -> Examples:
    return texts.examples_of((Text.of_knowledge(row, spec.relations) for row in knowledge), spec)


def labelling_options(settings: Settings) -> DecodeOptions:
    return DecodeOptions(max_new_tokens=settings.decode.max_new_tokens, batch_size=settings.decode.batch_size)


def train_teacher(settings: Settings, spec: CegFamily, knowledge: Sequence[KnowledgeRow], run: RunFolder) -> None:
    if settings.teacher.model or sharding.on_lead(lambda: run.has_teacher):
        return
    fit(
        spec,
        settings,
        knowledge_examples(knowledge, spec),
        knowledge,
        lambda: spec.initial_params(settings, None),
        folder=run.teacher,
        saved_as=run.teacher / "model",
    )


def teacher_folder(settings: Settings, run: RunFolder) -> Place:
    return storage.locate(settings.teacher.model) if settings.teacher.model else run.teacher / "model"


def stories_to_label(plan: Plan) -> dict[str, Sequence[Story]]:
    """A run that saves on labels has none for dev and test, which only `--events=given` and parity would read."""
    if plan.settings.data.max_labelled_stories or plan.settings.data.max_events_per_story:
        return {"train": plan.joint_stories, "dev": (), "test": ()}
    return plan.stories


def label_stories(plan: Plan, spec: CegFamily, run: RunFolder) -> None:
    """Writes all of the run's stories. In those for training, an event that is not labelled is null."""
    files = {split: run.labelled / f"{split}.txt" for split in SPLITS}
    waiting = sharding.on_lead(lambda: [split for split in SPLITS if not is_done(files[split], plan.stories[split])])
    if not waiting:
        return
    sharding.on_lead(lambda: _describe_labels(plan, run.labelled))
    params, wanted = load_params(teacher_folder(plan.settings, run), spec), stories_to_label(plan)
    generator = EventGenerator(spec, params, labelling_options(plan.settings), max(map(len, wanted.values())))

    def line(story: Story, events: Iterable[str | None]) -> list[str]:
        return [release_line(dataclasses.replace(story, events=tuple(events), relations=names_of(spec.relations)))]

    def lines(split: str, rest: Sequence[Story]) -> Iterator[list[str]]:
        asked = wanted[split][len(plan.stories[split]) - len(rest) :]
        answers = generator.events(asked, lambda story: texts.for_labelling(story, spec), f"labelling {split}")
        for story, events in zip(asked, map(iter, answers if asked else ()), strict=True):
            yield line(story, [next(events) if is_drawn else None for is_drawn in texts.drawn(story, spec)])
        for story in rest[len(asked) :]:
            nulls = [None] * (len(story.context) * len(spec.relations))
            yield line(story, nulls) if split == "train" else [release_line(story)]

    for split in waiting:
        write_lines([files[split]], plan.stories[split], generator.batch_size, functools.partial(lines, split))


def _describe_labels(plan: Plan, folder: Place) -> None:
    write_counts(folder, {f"{split}.txt": len(stories) for split, stories in plan.stories.items()})
    if plan.source.is_sample:
        with storage.replacing_file(folder / SAMPLE_MARK) as file:
            file.write("These are the bundled sample's stories. A run on this folder says so.\n")
