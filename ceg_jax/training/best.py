"""Keeping the weights with the best dev score."""

import math
from collections.abc import Iterable, Sequence

from ceg_jax import storage
from ceg_jax.errors import UserError
from ceg_jax.storage import Place
from ceg_jax.storage.tensors import Params, read_weights, write_weights
from ceg_jax.training.history import LOG, Line


class BestWeights:
    """Each step's dev line lies beside its weights, so the choice does not depend on the log."""

    def __init__(self, folder: Place, criterion: str) -> None:
        self._folder, self._criterion = folder, criterion
        self._sign = -1 if criterion == "dev_loss" else 1

    def step(self, dev_lines: Sequence[Line], until: float = float("inf")) -> int | None:
        """Returns the last of the best, up to a step."""
        lines = [line for line in dev_lines if line["step"] <= until]
        return max(reversed(lines), key=lambda line: self._sign * line[self._criterion])["step"] if lines else None

    def save(self, line: Line, params: Params) -> None:
        write_weights(self._path(line["step"]), params)
        storage.write_json(self._path(line["step"]).with_suffix(".json"), line)

    def lines(self) -> list[Line]:
        return [storage.read_json(self._folder / f"{step}.json") for step in self._stored("json")]

    def load(self, step: int) -> Params:
        return read_weights(self._path(step))

    def candidates(self, dev_lines: Sequence[Line], until: int) -> list[Line]:
        """Returns the dev passes up to a step, for a run that continues there.

        It is refused if the best may be lost.
        """
        kept, best = self._stored("safetensors"), self.step(dev_lines)
        advice = f"or remove {self._folder.parent} to train that stage afresh."
        if unscored := {step for step in kept if step < until} - {line["step"] for line in dev_lines}:
            raise UserError(
                f"The log has lost the dev score of {self._path(max(unscored))}, which may be the best model. "
                f"Put {self._folder.parent / LOG} back, {advice}"
            )
        if best is None or best in kept:
            return list(dev_lines)
        # Format version 1 kept only the first of a tie, and no line beside it.
        scores = {line["step"]: line[self._criterion] for line in dev_lines}
        if scores[best] in map(scores.get, set(kept) - set(self._stored("json"))):
            worst = {self._criterion: -self._sign * math.inf}
            return [line if line["step"] in kept else line | worst for line in dev_lines]
        if best == until:  # the checkpoint holds its weights, so its dev pass is repeated
            return [line for line in dev_lines if line["step"] in kept]
        raise UserError(f"{self._path(best)} is missing, and it is the best model so far. Put it back, {advice}")

    def prune(self, dev_lines: Sequence[Line], checkpoints: Iterable[int]) -> None:
        """Keeps today's best, and the best as of each checkpoint that the run may go back to."""
        needed = {str(self.step(dev_lines, until)) for until in (math.inf, *checkpoints)}
        for name in storage.names(self._folder):
            if name.partition(".")[0] not in needed:
                storage.remove(self._folder / name)

    def _stored(self, suffix: str) -> list[int]:
        parts = (name.partition(".") for name in storage.names(self._folder))
        return [int(stem) for stem, _, own in parts if own == suffix and stem.isdecimal()]

    def _path(self, step: int) -> Place:
        return self._folder / f"{step}.safetensors"
