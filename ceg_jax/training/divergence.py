"""Telling from its losses that a stage has diverged, so that its weights are never saved as a model."""

import math
from collections.abc import Iterable

from ceg_jax.errors import UserError
from ceg_jax.training.history import Line

CHANCE = 11.0  # nats a token of a blind guess among 60,000 tokens; no loss near it is a sign of divergence
SPIKE = 10  # times the starting loss: a healthy run can pass through less, and recover
WORSE = 2  # times the starting loss: too much to end on


class DivergenceCheck:
    """Compares each line of the log with the first."""

    def __init__(self, stage: str, first: Line | None) -> None:
        """`first` is an earlier launch's, so that a run that continues is held to the same limit."""
        self._stage, self._first = stage, first

    def check_step(self, line: Line, origins: Iterable[str]) -> None:
        if not (math.isfinite(line["loss"]) and math.isfinite(line["gradient_norm"])):
            raise UserError(
                f"The {self._stage} loss or its gradient is not finite at step {line['step']}, on: "
                f"{'; '.join(origins)}. No checkpoint holds that step. Look at these stories, or lower "
                f"{self._stage}.learning_rate."
            )
        self._check(line, SPIKE, f"at step {line['step']}")

    def check_end(self, line: Line) -> None:
        self._check(line, WORSE, f"after the last step, {line['step']}")

    def _check(self, line: Line, factor: float, when: str) -> None:
        self._first = self._first or line
        # Weights may change from step to step, so the terms must have grown both with them and without.
        pairs = ((line["loss"], self._first["loss"]), (_unweighted(line), _unweighted(self._first)))
        if not math.isfinite(line["loss"]) or all(now > factor * max(first, CHANCE) for now, first in pairs):
            raise UserError(
                f"The {self._stage} model diverged: its loss began at {self._first['loss']:.3g} and is "
                f"{line['loss']:.3g} {when}. It is not saved. Lower {self._stage}.learning_rate."
            )


def _unweighted(line: Line) -> float:
    return sum(value or 0 for key, value in line.items() if key.endswith("_loss"))
