"""Keeping the weights with the best dev score."""

import logging
import math
from collections.abc import Iterable, Sequence

from ceg_jax import storage
from ceg_jax.nn.tensors import Params, read_weights, write_weights
from ceg_jax.storage import Place
from ceg_jax.training.history import Line

log = logging.getLogger(__name__)


class BestWeights:
    def __init__(self, folder: Place, criterion: str) -> None:
        self._folder, self._criterion = folder, criterion
        self._sign = -1 if criterion == "dev_loss" else 1

    def step(self, dev_lines: Sequence[Line], until: float = float("inf")) -> int | None:
        """The last of the best, up to a step."""
        lines = [line for line in dev_lines if line["step"] <= until]
        return max(reversed(lines), key=lambda line: self._sign * line[self._criterion])["step"] if lines else None

    def save(self, step: int, params: Params) -> None:
        write_weights(self._path(step), params)

    def load(self, step: int) -> Params:
        return read_weights(self._path(step))

    def candidates(self, dev_lines: Sequence[Line]) -> list[Line]:
        """The earlier dev passes that may still win: all of them, unless the best one's weights are gone."""
        best = self.step(dev_lines)
        if best is None or storage.exists(self._path(best)):
            return list(dev_lines)
        kept = [line for line in dev_lines if storage.exists(self._path(line["step"]))]
        [score] = {line[self._criterion] for line in dev_lines if line["step"] == best}
        if score in (line[self._criterion] for line in kept):
            # Format version 1 kept only the first of a tie.
            return [line if line in kept else line | {self._criterion: -self._sign * math.inf} for line in dev_lines]
        log.warning("%s is missing, so the best model is chosen among the others.", self._path(best))
        return kept

    def prune(self, dev_lines: Sequence[Line], checkpoints: Iterable[int]) -> None:
        """Keeps today's best, and the best as of each checkpoint that the run may go back to."""
        needed = [self.step(dev_lines), *(self.step(dev_lines, until) for until in checkpoints)]
        for name in set(storage.names(self._folder)) - {self._path(step).name for step in needed if step is not None}:
            storage.remove(self._folder / name)

    def _path(self, step: int) -> Place:
        return self._folder / f"{step}.safetensors"
