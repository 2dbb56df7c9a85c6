"""The training loop: steps, logs, dev passes and checkpoints. It continues from wherever it stopped."""

import functools
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from ceg_jax import storage
from ceg_jax.batching.batches import Batches
from ceg_jax.devices import hosts, runtime, sharding
from ceg_jax.interrupts import Stopped, stop_requested
from ceg_jax.progress import progress
from ceg_jax.storage import Place
from ceg_jax.storage.mirror import Mirror
from ceg_jax.storage.tensors import Params
from ceg_jax.training.best import BestWeights
from ceg_jax.training.checkpoints import Checkpoints
from ceg_jax.training.divergence import DivergenceCheck
from ceg_jax.training.history import History, Line
from ceg_jax.training.input import placed_batches
from ceg_jax.training.step import Outcome, Stage

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 15 * 60  # at most, whatever `checkpoint_every` says


class DevResult(NamedTuple):
    scores: dict[str, float]
    texts: list[str]  # a few of the model's outputs, for TensorBoard


class DevPass(NamedTuple):
    evaluate: Callable[[Params], DevResult]
    per_epoch: int
    select_by: str


def has_dev_pass(step: int, batches: Batches, evals_per_epoch: int) -> bool:
    if not evals_per_epoch or not step:
        return False
    now, before = (n * evals_per_epoch // batches.steps_per_epoch for n in (step, step - 1))
    return now > before or step == batches.steps


@dataclass(frozen=True)
class _Launched:
    step: int
    outcome: Outcome
    ideal_seconds: float
    input_wait: float


class Trained(NamedTuple):
    params: Params  # on the host
    step: int
    dev: dict[str, float] | None


def _runs_ahead() -> bool:
    """An accelerator would idle while the host reads a step's loss, so there the next step is queued first."""
    return jax.default_backend() != "cpu"


def _line(step: int, outcome: Outcome) -> Line:
    return {
        "step": step,
        "loss": float(outcome.loss),
        **{f"{name}_loss": float(mean) for name, mean in outcome.terms.items()},
        "learning_rate": float(outcome.learning_rate),
        "gradient_norm": float(outcome.gradient_norm),
    }


@dataclass
class Trainer:
    stage: Stage
    folder: Place
    origin: Callable[[int], str]  # names an example in messages
    ideal_seconds: Callable[[Any], float]  # what a batch would take at the devices' matmul ceiling
    dev: DevPass | None = None
    keeps_checkpoint: bool = True  # of the last step, from which the training can be extended
    profile_steps: range = range(0)

    def train(self, initial_params: Callable[[], Params]) -> Trained:
        """Returns the weights with the best dev score, or the last ones if there is no dev pass."""
        with ExitStack() as stack:
            self._open(initial_params, stack)
            self._evaluate(self.saved_step)  # it may have stopped in the middle of a dev pass
            self._run_steps()
            self.checkpoints.wait()
            return self._result()

    def tidy(self) -> None:
        """Once the model is saved, at most the last checkpoint is worth its disk."""
        if self.keeps_checkpoint:
            self.checkpoints.prune(kept=1)
        else:
            storage.remove(self.folder / "checkpoints")
        storage.remove(self.folder / "best")

    def _open(self, initial_params: Callable[[], Params], stack: ExitStack) -> None:
        self.batches, name = self.stage.batches, self.folder.name
        self.checkpoints = Checkpoints(self.folder / "checkpoints")
        stack.callback(self.checkpoints.close)
        self.best = BestWeights(self.folder / "best", f"dev_{self.dev and self.dev.select_by}")
        restored = self.checkpoints.restore(self.stage.abstract_state())
        self.state = restored or self.stage.initial_state(initial_params())
        self.saved_step = int(self.state.step)
        if restored:
            log.info("Continuing the %s model from step %d.", name, self.saved_step)

        self.history: History | None = None  # on the lead host alone

        def open_history() -> tuple[list[Line], Line | None]:
            candidates = functools.partial(self.best.candidates, until=self.saved_step)
            self.history = History(self.folder, self.saved_step, self.best.lines(), candidates)
            stack.callback(self.history.close)
            return self.history.earlier_dev_lines, self.history.first_step

        self.dev_lines, first_step = hosts.on_lead(open_history)
        self.divergence = DivergenceCheck(name, first_step)
        self.advance = stack.enter_context(progress(name, self.batches.steps, "steps", self.saved_step))
        self.profiler = stack.enter_context(ExitStack())
        self.clock = self.saved_at = time.perf_counter()
        self.asked_to_stop = self.asked_to_save = False
        self.ceiling_factor = 1.0

    def _run_steps(self) -> None:
        steps = range(self.saved_step + 1, self.batches.steps + 1)
        batches, waiting = placed_batches(self.batches, steps, self.stage.mesh, self.ideal_seconds), None
        self.clock = time.perf_counter()
        for step in steps:
            if self.profile_steps and step == self.profile_steps[0]:
                traces = self.profiler.enter_context(Mirror(self.folder))
                self.profiler.enter_context(jax.profiler.trace(traces.local))
            asked_at = time.perf_counter()
            batch, ideal_seconds = next(batches)
            input_wait = time.perf_counter() - asked_at
            # A failed save asks for another, which tells every host of the failure.
            is_due = time.perf_counter() - self.saved_at > SECONDS_BETWEEN_CHECKPOINTS or self.checkpoints.has_failed
            self.state, outcome = self.stage.update(self.state, batch, self.stage.requests(stop_requested(), is_due))
            if waiting:
                self._record(waiting)
            waiting = _Launched(step, outcome, ideal_seconds, input_wait)
            if not _runs_ahead() or self._pauses_at(step):
                self._record(waiting)
                waiting = None
                self._pause(step)

    def _result(self) -> Trained:
        best, steps = self.best.step(self.dev_lines), self.batches.steps
        last = sharding.copy_to_host(self.state.params) if best is None else {}
        # A loss shows the update before it, so the last update takes one more step, whose state is thrown away.
        [(batch, _)] = placed_batches(self.batches, range(steps, steps + 1), self.stage.mesh, self.ideal_seconds)
        outcome = self.stage.update(self.state, batch)[1]
        del self.state
        self.divergence.check_end(_line(steps, outcome))
        if best is None or not self.dev:
            return Trained(last, steps, None)
        log.info("The best dev %s was at step %d.", self.dev.select_by.replace("bleu_", "BLEU-"), best)
        line = next(line for line in self.dev_lines if line["step"] == best)
        scores = {key.removeprefix("dev_"): score for key, score in line.items() if key != "step"}
        return Trained(self.best.load(best), best, scores)

    def _record(self, launched: _Launched) -> None:
        outcome, stories = jax.device_get(launched.outcome), self.batches.stories(launched.step)
        line = _line(launched.step, outcome)
        self.divergence.check_step(line, map(self.origin, stories))
        seconds = time.perf_counter() - self.clock
        self.clock += seconds
        # One host can act on its own signal at once; several must wait until a step has told them all.
        self.asked_to_stop |= bool(outcome.requests[0]) or (jax.process_count() == 1 and stop_requested())
        self.asked_to_save |= bool(outcome.requests[1])
        # A step that beats the measured ceiling is the better measure of what the devices can do.
        self.ceiling_factor = max(self.ceiling_factor, launched.ideal_seconds / seconds)
        line |= {
            "seconds": seconds,
            "stories": len(stories),
            "stories_per_second": len(stories) / seconds,
            "utilisation": launched.ideal_seconds / seconds / self.ceiling_factor,
            "input_wait_seconds": launched.input_wait,
        }
        if self.history:
            self.history.add(line)
        self.advance(
            1,
            f"loss {outcome.loss:.3f}, {line['stories_per_second']:.3g} stories/s, "
            f"{line['utilisation']:.0%} utilisation, {launched.input_wait / seconds:.0%} waiting for input",
        )

    def _evaluates_at(self, step: int) -> bool:
        return self.dev is not None and has_dev_pass(step, self.batches, self.dev.per_epoch)

    def _saves_at(self, step: int) -> bool:
        last = self.batches.steps
        scheduled = (
            self.keeps_checkpoint if step == last else step % (self.stage.settings.checkpoint_every or last) == 0
        )
        return scheduled or self.asked_to_stop or self.asked_to_save

    def _pauses_at(self, step: int) -> bool:
        ends = step in (self.batches.steps, self.profile_steps.stop - 1)
        return ends or self._saves_at(step) or self._evaluates_at(step)

    def _pause(self, step: int) -> None:
        if step + 1 == self.profile_steps.stop:
            self.profiler.close()
        if self._saves_at(step):
            self._save(step, in_background=not self.asked_to_stop)
        if self.asked_to_stop:
            raise Stopped
        try:
            self._evaluate(step)
        except Stopped:
            self._save(step)
            raise
        runtime.release_freed_memory()
        self.clock = time.perf_counter()

    def _save(self, step: int, *, in_background: bool = False) -> None:
        if step == self.saved_step:
            self.checkpoints.wait()
            return
        hosts.on_lead(lambda: self.history.sync() if self.history else None)
        self.checkpoints.save(step, self.state, in_background=in_background)
        runtime.release_freed_memory()
        self.saved_step, self.saved_at, self.asked_to_save = step, time.perf_counter(), False

    def _evaluate(self, step: int) -> None:
        done = bool(self.dev_lines) and self.dev_lines[-1]["step"] == step
        if not self.dev or not self._evaluates_at(step) or done:
            return
        scores, texts = self.dev.evaluate(self.state.params)
        line = {"step": step} | {f"dev_{key}": value for key, value in scores.items()}
        self.dev_lines.append(line)
        bleu = self.dev.select_by.replace("loss", "bleu_1")
        loss = f", with a loss of {scores['loss']:.3f}" if "loss" in scores else ""
        log.info("Dev BLEU-%s at step %d: %.2f%s", bleu[-1], step, scores[bleu], loss)
        is_best, so_far, saved = self.best.step(self.dev_lines) == step, list(self.dev_lines), self.saved_step
        params = sharding.copy_to_host(self.state.params) if is_best else None

        def keep_best() -> None:
            if params is not None:
                self.best.save(line, params)
            self.best.prune(so_far, [*self.checkpoints.steps(), saved])

        def write() -> None:
            assert self.history
            self.checkpoints.write_next(keep_best)
            self.history.add_texts(step, texts)
            self.history.add(line)
            self.history.sync()

        hosts.on_lead(write)
