"""Saving and restoring the train state. A checkpoint restores on any mesh.

The lead host writes whole arrays, and each host reads them by itself: one that fails leaves none waiting in orbax.
"""

import glob
import logging
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from ceg_jax import storage
from ceg_jax.devices import hosts, runtime, sharding
from ceg_jax.errors import UserError
from ceg_jax.storage import Place
from ceg_jax.storage.claims import TakenOver
from ceg_jax.storage.run_folder import checkpoint_steps
from ceg_jax.training.step import TrainState

log = logging.getLogger(__name__)
logging.getLogger("absl").setLevel(logging.CRITICAL)  # orbax logs each failure at length; we report it once

KEPT = 2
BYTES_READ_AT_ONCE = 2**28
SECONDS_BEFORE_RETRIES = (1, 5)

# tensorstore reports the system's errors as a ValueError. Only number 2, a file that is missing, means damage.
_SYSTEM_FAULT = re.compile(
    r"RESOURCE_EXHAUSTED|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|PERMISSION_DENIED|os_error_code='(?!2')|start new thread"
)


class Checkpoints:
    """Each is a folder named for its step, which counts only once it has been read back."""

    def __init__(self, folder: Place) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._writing: Future[None] | None = None
        host = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
        # `save` copies the state when it must, so orbax needs no copy of its own.
        arrays = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
        registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, arrays))
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=registry)
        self._checkpointer = ocp.Checkpointer(handler, multiprocessing_options=alone)

    def steps(self) -> list[int]:
        return checkpoint_steps(self._folder)

    def save(self, step: int, state: TrainState, *, in_background: bool = False) -> None:
        """In the background, the caller waits only for a copy on the host, and for the save before this one."""
        self.wait()
        for array in filter(sharding.is_local, jax.tree.leaves(state)) if hosts.is_lead() else ():
            array.copy_to_host_async()
        whole = jax.tree.map(_for_lead, state)
        if not in_background:
            hosts.on_lead(lambda: self._write(step, whole))
        elif hosts.is_lead():
            if jax.default_backend() == "cpu":  # these are views of the buffers that the next step overwrites
                whole = jax.tree.map(np.array, whole)
            self._writing = self._thread.submit(self._write, step, whole)

    def wait(self) -> None:
        """Waits for a save in the background, and raises its error. With several hosts, all must call this."""
        writing, self._writing = self._writing, None
        hosts.on_lead(lambda: writing.result() if writing else None)

    @property
    def has_failed(self) -> bool:
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def close(self) -> None:
        """Lets a save in the background finish, when training ends with an error of its own."""
        if self._writing and not self._writing.done():
            log.info("Waiting for a checkpoint that is being written to %s.", self._folder)
        self._thread.shutdown()

    def restore(self, abstract: TrainState) -> TrainState | None:
        """Returns the newest checkpoint that is not damaged. Newer ones are set aside, but only once it is restored."""
        causes: dict[int, str] = {}
        for step in reversed(hosts.on_lead(self.steps)):
            state, cause, is_damaged = self._fetch(step, abstract)
            causes_by_host, damaged_by_host = zip(*hosts.gather((cause, is_damaged)), strict=True)
            if all(damaged_by_host):
                causes[step] = cause
                continue
            for host, cause in enumerate(causes_by_host):
                if cause:
                    where = f", on host {host}" if jax.process_count() > 1 else ""
                    raise UserError(
                        f"{self._folder / str(step)} could not be read ({cause}{where}). Nothing was changed: once "
                        "the cause has passed, the same command continues. If it lasts, remove that folder."
                    )
            placed = jax.block_until_ready(sharding.place(state, jax.tree.map(lambda array: array.sharding, abstract)))
            hosts.on_lead(lambda step=step: self._set_aside(causes, step))  # type: ignore[misc]
            return placed
        if causes:
            listed = "; ".join(f"step {step}: {cause}" for step, cause in causes.items())
            raise UserError(
                f"No checkpoint in {self._folder} could be read ({listed}). Nothing was changed. "
                "Remove that folder, and this stage starts afresh."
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
        checksum = np.array(sum(map(_bit_sum, jax.tree.leaves(state))) % 2**32, np.uint32)
        try:
            with storage.new_folder(place) as draft:
                with _plainly_named(draft) as folder:
                    self._checkpointer.save(folder, {"state": state, "checksum": checksum}, force=True)
                runtime.release_freed_memory()
                for _ in self._read(draft, state):
                    pass
        except TakenOver:
            raise
        except Exception as error:  # tensorstore reports a full disk as a ValueError
            with suppress(UserError):
                self.prune(KEPT)
            raise UserError(
                f"{place} could not be written ({_cause(error)}). Earlier checkpoints are intact: "
                "put that right, and run the same command again."
            ) from error
        self.prune(KEPT)

    def _fetch(self, step: int, like: TrainState) -> tuple[TrainState | None, str, bool]:
        """Returns the state; or else the cause, and whether it lay in the files' content at every attempt."""
        damage = fault = ""
        for pause in (0, *SECONDS_BEFORE_RETRIES):
            time.sleep(pause)
            try:
                with storage.on_disk(self._folder / str(step)) as folder:
                    return jax.tree.unflatten(jax.tree.structure(like), list(self._read(folder, like))), "", False
            except Exception as error:  # orbax raises many kinds, by which of its files is hurt
                if _is_system_fault(error):
                    fault = _cause(error)
                else:
                    damage = _cause(error)
        return None, fault or damage, not fault

    def _read(self, folder: Path, like: TrainState) -> Iterator[np.ndarray]:
        """Yields the arrays in this host's memory, so that a device that is full is never taken for a damaged file."""
        # The checksum is leaf 0, as keys are sorted.
        shapes, tree = jax.tree.flatten({"checksum": np.zeros((), np.uint32), "state": like})
        shares = np.cumsum([shape.size * shape.dtype.itemsize for shape in shapes]) // BYTES_READ_AT_ONCE
        as_numpy = jax.tree.unflatten(tree, [ocp.RestoreArgs(restore_type=np.ndarray)] * len(shapes))
        unexplained = 0
        for share in np.unique(shares):
            wanted = jax.tree.unflatten(tree, [0 if own == share else ocp.PLACEHOLDER for own in shares])
            try:
                with _plainly_named(folder) as path:
                    stored = jax.tree.leaves(self._checkpointer.restore(path, item=wanted, restore_args=as_numpy))
            except Exception:
                _ignore_abandoned_reads()
                raise
            for leaf in np.flatnonzero(shares == share):
                if stored[leaf].shape != shapes[leaf].shape:
                    raise ValueError("it holds a model of another size")
                unexplained += -_bit_sum(stored[leaf]) if leaf else int(stored[leaf])
                if leaf:
                    yield stored[leaf]
        if unexplained % 2**32:
            raise ValueError("its checksum does not match")

    def _set_aside(self, causes: dict[int, str], restored: int) -> None:
        for step, cause in causes.items():
            place, name = self._folder / str(step), f"damaged-{step}"
            log.warning("%s could not be read (%s). It is now %s, and step %d is used.", place, cause, name, restored)
            storage.rename(place, name)


def _for_lead(array: jax.Array) -> Any:
    """Every host takes part in gathering an array, and the others then let go of it."""
    whole = sharding.to_host(array)
    return whole if hosts.is_lead() else None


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


def _is_system_fault(error: BaseException | None) -> bool:
    """Tells whether the network, the disk or the memory failed, which says nothing against a checkpoint."""
    if error is None:
        return False
    is_io = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
    is_fault = is_io or isinstance(error, UserError | MemoryError) or bool(_SYSTEM_FAULT.search(str(error)))
    return is_fault or _is_system_fault(error.__cause__ or error.__context__)


def _cause(error: Exception) -> str:
    """tensorstore follows its message with pages of [key='value']."""
    if isinstance(error.__cause__, Exception) and type(error) is Exception:  # orbax's own names only the array
        return _cause(error.__cause__)
    if isinstance(error, MemoryError):
        return "the host ran out of memory"
    return re.split(r" \[[\w ]+(?:\[\d+\])?=|\n", str(error).strip())[0].rstrip(".") or type(error).__name__


def _bit_sum(array: np.ndarray) -> int:
    return int(np.ascontiguousarray(array).view(np.uint32).sum(dtype=np.uint32))
