"""Stages 1 and 2: train the teacher on the knowledge, and have it label the stories."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from ceg_jax import sharding
from ceg_jax.data.examples import Text
from ceg_jax.data.records import Story
from ceg_jax.data.stories import SAMPLE_MARK, SPLITS, release_line
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.files import replacing_file
from ceg_jax.model.pretrained import Pretrained
from ceg_jax.model.saved import ModelSpec, load_params
from ceg_jax.pipeline import texts
from ceg_jax.pipeline.fitting import fit
from ceg_jax.pipeline.generation import Generator
from ceg_jax.pipeline.plan import Plan
from ceg_jax.pipeline.resumable import write_lines
from ceg_jax.run_folder import RunFolder


def train_teacher(plan: Plan, spec: ModelSpec, run: RunFolder) -> None:
    if plan.settings.teacher.model or sharding.on_lead((run.teacher / "model").exists):
        return
    fit(
        spec,
        plan.settings,
        texts.examples_of((Text.of_knowledge(row, spec.relations) for row in plan.knowledge), spec),
        plan.knowledge,
        lambda: Pretrained.open(plan.settings.model.pretrained).params(spec.config),
        folder=run.teacher,
        saved_as=run.teacher / "model",
    )


def label_stories(plan: Plan, spec: ModelSpec, run: RunFolder) -> None:
    if sharding.on_lead(lambda: run.is_labelled):
        return
    if plan.source.is_sample:
        sharding.on_lead(lambda: _mark_as_sample(run.labelled))
    params = load_params(Path(plan.settings.teacher.model or run.teacher / "model"), spec)
    decode = plan.settings.decode
    greedy = DecodeOptions(max_new_tokens=decode.max_new_tokens, batch_size=decode.batch_size)
    generator = Generator(spec, params, greedy, max(map(len, plan.stories.values())))

    def lines(split: str, stories: Sequence[Story], done: int) -> Iterator[str]:
        stories = stories[done:]
        events = generator.events(stories, lambda story: texts.for_labelling(story, spec), f"labelling {split}")
        for story, labels in zip(stories, events, strict=True):
            yield release_line(dataclasses.replace(story, events=tuple(labels)))

    for split in SPLITS:
        path = run.labelled / f"{split}.txt"
        write_lines(path, generator.batch_size, functools.partial(lines, split, plan.stories[split]))


def _mark_as_sample(folder: Path) -> None:
    with replacing_file(folder / SAMPLE_MARK) as file:
        file.write("These are the bundled sample's stories. A run on this folder says so.\n")
