"""Stages 1 and 2: train the teacher on the knowledge, and have it label the stories."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from ceg_jax import sharding, storage
from ceg_jax.data.formats import SPLITS
from ceg_jax.data.label_counts import write_counts
from ceg_jax.data.labels import names_of
from ceg_jax.data.records import KnowledgeRow, Story
from ceg_jax.data.stories import SAMPLE_MARK
from ceg_jax.data.story_files import release_line
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.decoding.resumable import is_done, write_lines
from ceg_jax.families.base import Inputs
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


def label_stories(plan: Inputs, spec: CegFamily, run: RunFolder) -> None:
    files = {split: run.labelled / f"{split}.txt" for split in SPLITS}
    waiting = sharding.on_lead(lambda: [split for split in SPLITS if not is_done(files[split], plan.stories[split])])
    if not waiting:
        return
    sharding.on_lead(lambda: _describe_labels(plan, run.labelled))
    teacher = plan.settings.teacher.model
    params = load_params(storage.locate(teacher) if teacher else run.teacher / "model", spec)
    generator = EventGenerator(spec, params, labelling_options(plan.settings), max(map(len, plan.stories.values())))

    def lines(split: str, stories: Sequence[Story]) -> Iterator[list[str]]:
        events = generator.events(stories, lambda story: texts.for_labelling(story, spec), f"labelling {split}")
        for story, labels in zip(stories, events, strict=True):
            yield [release_line(dataclasses.replace(story, events=tuple(labels), relations=names_of(spec.relations)))]

    for split in waiting:
        write_lines([files[split]], plan.stories[split], generator.batch_size, functools.partial(lines, split))


def _describe_labels(plan: Inputs, folder: Place) -> None:
    write_counts(folder, {f"{split}.txt": len(stories) for split, stories in plan.stories.items()})
    if plan.source.is_sample:
        with storage.replacing_file(folder / SAMPLE_MARK) as file:
            file.write("These are the bundled sample's stories. A run on this folder says so.\n")
