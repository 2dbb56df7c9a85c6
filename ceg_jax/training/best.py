"""Keeping the weights with the best dev score."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from ceg_jax.model.ceg import Params
from ceg_jax.model.saved import read_weights, write_weights
from ceg_jax.training.history import Line

log = logging.getLogger(__name__)

CRITERION = "dev_bleu_1"


def best_step(dev_lines: Sequence[Line], until: float = float("inf")) -> int | None:
    """The first of the best, up to a step."""
    lines = [line for line in dev_lines if line["step"] <= until]
    return max(lines, key=lambda line: line[CRITERION])["step"] if lines else None


class BestWeights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, step: int, params: Params) -> None:
        self._folder.mkdir(exist_ok=True)
        write_weights(self._folder / "draft", params)
        (self._folder / "draft").replace(self._path(step))

    def load(self, step: int) -> Params:
        return read_weights(self._path(step))

    def candidates(self, dev_lines: Sequence[Line]) -> list[Line]:
        """The earlier dev passes that may still win: all of them, unless the best one's weights are gone."""
        best = best_step(dev_lines)
        if best is None or self._path(best).exists():
            return list(dev_lines)
        log.warning("%s is missing, so the best model is chosen among the others.", self._path(best))
        return [line for line in dev_lines if self._path(line["step"]).exists()]

    def prune(self, dev_lines: Sequence[Line], checkpoints: Iterable[int]) -> None:
        """Keeps today's best, and the best as of each checkpoint that the run may go back to."""
        needed = [best_step(dev_lines), *(best_step(dev_lines, until) for until in checkpoints)]
        for path in set(self._folder.glob("*")) - {self._path(step) for step in needed if step is not None}:
            path.unlink()

    def _path(self, step: int) -> Path:
        return self._folder / f"{step}.safetensors"
