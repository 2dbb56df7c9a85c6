"""A run's stages, each with what it would cost on a machine. Nothing is trained, and no weights are read."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from ceg_jax.data.records import Story
from ceg_jax.decoding.writer import Devices
from ceg_jax.devices import sharding
from ceg_jax.errors import UserError
from ceg_jax.family.base import Family
from ceg_jax.family.generation import stories_at_once
from ceg_jax.family.run import DecodingWork, Run, TrainingWork, make_stage, warn_of_idle_devices
from ceg_jax.hardware.costs import Cost, bytes_on_a_device, decoding_cost, training_cost
from ceg_jax.hardware.machine import MEMORY_FRACTION, Machine
from ceg_jax.hardware.waiting import decoding_wait, training_wait
from ceg_jax.settings import DecodeOptions, Settings
from ceg_jax.training.checkpoints import KEPT
from ceg_jax.training.loop import has_dev_pass
from ceg_jax.training.step import Stage

log = logging.getLogger(__name__)

BATCHES_SAMPLED = 5
BYTES_AN_EVENT = 32  # typical, in a line of JSON
SPARE_MEMORY = 0.9  # a suggested batch aims at this share of the room, since memory is not quite linear in it


@dataclass(frozen=True)
class StagePlan:
    name: str
    cost: Cost
    disk_bytes: int  # at most
    waiting_seconds: float  # for the host
    advice: str  # empty if it fits


@dataclass(frozen=True)
class Memo:
    """What one run's plans at several sizes have in common."""

    work: dict[str, Any] = field(default_factory=dict)  # by stage
    plans: dict[tuple[str, int, int], StagePlan] = field(default_factory=dict)  # by stage, devices and batch size


def plan_stages(run: Run, machine: Machine, wanted: Sequence[str], memo: Memo) -> Iterator[StagePlan]:
    """Yields those of the wanted stages that the run has."""
    planner = _Planner(run, machine, memo.work)
    skipped = {name: reason for name in wanted if isinstance(reason := planner.work(name), str)}
    if skipped:
        reasons = " ".join(f"No {name} stage: {reason}." for name, reason in skipped.items())
        if len(skipped) == len(wanted):
            raise UserError(f"There is nothing to plan. {reasons}")
        log.info(reasons)
    for name in wanted:
        if name in skipped:
            continue
        size = name, machine.count, run.settings.joint.batch_size
        if size not in memo.plans:
            log.info("%s the %s stage's programs.", "Compiling" if machine.devices else "Tracing", name)
            key = f"{name}.micro_batch_size" if isinstance(planner.work(name), TrainingWork) else "decode.batch_size"
            with sharding.explaining_out_of_memory(f"The {name} stage does not compile. Lower {key}."):
                cost, disk_bytes, waiting = planner.cost(name)
            memo.plans[size] = StagePlan(name, cost, disk_bytes, waiting, advice(key, cost, machine, run.settings))
        yield memo.plans[size]


def advice(key: str, cost: Cost, machine: Machine, settings: Settings) -> str:
    """Returns what to change if a stage does not fit. `key` is the setting that sizes its batch."""
    if cost.peak_bytes <= machine.usable_bytes:
        return ""
    room, training = machine.usable_bytes - cost.fixed_bytes, key != "decode.batch_size"
    stories = math.floor(SPARE_MEMORY * cost.stories_at_once * room / max(cost.peak_bytes - cost.fixed_bytes, 1))
    can_share = settings.mesh.fsdp < machine.count
    changes = {
        f"set {key}={stories}": stories >= 1,
        f"set {key}=1": stories < 1 < cost.stories_at_once and room > 0,
        "set model.remat=true": training and not settings.model.remat and room > 0,
        "set model.dtype=bfloat16": settings.model.dtype == "float32" and room > 0,
        "raise mesh.fsdp" + ("" if can_share else ", with more devices"): stories < 1,
        "choose a smaller model": stories < 1,
        f"let JAX take more of the GPU with {MEMORY_FRACTION}": sharding.platform_of(machine.mesh()) in ("gpu", "cuda"),
    }
    return ", or ".join(change for change, helps in changes.items() if helps)


class _Planner:
    def __init__(self, run: Run, machine: Machine, work: dict[str, Any]) -> None:
        self.run, self.machine, self.mesh = run, machine, machine.mesh(run.settings.mesh.fsdp)
        self._work, self._stage = work, functools.cache(self._new_stage)

    def cost(self, name: str) -> tuple[Cost, int, float]:
        """Also returns the stage's bytes of disk, and the seconds that its devices wait."""
        work = self.work(name)
        if isinstance(work, TrainingWork):
            warn_of_idle_devices(name, stage := self._stage(name))
            cost = self._fusing(
                work.spec, lambda spec: training_cost(dataclasses.replace(stage, model=spec), spec.flops, self.machine)
            )
            passes = self._dev_passes if name == "joint" else 0
            return (
                cost,
                _training_disk(stage, passes) + work.cache_bytes,
                training_wait(stage, cost.least_seconds, passes),
            )
        cost, stories = self._decoding(work.spec, work.options, work.passes), list(itertools.chain(*work.passes))
        wait = decoding_wait(stories, len(work.spec.relations), with_endings=name == "decoding")
        if name != "decoding":
            return cost, _text_bytes(stories, work.spec), wait
        # During a dev pass, the state of training stays where it is.
        held = bytes_on_a_device(self._stage("joint").abstract_state()) if self._dev_passes else 0
        cost = dataclasses.replace(cost, peak_bytes=cost.peak_bytes + held, fixed_bytes=cost.fixed_bytes + held)
        return cost, _text_bytes(self.run.stories["test"], work.spec), wait

    def work(self, name: str) -> Any:
        if name == "decoding":
            passes = [self.run.stories["test"], *[self.run.stories["dev"]] * self._dev_passes]
            return DecodingWork(self.run.spec, self.run.settings.decode, passes)
        if name not in self._work:
            self._work[name] = self.run.estimate(name)
        return self._work[name]

    def _new_stage(self, name: str) -> Stage:
        work = self.work(name)
        return make_stage(work.spec, getattr(self.run.settings, name), work.examples, self.mesh, self.run.settings.seed)

    @functools.cached_property
    def _dev_passes(self) -> int:
        batches = self._stage("joint").batches
        evals = self.run.settings.joint.evals_per_epoch if self.run.stories["dev"] else 0
        return sum(has_dev_pass(step, batches, evals) for step in range(1, batches.steps + 1))

    def _fusing(self, plain: Family, cost: Callable[[Family], Cost]) -> Cost:
        """Uses the fused kernels, unless they do not compile for this GPU: a run would then turn them off too."""
        spec = plain.fused(self.mesh, trial=False)
        if spec.compute.fused:
            try:
                return cost(spec)
            except jax.errors.JaxRuntimeError as error:
                log.warning("The fused kernels do not compile, so the plan is without them: %s", str(error)[:300])
        return cost(plain)

    def _decoding(self, plain: Family, options: DecodeOptions, passes: Sequence[Sequence[Story]]) -> Cost:
        """Scales up from a few batches of the longest pass, and the one with its longest sentence."""
        stories, mesh, host_count = max(passes, key=len), self.machine.mesh(of_one_host=True), self.machine.hosts
        size = stories_at_once(plain, options, mesh, len(stories), host_count)
        longest = max(range(len(stories)), key=lambda index: max(map(len, stories[index].context)))
        starts = [*range(0, len(stories) - size + 1, size)[:BATCHES_SAMPLED], longest - longest % size]
        starts = list(dict.fromkeys(min(start, len(stories) - size) for start in starts))

        def dry_run(spec: Family, start: int, devices: Devices) -> float:
            return spec.writer(devices, options, size).dry_run(stories[start : start + size])

        def of_sample(spec: Family) -> Cost:
            batches = [functools.partial(dry_run, spec, start) for start in starts]
            return decoding_cost(spec, mesh, size, batches, self.machine)

        cost = self._fusing(plain, of_sample)
        full_batches = sum(map(len, passes)) / size
        return dataclasses.replace(
            cost,
            steps=sum(math.ceil(len(stories) / (size * host_count)) for stories in passes),
            flop=cost.flop * full_batches,
            least_seconds=cost.least_seconds * full_batches / host_count,
        )


def _training_disk(stage: Stage, dev_passes: int) -> int:
    """A checkpoint is the weights and Adam's two moments, and one is written before the oldest goes. The best weights
    so far are kept for each checkpoint."""
    weights = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(stage.model.param_shapes()))
    checkpoints = min(KEPT + 1, stage.batches.steps)
    return weights * (3 * checkpoints + min(dev_passes, checkpoints) + 1)


def _text_bytes(stories: Sequence[Story], spec: Family) -> int:
    events = sum(len(story.context) for story in stories) * len(spec.relations)
    return events * BYTES_AN_EVENT + sum(
        len(text) for story in stories for text in (*story.context, story.ending or "")
    )
