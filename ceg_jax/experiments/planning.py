"""A run's stages, each with what it would cost on a machine. Nothing is trained, and no weights are read."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from ceg_jax import sharding
from ceg_jax.data.examples import Text
from ceg_jax.data.records import Story
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.errors import UserError
from ceg_jax.experiments import workload
from ceg_jax.experiments.decoding_cost import Workload, decoding_cost
from ceg_jax.experiments.machine import MEMORY_FRACTION, Machine
from ceg_jax.experiments.programs import Cost, bytes_on_a_device
from ceg_jax.experiments.training_cost import state_of, training_cost
from ceg_jax.model.ceg import param_shapes
from ceg_jax.model.config import ModelConfig
from ceg_jax.model.saved import ModelSpec
from ceg_jax.pipeline import texts
from ceg_jax.pipeline.fitting import Setup
from ceg_jax.pipeline.generation import stories_at_once
from ceg_jax.pipeline.plan import make_plan
from ceg_jax.pipeline.settings import Settings
from ceg_jax.training.checkpoints import KEPT
from ceg_jax.training.fusion import planned_fusion
from ceg_jax.training.loop import has_dev_pass

log = logging.getLogger(__name__)

BATCHES_SAMPLED = 5
BYTES_AN_EVENT = 32  # typical, in a line of JSON
SPARE_MEMORY = 0.9  # a suggested batch aims at this share of the room, since memory is not quite linear in it


@dataclass(frozen=True)
class Stage:
    name: str
    cost: Cost
    disk_bytes: int  # at most
    advice: str  # empty if it fits


def plan_stages(settings: Settings, machine: Machine, wanted: Sequence[str]) -> Iterator[Stage]:
    """Those of the wanted stages that the run has."""
    planner = _Planner(settings, machine)
    if skipped := [name for name in wanted if name in planner.skipped]:
        reasons = " ".join(f"No {name} stage: {planner.skipped[name]}." for name in skipped)
        if len(skipped) == len(wanted):
            raise UserError(f"There is nothing to plan. {reasons}")
        log.info(reasons)
    for name in wanted:
        if name not in skipped:
            log.info("Compiling the %s stage's programs, which can take minutes.", name)
            key = f"{name}.micro_batch_size" if name in ("teacher", "joint") else "decode.batch_size"
            with sharding.explaining_out_of_memory(f"The {name} stage does not compile. Lower {key}."):
                cost, disk_bytes = getattr(planner, name)()
            yield Stage(name, cost, disk_bytes, advice(key, cost, machine, settings))


def advice(key: str, cost: Cost, machine: Machine, settings: Settings) -> str:
    """What to change if a stage does not fit. `key` is the setting that sizes its batch."""
    if cost.peak_bytes <= machine.usable_bytes:
        return ""
    room, training = machine.usable_bytes - cost.fixed_bytes, key != "decode.batch_size"
    stories = math.floor(SPARE_MEMORY * cost.stories_at_once * room / max(cost.peak_bytes - cost.fixed_bytes, 1))
    can_share = settings.mesh.fsdp < len(machine.devices)
    changes = {
        f"set {key}={stories}": stories >= 1,
        f"set {key}=1": stories < 1 < cost.stories_at_once and room > 0,
        "set model.remat=true": training and not settings.model.remat and room > 0,
        "set model.dtype=bfloat16": settings.model.dtype == "float32" and room > 0,
        "raise mesh.fsdp" + ("" if can_share else ", with more devices"): stories < 1,
        "choose a smaller model.pretrained": stories < 1,
        f"let JAX take more of the GPU with {MEMORY_FRACTION}": machine.devices[0].platform == "gpu",
    }
    return ", or ".join(change for change, helps in changes.items() if helps)


class _Planner:
    """A method for each stage, which returns its cost and its disk."""

    def __init__(self, settings: Settings, machine: Machine) -> None:
        self.settings, self.machine, self.mesh = settings, machine, machine.mesh(settings.mesh.fsdp)
        self.skipped: dict[str, str] = {}
        self.plan = make_plan(settings, needs_knowledge=False)
        if not self.plan.teacher:
            reason = "the stories come with events" if self.plan.joint.relations else "memory is none"
            self.skipped = dict.fromkeys(("teacher", "labelling"), reason)
        elif settings.teacher.model:
            self.skipped["teacher"] = "teacher.model is trained already"
        elif not self.plan.knowledge:
            self.skipped["teacher"] = "its cost depends on data.knowledge, which a run on these stories needs"

    def teacher(self) -> tuple[Cost, int]:
        spec = self.plan.teacher
        assert spec
        examples = texts.examples_of((Text.of_knowledge(row, spec.relations) for row in self.plan.knowledge), spec)
        setup = Setup.of(spec.config, self.settings, examples, self.mesh)
        return self._training(setup), _training_disk(setup, dev_passes=0)

    def labelling(self) -> tuple[Cost, int]:
        spec, decode, splits = self.plan.teacher, self.settings.decode, list(self.plan.stories.values())
        assert spec
        greedy = DecodeOptions(max_new_tokens=decode.max_new_tokens, batch_size=decode.batch_size)
        cost = self._decoding(spec, greedy, splits, texts.for_labelling)
        return cost, _text_bytes(list(itertools.chain(*splits)), spec)

    def joint(self) -> tuple[Cost, int]:
        tokens = self._joint.batches.packer.examples.events.values.nbytes
        return self._training(self._joint), _training_disk(self._joint, self._dev_passes) + tokens

    def decoding(self) -> tuple[Cost, int]:
        dev, test, spec = self.plan.stories["dev"], self.plan.stories["test"], self.plan.joint
        cost = self._decoding(spec, self.settings.decode, [test, *[dev] * self._dev_passes], texts.for_generation)
        waiting = bytes_on_a_device(state_of(self._joint)) if self._dev_passes else 0  # training's state stays put
        cost = dataclasses.replace(cost, peak_bytes=cost.peak_bytes + waiting, fixed_bytes=cost.fixed_bytes + waiting)
        return cost, _text_bytes(test, spec)

    @functools.cached_property
    def _joint(self) -> Setup:
        spec, stories = self.plan.joint, self.plan.stories["train"]
        if self.plan.teacher:
            examples = texts.examples_of((Text.of_story(story, spec.relations) for story in stories), spec)
            room = spec.config.bart.max_position_embeddings - examples.prompt_lengths
            most = np.minimum(room, self.settings.decode.max_new_tokens + 1)
            examples = workload.with_events(examples, workload.typical_lengths(workload.EVENT_LENGTH, len(room), most))
        else:
            examples = texts.examples_of(texts.for_training(stories, spec), spec)
        return Setup.of(spec.config, self.settings, examples, self.mesh)

    @functools.cached_property
    def _dev_passes(self) -> int:
        batches, evals = self._joint.batches, self.settings.joint.evals_per_epoch if self.plan.stories["dev"] else 0
        return sum(has_dev_pass(step, batches, evals) for step in range(1, batches.steps + 1))

    def _training(self, setup: Setup) -> Cost:
        rates = self.machine.rates
        return self._fusing(
            setup.config, lambda config: training_cost(dataclasses.replace(setup, config=config), rates)
        )

    def _fusing(self, plain: ModelConfig, cost: Callable[[ModelConfig], Cost]) -> Cost:
        """With the fused kernels, unless they do not compile for this GPU: a run would then turn them off too."""
        config = planned_fusion(plain, self.mesh)
        if config.compute.fused:
            try:
                return cost(config)
            except jax.errors.JaxRuntimeError as error:
                log.warning("The fused kernels do not compile, so the plan is without them: %s", str(error)[:300])
        return cost(plain)

    def _decoding(
        self,
        spec: ModelSpec,
        options: DecodeOptions,
        passes: Sequence[Sequence[Story]],
        as_text: Callable[[Story, ModelSpec], Text],
    ) -> Cost:
        """Scaled from a few batches of the longest pass, and the one with its longest sentence."""
        stories, mesh, hosts = max(passes, key=len), self.machine.mesh_of_a_host(), self.machine.hosts
        size = stories_at_once(options, mesh, len(stories), hosts)
        longest = max(range(len(stories)), key=lambda index: max(map(len, stories[index].context)))
        starts = [*range(0, len(stories) - size + 1, size)[:BATCHES_SAMPLED], longest - longest % size]
        batches = [
            texts.examples_of((as_text(story, spec) for story in stories[start : start + size]), spec)
            for start in dict.fromkeys(min(start, len(stories) - size) for start in starts)
        ]
        sample = [Workload.typical(prompts, options) for prompts in batches]
        cost = self._fusing(
            spec.config, lambda config: decoding_cost(config, options, mesh, sample, self.machine.rates)
        )
        full_batches = sum(map(len, passes)) / size
        return dataclasses.replace(
            cost,
            steps=sum(math.ceil(len(stories) / (size * hosts)) for stories in passes),
            flop=cost.flop * full_batches,
            least_seconds=cost.least_seconds * full_batches / hosts,
        )


def _training_disk(setup: Setup, dev_passes: int) -> int:
    """A checkpoint is the weights and Adam's two moments, and one is written before the oldest goes. The best weights
    so far are kept for each checkpoint."""
    weights = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(param_shapes(setup.config)))
    checkpoints = min(KEPT + 1, setup.batches.steps)
    return weights * (3 * checkpoints + min(dev_passes, checkpoints) + 1)


def _text_bytes(stories: Sequence[Story], spec: ModelSpec) -> int:
    events = sum(len(story.context) for story in stories) * len(spec.relations)
    return events * BYTES_AN_EVENT + sum(
        len(text) for story in stories for text in (*story.context, story.ending or "")
    )
