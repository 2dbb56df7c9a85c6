"""Telling from its losses that a stage has diverged, so that its weights are never saved as a model."""

import math
from collections.abc import Iterable

from ceg_jax.errors import UserError

CHANCE = 11.0  # nats a token of a blind guess among 60,000 tokens; no loss near it is a sign of divergence
SPIKE = 10  # times the starting loss: a healthy run can pass through less, and recover
WORSE = 2  # times the starting loss: too much to end on


class Watch:
    def __init__(self, stage: str, first_loss: float | None) -> None:
        """`first_loss` is an earlier launch's, so that a run that continues is held to the same limit."""
        self._stage, self._first = stage, first_loss

    def check_step(self, step: int, loss: float, gradient_norm: float, origins: Iterable[str]) -> None:
        if not (math.isfinite(loss) and math.isfinite(gradient_norm)):
            raise UserError(
                f"The {self._stage} loss or its gradient is not finite at step {step}, on: {'; '.join(origins)}. "
                f"No checkpoint holds that step. Look at these stories, or lower {self._stage}.learning_rate."
            )
        self._check(loss, SPIKE, f"at step {step}")

    def check_end(self, step: int, loss: float) -> None:
        self._check(loss, WORSE, f"after the last step, {step}")

    def _check(self, loss: float, factor: float, when: str) -> None:
        if self._first is None:
            self._first = loss
        if not math.isfinite(loss) or loss > factor * max(self._first, CHANCE):
            raise UserError(
                f"The {self._stage} model diverged: its loss began at {self._first:.3g} and is {loss:.3g} {when}. "
                f"It is not saved. Lower {self._stage}.learning_rate."
            )
