"""Saving and restoring the train state. A checkpoint restores on any mesh.

The lead host writes whole arrays, and each host reads them by itself. So hosts need no disk in common, and one that
fails leaves none waiting inside orbax.
"""

import glob
import logging
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from ceg_jax import sharding, storage
from ceg_jax.errors import UserError
from ceg_jax.run_folder import checkpoint_steps
from ceg_jax.storage import Place
from ceg_jax.training.state import TrainState

log = logging.getLogger(__name__)
logging.getLogger("absl").setLevel(logging.CRITICAL)  # orbax logs each failure at length; we report it once

KEPT = 2


class Checkpoints:
    """Each is a folder named for its step, which counts only once it has been read back."""

    def __init__(self, folder: Place) -> None:
        self._folder = folder
        host = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
        handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
        self._checkpointer = ocp.Checkpointer(handler, multiprocessing_options=alone)

    def steps(self) -> list[int]:
        return checkpoint_steps(self._folder)

    def save(self, step: int, state: TrainState) -> None:
        whole = jax.tree.map(_for_lead, state)
        sharding.on_lead(lambda: self._write(step, whole))

    def restore(self, abstract: TrainState) -> TrainState | None:
        """The newest checkpoint that every host can read. Newer ones are set aside, but only once it is restored."""
        causes: dict[int, str] = {}
        for step in reversed(sharding.on_lead(self.steps)):
            state, cause = None, ""
            try:
                with storage.on_disk(self._folder / str(step)) as folder:
                    state = self._read(folder, abstract)
            except Exception as error:  # orbax raises many kinds, by which of its files is hurt
                cause = _cause(error)
            if failures := [(host, cause) for host, cause in enumerate(sharding.gather(cause)) if cause]:
                host, cause = failures[0]
                causes[step] = f"{cause}, on host {host}" if jax.process_count() > 1 else cause
                continue
            placed = jax.block_until_ready(sharding.place(state, jax.tree.map(lambda array: array.sharding, abstract)))
            sharding.on_lead(lambda step=step: self._set_aside(causes, step))  # type: ignore[misc]
            return placed
        if causes:
            listed = "; ".join(f"step {step}: {cause}" for step, cause in causes.items())
            raise UserError(
                f"No checkpoint in {self._folder} could be read ({listed}). Nothing was changed: if the cause passes, "
                "the same command continues. Otherwise remove that folder, and this stage starts afresh."
            )
        return None

    def prune(self, kept: int) -> None:
        """Also removes what a killed save left."""
        needed = set(map(str, self.steps()[-kept:]))
        for name in set(storage.names(self._folder)) - needed:
            if name.isdecimal() or name.startswith(storage.DRAFT) or "orbax-checkpoint-tmp" in name:
                storage.remove(self._folder / name)

    def _write(self, step: int, state: TrainState) -> None:
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(state)):
            raise UserError(
                f"The {self._folder.parent.name} model diverged: its weights are not finite after step {step}. "
                f"No checkpoint holds that step. Lower {self._folder.parent.name}.learning_rate."
            )
        place = self._folder / str(step)
        try:
            with storage.new_folder(place) as draft:
                with _plainly_named(draft) as folder:
                    self._checkpointer.save(folder, {"state": state, "checksum": _checksum(state)}, force=True)
                self._read(draft, state)
        except storage.TakenOver:
            raise
        except Exception as error:  # tensorstore reports a full disk as a ValueError
            with suppress(UserError):
                self.prune(KEPT)
            raise UserError(
                f"{place} could not be written ({_cause(error)}). Earlier checkpoints are intact: "
                "put that right, and run the same command again."
            ) from error
        self.prune(KEPT)

    def _read(self, folder: Path, like: TrainState) -> TrainState:
        """Into this host's memory, so that a device that is full is never taken for a damaged file."""
        blank = jax.tree.map(lambda array: np.broadcast_to(np.zeros((), array.dtype), array.shape), like)
        target = ocp.args.StandardRestore({"state": blank, "checksum": np.zeros((), np.uint32)})
        try:
            with _plainly_named(folder) as path:
                stored = self._checkpointer.restore(path, args=target)
        except Exception:
            _ignore_abandoned_reads()
            raise
        if jax.tree.leaves(jax.tree.map(np.size, stored["state"])) != jax.tree.leaves(jax.tree.map(np.size, blank)):
            raise ValueError("it holds a model of another size")
        if _checksum(stored["state"]) != stored["checksum"]:
            raise ValueError("its checksum does not match")
        return stored["state"]

    def _set_aside(self, causes: dict[int, str], restored: int) -> None:
        for step, cause in causes.items():
            place, name = self._folder / str(step), f"damaged-{step}"
            log.warning("%s could not be read (%s). It is now %s, and step %d is used.", place, cause, name, restored)
            storage.rename(place, name)


def _for_lead(array: jax.Array) -> Any:
    """Every host takes part in gathering an array, and the others then let go of it."""
    whole = sharding.to_host(array)
    return whole if sharding.is_lead() else None


@contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """orbax refuses a relative path, and reads the brackets, stars and question marks in a path as a pattern."""
    folder = folder.resolve()
    if glob.escape(str(folder)) == str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="ceg-") as scratch:
        (link := Path(scratch) / "checkpoints").symlink_to(folder.parent)
        yield link / folder.name


def _ignore_abandoned_reads() -> None:
    """When one array fails, orbax closes its event loop on the other reads, and each would print a traceback."""
    earlier = sys.unraisablehook

    def hook(report: "sys.UnraisableHookArgs") -> None:
        if str(report.exc_value) != "Event loop is closed":
            earlier(report)

    sys.unraisablehook = hook
    logging.getLogger("asyncio").addFilter(lambda record: "exception was never retrieved" not in record.getMessage())


def _cause(error: Exception) -> str:
    """tensorstore follows its message with pages of [key='value']."""
    if isinstance(error, MemoryError):
        return "the host ran out of memory"
    return re.split(r" \[[\w ]+(?:\[\d+\])?=|\n", str(error).strip())[0].rstrip(".") or type(error).__name__


def _checksum(state: TrainState) -> np.ndarray:
    """A wrapping sum of the bits."""
    sums = [np.ascontiguousarray(array).view(np.uint32).sum(dtype=np.uint32) for array in jax.tree.leaves(state)]
    return np.asarray(np.sum(sums, dtype=np.uint32))
