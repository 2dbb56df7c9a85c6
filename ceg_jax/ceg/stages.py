"""A run of CEG, in order: train the teacher, label the stories, train plain BART on endings if asked, train jointly."""

import itertools
import logging
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ceg_jax import storage
from ceg_jax.ceg.config import ModelConfig
from ceg_jax.ceg.examples import Examples
from ceg_jax.ceg.family import CegFamily, load_ceg
from ceg_jax.ceg.knowledge import KnowledgeRow
from ceg_jax.ceg.pretrained import Pretrained, starting_params
from ceg_jax.ceg.relations import keep_types, names_of, read_relations, refuse_doubtful_order
from ceg_jax.ceg.sources import (
    check_labelling_source,
    joint_spec,
    lacks_knowledge,
    needs_teacher,
    require_same_bart,
    saved_teacher,
    takes_pretrained_decoder,
    teacher_spec,
    teachers_knowledge,
)
from ceg_jax.ceg.sweeps import ignored_keys, shapes_labels
from ceg_jax.ceg.writer import answers
from ceg_jax.data.fingerprints import fingerprint, story_digests
from ceg_jax.data.formats import SPLITS, Format
from ceg_jax.data.labels import write_counts
from ceg_jax.data.records import Relation, Story
from ceg_jax.data.stories import SAMPLE_MARK
from ceg_jax.data.story_files import file_stories, release_line
from ceg_jax.decoding.resumable import is_done, write_lines
from ceg_jax.decoding.writer import EVENT_LENGTH, in_groups, typical_lengths
from ceg_jax.devices import hosts
from ceg_jax.errors import UserError
from ceg_jax.family.generation import Generator
from ceg_jax.family.run import DecodingWork, Run, TrainingWork
from ceg_jax.family.saved import load_params, load_seen, model_fingerprints
from ceg_jax.served.client import RECORD, ServedModel
from ceg_jax.served.prompt import Prompt
from ceg_jax.served.tasks import ask_events
from ceg_jax.settings import DecodeOptions, may_change_on_resume
from ceg_jax.storage import Place
from ceg_jax.storage.buckets import reaching
from ceg_jax.storage.hub import locate_model
from ceg_jax.storage.run_folder import RunFolder, checkpoint_steps
from ceg_jax.storage.tensors import Params

log = logging.getLogger(__name__)


class CegRun(Run):
    def prepare(self, folder: RunFolder, stop_after: str | None) -> None:
        if self.teacher:
            self._train_teacher(self.teacher, folder)
            if stop_after != "teacher":
                self._label(self.teacher, folder)
        else:
            if self.spec.relations and not hosts.on_lead(lambda: folder.has_joint_work):  # a begun run keeps its order
                refuse_doubtful_order(self.all_stories, names_of(self.relations))
            log.info("No teacher and no labelling: %s.", self._why_no_teacher)
        if self.plain_bart and not stop_after:
            self._train_on_endings(self.plain_bart, folder)

    def _train_teacher(self, teacher: CegFamily, folder: RunFolder) -> None:
        if not (self.settings.teacher.model or hosts.on_lead(lambda: folder.has_teacher)):
            self.fit("teacher", teacher, self._knowledge_examples(teacher), lambda: self._start(teacher), folder)

    def _label(self, teacher: CegFamily, folder: RunFolder) -> None:
        """Writes all of the run's stories. In those for training, an event that is not labelled is null."""
        files = {split: folder.labelled / f"{split}.txt" for split in SPLITS}
        waiting = hosts.on_lead(lambda: [split for split in SPLITS if not is_done(files[split], self.stories[split])])
        if not waiting:
            return
        wanted, preprocessor = self._to_label, teacher.preprocessor
        if self.served:
            served, batch_size = self._ask_served(self.served, teacher, folder), 1
        else:
            params = load_params(self._teacher_folder(folder), teacher)
            generator = Generator(teacher, params, self._labelling_options, max(map(len, wanted.values())))
            batch_size = generator.batch_size
        hosts.on_lead(lambda: self._describe_labels(folder.labelled))

        def events_of(split: str, asked: Sequence[Story]) -> Iterable[Iterable[str]]:
            if self.served:
                return (served[story] for story in asked)
            return answers(generator, asked, preprocessor.for_labelling, f"labelling {split}") if asked else ()

        def line(story: Story, events: Iterable[str | None]) -> list[str]:
            return [release_line(replace(story, events=tuple(events), relations=names_of(teacher.relations)))]

        def lines(split: str, rest: Sequence[Story]) -> Iterator[list[str]]:
            asked = wanted[split][len(self.stories[split]) - len(rest) :]
            for story, events in zip(asked, map(iter, events_of(split, asked)), strict=True):
                yield line(story, [next(events) if is_drawn else None for is_drawn in preprocessor.drawn(story)])
            for story in rest[len(asked) :]:
                nulls = [None] * (len(story.context) * len(teacher.relations))
                yield line(story, nulls) if split == "train" else [release_line(story)]

        for split in waiting:
            write_lines([files[split]], self.stories[split], batch_size, partial(lines, split))

    def _ask_served(self, model: ServedModel, teacher: CegFamily, folder: RunFolder) -> dict[Story, list[str]]:
        """Nothing is labelled until all answers are in. So a wrong setting can be mended, and the answers are kept."""
        if hosts.count() > 1:
            raise UserError("A served teacher needs no accelerator. Label on one host first, with --stop_after=labels.")
        stories, drawn = list(itertools.chain(*self._to_label.values())), teacher.preprocessor.drawn
        found = ask_events(model, stories, self.relations, drawn, self.settings.teacher.sees_ending, folder.teacher)
        record = model.review(found, folder.teacher, needed=0.5)
        storage.write_json(folder.labelled / RECORD, record | {"sees_ending": self.settings.teacher.sees_ending})
        events = in_groups((answer.text for answer in found), (sum(drawn(story)) for story in stories))
        return dict(zip(stories, events, strict=True))

    def _train_on_endings(self, bart: CegFamily, folder: RunFolder) -> None:
        if not hosts.on_lead(lambda: folder.has_joint_work or storage.is_whole(folder.endings / "model")):
            self.fit("endings", bart, bart.examples(self.stories["train"]), lambda: self._start(bart), folder)

    def initial_params(self, folder: RunFolder, start: Params | None) -> Params:
        """The teacher gives the joint model only the parts that `joint.init` or the endings stage does not."""
        if self.plain_bart:
            start = load_params(folder.endings / "model", self.plain_bart)
        if self.settings.options.inference_init == "teacher" and self.spec.relations:
            teacher = self._teacher_folder(folder)
            start = load_params(teacher, load_ceg(teacher)) | (start or {})
        if self.settings.began_in_version_2 and start and "generation_decoder" not in start:  # as such a run began
            start = start | {"generation_decoder": start["inference_decoder"], "generation_output": start["embedding"]}
        return self._start(self.spec, start)

    @contextmanager
    def examples(self, folder: RunFolder) -> Iterator[Examples]:
        """Tokenising 40 events a story takes minutes, so a restart finds them in a cache."""
        cache = folder.joint / "tokens.npz"

        def is_cached() -> bool:
            # Until the first checkpoint a run's settings may still change, and its tokens with them.
            if not checkpoint_steps(folder.joint / "checkpoints") or not storage.exists(cache):
                return False
            if self.spec.tokenizer.added:  # an earlier release's cache may have these in pieces
                return False
            with reaching(cache), cache.open("rb") as file:
                return zipfile.is_zipfile(file)

        def tokenise() -> None:
            file = folder.labelled / "train.txt"  # its stories were checked as the run read them
            stories = file_stories(file, Format.JSON_LINES, True) if self.teacher else self.stories["train"]
            with storage.replacing(cache) as draft:
                self._in_training.examples(stories[: len(self.trains_on("joint"))]).save(draft)

        if not hosts.on_lead(is_cached):
            hosts.on_lead(tokenise)
        with storage.on_disk(cache) as file:
            examples = Examples.load(file)
        yield examples
        hosts.on_lead(lambda: storage.remove(cache))

    # What the stages read.

    @cached_property
    def relations(self) -> tuple[Relation, ...]:
        return read_relations(self.settings.options.relations)

    @cached_property
    def spec(self) -> CegFamily:
        return joint_spec(self.settings, self.relations, {"sample": self.source.is_sample})

    @cached_property
    def teacher(self) -> CegFamily | None:
        """A run has no teacher if nothing needs labelling. For a served one, this only says which events to ask for."""
        if not needs_teacher(self.settings, self.source):
            return None
        if self.served:
            return replace(self._in_training, relations=self.relations)
        teacher = teacher_spec(self.settings, self.relations, self.source.is_sample)
        return replace(teacher, events_per_story=self.settings.data.max_events_per_story)

    @cached_property
    def served(self) -> ServedModel | None:
        teacher, tokens = self.settings.teacher, self.settings.decode.max_new_tokens
        if not teacher.server:
            return None
        return ServedModel(
            teacher.server, teacher.model, Prompt.read("event", teacher.prompt), tokens, teacher.parallel
        )

    @cached_property
    def knowledge(self) -> list[KnowledgeRow]:
        """The list is empty if no teacher needs training."""
        settings, source = self.settings, self.source
        if settings.teacher.model or not needs_teacher(settings, source) or lacks_knowledge(settings, source):
            return []
        return teachers_knowledge(settings.data, settings.teacher.sees_ending, source, self.relations)

    @property
    def plain_bart(self) -> CegFamily | None:
        """The model of the endings stage, if the run has one."""
        config = ModelConfig(self.spec.config.bart, "none", compute=self.spec.compute)
        return replace(self.spec, config=config, relations=()) if self.trains_on("endings") else None

    def trains_on(self, stage: str) -> Sequence[Story]:
        settings, stories = self.settings, self.stories["train"]
        if stage == "teacher":
            return [row.as_story for row in self.knowledge]
        if stage == "endings":
            return stories if settings.endings.epochs and not settings.joint.init else ()
        return stories[: settings.data.max_labelled_stories or None]

    def check(self, *, estimate: bool = False) -> None:
        """An estimate can do without the knowledge that a run on unlabelled stories needs."""
        keep_types(self.relations, self.settings.options.relation_types)
        if not (estimate and lacks_knowledge(self.settings, self.source)):
            check_labelling_source(self.settings, self.source)
        knowledge, joint = self.knowledge, self.spec
        # The settings follow what the saved model will really be.
        self.settings = self.settings.changed({"model.release_tokens": joint.tokenizer.release_tokens})
        if self.settings.options.inference_init == "teacher" and joint.relations:
            if not self.served and (self.teacher or self.settings.teacher.model):
                why = "model.inference_init=teacher starts the inference decoder from the teacher"
                require_same_bart(self.teacher or saved_teacher(self.settings.teacher.model), joint, why)
            else:
                why = "These stories come with events and teacher.model names no teacher"
                log.info("%s, so no decoder starts from one.", "A served teacher is no BART" if self.served else why)
                self.settings = self.settings.changed({"model.inference_init": "pretrained"})
        if self.source.labelled and joint.relations:
            for story in self.trains_on("joint"):
                self._in_training.preprocessor.labels_of(story)
            for story in (*self.stories["dev"], *self.stories["test"]):
                if story.events is not None:
                    joint.preprocessor.labels_of(story)
        joint.check(self.all_stories)
        if self.teacher:
            preprocessor = self.teacher.preprocessor
            long = preprocessor.may_not_fit(itertools.chain(*self._to_label.values()))
            preprocessor.check_fit(map(preprocessor.for_labelling, long))
            preprocessor.check_fit(map(preprocessor.for_knowledge, knowledge))

    @cached_property
    def _in_training(self) -> CegFamily:
        """The joint model may train on only some of a story's events. Dev and test read them all."""
        return replace(self.spec, events_per_story=self.settings.data.max_events_per_story)

    def _knowledge_examples(self, teacher: CegFamily) -> Examples:
        return teacher.preprocessor.tokenise(map(teacher.preprocessor.for_knowledge, self.knowledge))

    def _start(self, spec: CegFamily, start: Params | None = None) -> Params:
        return starting_params(spec.config, self.settings.options.pretrained, start, self.settings.seed)

    def _teacher_folder(self, folder: RunFolder) -> Place:
        return storage.locate(self.settings.teacher.model) if self.settings.teacher.model else folder.teacher / "model"

    @property
    def _to_label(self) -> dict[str, Sequence[Story]]:
        """A run that saves on labels has none for dev and test, which only `--events=given` and parity would read."""
        if self.settings.data.max_labelled_stories or self.settings.data.max_events_per_story:
            return {"train": self.trains_on("joint"), "dev": (), "test": ()}
        return self.stories

    @property
    def _labelling_options(self) -> DecodeOptions:
        decode = self.settings.decode
        return DecodeOptions(max_new_tokens=decode.max_new_tokens, batch_size=decode.batch_size)

    @property
    def _why_no_teacher(self) -> str:
        return "the stories come with events" if self.spec.relations else "memory is none"

    # What the run and its models record.

    def _describe_labels(self, labelled: Place) -> None:
        write_counts(labelled, {f"{split}.txt": len(stories) for split, stories in self.stories.items()})
        if self.source.is_sample:
            storage.write_bytes(
                labelled / SAMPLE_MARK, b"These are the bundled sample's stories. A run on this folder says so.\n"
            )

    def records(self, key: str, stage: str, folder: RunFolder) -> bool:
        if key == "teacher.model" and self.settings.teacher.model:
            return True
        if key == "teacher.prompt" or (key == "teacher.sees_ending" and self.served):
            return bool(self.served) and stage == "joint"
        if key.startswith(("teacher.", "data.knowledge")):
            return not may_change_on_resume(key) and stage != "endings" and bool(self.knowledge)
        if key.startswith("endings."):
            return not may_change_on_resume(key) and stage != "teacher" and bool(self.plain_bart)
        return super().records(key, stage, folder)

    def seen_before(self, folder: RunFolder) -> frozenset[str]:
        has_teacher = self.settings.teacher.saved_model or self.knowledge
        taught = load_seen(self._teacher_folder(folder)) if has_teacher else None
        return super().seen_before(folder).union(taught or (), *map(story_digests, self.trains_on("endings")))

    def fingerprints(self) -> dict[str, str]:
        rows = ((row.story, row.sentence, [(s.relation, s.event) for s in row.statements]) for row in self.knowledge)
        usual = names_of(self.relations)
        orders = ((n, s.relations) for n, s in enumerate(self.all_stories) if s.relations not in (None, usual))
        relations = fingerprint([*map(astuple, self.relations), *orders])
        own = {"data.knowledge": fingerprint(rows), "model.relations": relations}
        own |= {"teacher.prompt": fingerprint(self.served.prompt.turns)} if self.served else {}
        return super().fingerprints() | own | model_fingerprints("teacher.model", self.settings.teacher.saved_model)

    def starting_points(self) -> dict[str, Callable[[], str]]:
        init, name = self.settings.joint.init, self.settings.options.pretrained
        if init and not self.knowledge and not takes_pretrained_decoder(self.settings, load_ceg(locate_model(init))):
            return {}
        return {"model.pretrained": lambda: Pretrained.open(name).fingerprint()}

    # For plans and sweeps.

    def estimate(self, stage: str) -> TrainingWork | DecodingWork | str:
        settings, stories = self.settings, self.trains_on("joint")
        if stage == "joint":
            examples = self._with_typical_events(stories) if self.teacher else self._in_training.examples(stories)
            return TrainingWork(self.spec, examples, examples.events.values.nbytes)
        if stage == "endings":
            if not (bart := self.plain_bart):
                return "joint.init takes its place" if settings.endings.epochs else "endings.epochs is 0"
            return TrainingWork(bart, bart.examples(self.stories["train"]))
        if not self.teacher:
            return self._why_no_teacher
        if self.served:
            return "teacher.server does that work"
        if stage == "labelling":
            return DecodingWork(self.teacher, self._labelling_options, list(self._to_label.values()))
        if settings.teacher.model:
            return "teacher.model is trained already"
        if not self.knowledge:
            return "its cost depends on data.knowledge, which a run on these stories needs"
        return TrainingWork(self.teacher, self._knowledge_examples(self.teacher))

    def _with_typical_events(self, stories: Sequence[Story]) -> Examples:
        preprocessor = self._in_training.preprocessor
        examples = preprocessor.tokenise(map(preprocessor.with_drawn_events, stories))
        room = self.spec.config.bart.max_position_embeddings - examples.prompt_lengths
        most = np.minimum(room, self.settings.decode.max_new_tokens + 1)
        return examples.with_filler_events(typical_lengths(EVENT_LENGTH, len(room), most))

    @classmethod
    def ignored_keys(cls, values: Mapping[str, Any], labelled: bool) -> list[str]:
        return ignored_keys(values, labelled)

    def effect_of(self, key: str) -> Any:
        settings, value = self.settings, super().effect_of(key)
        kept = keep_types(self.relations, settings.options.relation_types)
        match key:
            case "model.relations":
                return self.relations
            case "model.relation_types":
                return kept
            case "model.keep_events":
                return min(value, len(kept) * max(len(story.context) for story in self.all_stories))
            case "data.max_events_per_story":
                most = len(self.relations) * max((len(story.context) for story in self.trains_on("joint")), default=0)
                return min(value or most, most)
            case "data.knowledge" | "data.exclude_eval_stories":
                return self.knowledge, self.trains_on("endings"), self.trains_on("joint")
            case "model.dropout" if value is None and not settings.joint.init:
                bart = Pretrained.open(settings.options.pretrained).bart
                return bart.dropout if bart.dropout == bart.attention_dropout == bart.activation_dropout else None
        return value

    def shapes_preparation(self, key: str) -> bool:
        return shapes_labels(key, bool(self.served))
