"""One run: what it reads, and how it trains a model. CEG and the baselines each add what they prepare first."""

import functools
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jax.sharding import Mesh

from ceg_jax import storage
from ceg_jax.batching.batches import Batches
from ceg_jax.data.fingerprints import fingerprint, story_digests
from ceg_jax.data.formats import SPLITS
from ceg_jax.data.records import Story
from ceg_jax.data.splits import HeldOut
from ceg_jax.data.stories import StorySource
from ceg_jax.devices import hosts, sharding
from ceg_jax.errors import UserError
from ceg_jax.family.base import Family
from ceg_jax.family.card import without_full_path
from ceg_jax.family.generation import dev_pass
from ceg_jax.family.saved import load_params, load_seen, load_spec, model_fingerprints, save_model
from ceg_jax.settings import STAGES, DecodeOptions, Settings, StageSettings, may_change_on_resume
from ceg_jax.storage.run_folder import STOPS, RunFolder, earlier_runs
from ceg_jax.storage.tensors import Params
from ceg_jax.training.ceiling import matmul_ceiling
from ceg_jax.training.loop import DevPass, Trainer
from ceg_jax.training.step import Stage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingWork:
    """A stage of training, for a plan to estimate."""

    spec: Family
    examples: Any
    cache_bytes: int = 0


@dataclass(frozen=True)
class DecodingWork:
    """A stage of decoding, for a plan to estimate."""

    spec: Family
    options: DecodeOptions
    passes: Sequence[Sequence[Story]]


class Run(ABC):
    """A run reads each input when that is first needed. `check` reads them all, except the weights."""

    def __init__(self, settings: Settings, source: StorySource) -> None:
        self.settings, self.source = settings, source

    @cached_property
    def stories(self) -> dict[str, Sequence[Story]]:
        """The stories that the run takes from each split."""
        data, whole = self.settings.data, {split: self.source.split(split) for split in SPLITS}
        if data.exclude_eval_stories and not self.settings.began_in_version_2:
            whole["train"] = _without_held_out(self.source)
        limits = (data.max_train_stories, data.max_dev_stories, data.max_test_stories)
        return {split: whole[split][: limit or None] for split, limit in zip(SPLITS, limits, strict=True)}

    @property
    def all_stories(self) -> list[Story]:
        return list(itertools.chain(*self.stories.values()))

    @property
    @abstractmethod
    def spec(self) -> Family:
        """The model that the joint stage trains and the test scores."""

    @abstractmethod
    def check(self, *, estimate: bool = False) -> None:
        """Refuses now what would fail hours later. An estimate may do without some inputs."""

    # Training.

    def prepare(self, folder: RunFolder, stop_after: str | None) -> None:
        """Runs the stages before the joint one. It skips what the folder holds, and continues what it began."""
        if stop_after:
            raise UserError(f"{self.settings.model.family} has no {' and no '.join(STOPS)} to stop after.")

    def trains_on(self, stage: str) -> Sequence[Story]:
        """Returns a story for each example of one of STAGES, or none if the run has no such stage."""
        return self.stories["train"] if stage == "joint" else ()

    def examples(self, folder: RunFolder) -> AbstractContextManager[Any]:
        """Holds the joint stage's examples until its model is saved."""
        return nullcontext(self.spec.examples(self.trains_on("joint")))

    @abstractmethod
    def initial_params(self, folder: RunFolder, start: Params | None) -> Params:
        """`start` is the weights that `joint.init` names."""

    def train_joint(self, folder: RunFolder) -> None:
        if hosts.on_lead(lambda: storage.is_whole(folder.model)):
            return
        settings, dev = self.settings, self.stories["dev"]
        if not dev and settings.joint.evals_per_epoch:
            log.warning("%s has no dev stories, so the last step's model is kept.", self.source.name)

        def initial_params() -> Params:
            start = storage.locate(settings.joint.init) if settings.joint.init else None
            return self.initial_params(folder, load_params(start, load_spec(start)) if start else None)

        with self.examples(folder) as examples:
            passes = dev_pass(self.spec, settings, dev) if dev else None
            self.fit("joint", self.spec, examples, initial_params, folder, passes, self.seen_before(folder))

    def fit(
        self,
        name: str,
        spec: Family,
        examples: Any,
        initial_params: Callable[[], Params],
        folder: RunFolder,
        dev: DevPass | None = None,
        seen_before: Set[str] = frozenset(),
    ) -> None:
        """Trains the stage of this name, one of STAGES, and saves its model."""
        settings, stories, place = self.settings, self.trains_on(name), folder.root / name
        mesh = sharding.make_mesh(settings.mesh.fsdp)
        fused = spec.fused(mesh)
        stage = make_stage(fused, getattr(settings, name), examples, mesh, settings.seed)
        steps = stage.batches.steps
        warn_of_idle_devices(name, stage)
        log.info(
            f"Training the {name} model: {len(examples)} examples, {steps} steps. A step of a new shape compiles first."
        )
        ceiling = matmul_ceiling(fused.compute) * mesh.size
        trainer = Trainer(
            stage,
            place,
            origin=lambda index: stories[index].origin,
            ideal_seconds=lambda batch: spec.flops(batch) / ceiling,
            dev=dev,
            keeps_checkpoint=name == "joint" and settings.joint.keep_checkpoint,
            profile_steps=settings.log.profiled,
        )
        advice = f"Lower {name}.micro_batch_size, set model.remat=true, or raise mesh.fsdp; the run then continues."
        with sharding.explaining_out_of_memory(advice):
            params, step, scores = trainer.train(initial_params)

        def save() -> None:
            flat = settings.flat()
            recipe = {key: without_full_path(flat[key]) for key in flat if self.records(key, name, folder)}
            record = {"step": step, "steps": steps, "dev": scores, "settings": recipe, "extends": earlier_runs(place)}
            seen = frozenset(seen_before).union(*map(story_digests, stories))
            save_model(folder.model if name == "joint" else place / "model", spec, params, record, seen)

        hosts.on_lead(save)
        hosts.on_lead(trainer.tidy)

    # What a run and its models record.

    def records(self, key: str, stage: str, folder: RunFolder) -> bool:
        """Tells whether a key shaped this stage's model."""
        return not (
            may_change_on_resume(key) or key == "data.knowledge" or key.partition(".")[0] in {*STAGES} - {stage}
        )

    def seen_before(self, folder: RunFolder) -> frozenset[str]:
        """Returns the digests of the stories behind all that the joint model starts or learns from."""
        init = self.settings.joint.init
        return (load_seen(storage.locate(init)) if init else None) or frozenset()

    def fingerprints(self) -> dict[str, str]:
        """Fingerprints what each key's path holds, so that a run's inputs can be moved but not swapped."""
        stories = ((split, s.context, s.ending, s.events) for split in SPLITS for s in self.stories[split])
        return {"data.stories": fingerprint(stories)} | model_fingerprints("joint.init", self.settings.joint.init)

    def starting_points(self) -> dict[str, Callable[[], str]]:
        """Returns how to fingerprint the files that weights start from. They are large, so that waits until needed."""
        return {}

    def estimate(self, stage: str) -> TrainingWork | DecodingWork | str:
        """Returns the work of `joint` or of a stage before it, or else why the run has no such stage."""
        if stage != "joint":
            return f"{self.settings.model.family} has none"
        return TrainingWork(self.spec, self.spec.examples(self.trains_on("joint")))

    # Telling apart the runs of a sweep.

    @classmethod
    @abstractmethod
    def ignored_keys(cls, values: Mapping[str, Any], labelled: bool) -> list[str]:
        """Lists the starts of keys that a run with these values does not read. `labelled` stories come with events."""

    def effect_of(self, key: str) -> Any:
        """Returns a key's value in a form that is equal wherever the run would be the same."""
        return self.trains_on("joint") if key == "data.exclude_eval_stories" else self.settings.flat()[key]

    def shapes_preparation(self, key: str) -> bool:
        """Tells whether a key changes what `prepare` makes."""
        return False


def make_stage(spec: Family, settings: StageSettings, examples: Any, mesh: Mesh, seed: int) -> Stage:
    # Unless told otherwise, an accelerator takes its whole share at once, and a CPU only what keeps it busy.
    usual = spec.cpu_micro_batch(examples) if sharding.platform_of(mesh) == "cpu" else 0
    size = settings.batch_size
    packer = spec.packer(examples, size, mesh.size, settings.micro_batch_size or usual)
    batches = Batches(packer, batch_size=size, epochs=settings.epochs, seed=seed, max_steps=settings.max_steps)
    return Stage(spec, settings, batches, mesh)


def warn_of_idle_devices(name: str, stage: Stage) -> None:
    size, devices = stage.settings.batch_size, stage.mesh.size
    if size % devices:
        log.warning(
            f"{name}.batch_size is {size}, for {devices} devices: each step is padded and masked, so some idle. "
            f"Set it to a multiple of {devices}, or start from a machine's config: gpu_80gb, gpu_40gb or tpu."
        )


@functools.lru_cache(maxsize=1)  # a sweep asks at each point of its grid
def _without_held_out(source: StorySource) -> tuple[Story, ...]:
    """All of dev and test are held out, whatever their caps: the model may be tested on more of them later."""
    held_out, train = HeldOut([*source.split("dev"), *source.split("test")]), source.split("train")
    kept = tuple(story for story in train if not held_out.match(story))
    if train and not kept:
        raise UserError(
            f"Every training story of {source.name} is also a dev or test story, so none is left to train on. "
            "data.exclude_eval_stories=false trains on them, and the scores then show only what was learnt by heart."
        )
    if len(kept) < len(train):
        log.info("Training stories left out because they are also dev or test stories: %d.", len(train) - len(kept))
    return kept
