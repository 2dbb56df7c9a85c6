"""A run's stages, each with what it would cost on a machine. Nothing is trained, and no weights are read."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from ceg_jax import sharding
from ceg_jax.data.records import Story
from ceg_jax.decoding.devices import Devices
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.errors import UserError
from ceg_jax.experiments.decoding_cost import decoding_cost
from ceg_jax.experiments.machine import MEMORY_FRACTION, Machine
from ceg_jax.experiments.programs import Cost, bytes_on_a_device
from ceg_jax.experiments.training_cost import state_of, training_cost
from ceg_jax.families.base import Decoding, Family, Plan, Training
from ceg_jax.families.fitting import Setup
from ceg_jax.families.generation import stories_at_once
from ceg_jax.pipeline.plan import make_plan
from ceg_jax.settings import Settings
from ceg_jax.training.checkpoints import KEPT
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
    planner = _Planner(make_plan(settings, estimate=True), machine)
    skipped = {name: reason for name in wanted if isinstance(reason := planner.work(name), str)}
    if skipped:
        reasons = " ".join(f"No {name} stage: {reason}." for name, reason in skipped.items())
        if len(skipped) == len(wanted):
            raise UserError(f"There is nothing to plan. {reasons}")
        log.info(reasons)
    for name in wanted:
        if name not in skipped:
            log.info("Compiling the %s stage's programs, which can take minutes.", name)
            key = f"{name}.micro_batch_size" if isinstance(planner.work(name), Training) else "decode.batch_size"
            with sharding.explaining_out_of_memory(f"The {name} stage does not compile. Lower {key}."):
                cost, disk_bytes = planner.cost(name)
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
        "choose a smaller model": stories < 1,
        f"let JAX take more of the GPU with {MEMORY_FRACTION}": machine.devices[0].platform == "gpu",
    }
    return ", or ".join(change for change, helps in changes.items() if helps)


class _Planner:
    def __init__(self, plan: Plan, machine: Machine) -> None:
        self.plan, self.machine, self.mesh = plan, machine, machine.mesh(plan.settings.mesh.fsdp)
        self.work: Callable[[str], Any] = functools.cache(self._work)
        self._setup = functools.cache(self._new_setup)

    def cost(self, name: str) -> tuple[Cost, int]:
        """With the stage's disk."""
        work = self.work(name)
        if isinstance(work, Training):
            setup, rates = self._setup(name), self.machine.rates
            cost = self._fusing(work.spec, lambda spec: training_cost(dataclasses.replace(setup, spec=spec), rates))
            return cost, _training_disk(setup, self._dev_passes if name == "joint" else 0) + work.cache_bytes
        cost = self._decoding(work.spec, work.options, work.passes)
        if name != "decoding":
            return cost, _text_bytes(list(itertools.chain(*work.passes)), work.spec)
        waiting = bytes_on_a_device(state_of(self._setup("joint"))) if self._dev_passes else 0  # training's stays put
        cost = dataclasses.replace(cost, peak_bytes=cost.peak_bytes + waiting, fixed_bytes=cost.fixed_bytes + waiting)
        return cost, _text_bytes(self.plan.stories["test"], work.spec)

    def _work(self, name: str) -> Training | Decoding | str:
        if name != "decoding":
            return self.plan.estimate(name)
        passes = [self.plan.stories["test"], *[self.plan.stories["dev"]] * self._dev_passes]
        return Decoding(self.plan.joint, self.plan.settings.decode, passes)

    def _new_setup(self, name: str) -> Setup:
        work = self.work(name)
        return Setup.of(work.spec, work.stage, work.examples, self.mesh, self.plan.settings.seed)

    @functools.cached_property
    def _dev_passes(self) -> int:
        batches = self._setup("joint").batches
        evals = self.plan.settings.joint.evals_per_epoch if self.plan.stories["dev"] else 0
        return sum(has_dev_pass(step, batches, evals) for step in range(1, batches.steps + 1))

    def _fusing(self, plain: Family, cost: Callable[[Family], Cost]) -> Cost:
        """With the fused kernels, unless they do not compile for this GPU: a run would then turn them off too."""
        spec = plain.fused(self.mesh, trial=False)
        if spec.compute.fused:
            try:
                return cost(spec)
            except jax.errors.JaxRuntimeError as error:
                log.warning("The fused kernels do not compile, so the plan is without them: %s", str(error)[:300])
        return cost(plain)

    def _decoding(self, plain: Family, options: DecodeOptions, passes: Sequence[Sequence[Story]]) -> Cost:
        """Scaled from a few batches of the longest pass, and the one with its longest sentence."""
        stories, mesh, hosts = max(passes, key=len), self.machine.mesh_of_a_host(), self.machine.hosts
        size = stories_at_once(plain, options, mesh, len(stories), hosts)
        longest = max(range(len(stories)), key=lambda index: max(map(len, stories[index].context)))
        starts = [*range(0, len(stories) - size + 1, size)[:BATCHES_SAMPLED], longest - longest % size]
        starts = list(dict.fromkeys(min(start, len(stories) - size) for start in starts))

        def rehearse(spec: Family, start: int, devices: Devices) -> float:
            return spec.writer(devices, options, size).rehearse(stories[start : start + size])

        def of_sample(spec: Family) -> Cost:
            batches = [functools.partial(rehearse, spec, start) for start in starts]
            return decoding_cost(spec, mesh, size, batches, self.machine.rates)

        cost = self._fusing(plain, of_sample)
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
    weights = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(setup.spec.param_shapes()))
    checkpoints = min(KEPT + 1, setup.batches.steps)
    return weights * (3 * checkpoints + min(dev_passes, checkpoints) + 1)


def _text_bytes(stories: Sequence[Story], spec: Family) -> int:
    events = sum(len(story.context) for story in stories) * len(spec.relations)
    return events * BYTES_AN_EVENT + sum(
        len(text) for story in stories for text in (*story.context, story.ending or "")
    )
