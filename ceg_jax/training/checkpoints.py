"""Saving and restoring the train state. A checkpoint restores on any mesh.

Each host writes its own shards as an orbax checkpoint of its own, and reads all of them by itself. So one that fails
leaves none waiting in orbax, and a bucket is reached as for any other file.
"""

import asyncio
import functools
import glob
import logging
import math
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from ceg_jax import storage
from ceg_jax.devices import hosts, runtime, sharding
from ceg_jax.errors import UserError
from ceg_jax.storage import Place
from ceg_jax.storage.claims import TakenOver
from ceg_jax.storage.run_folder import CHECKPOINT_PART, checkpoint_parts, checkpoint_steps
from ceg_jax.training.shards import Shards, joined, named, own_shards
from ceg_jax.training.step import TrainState

log = logging.getLogger(__name__)
logging.getLogger("absl").setLevel(logging.CRITICAL)  # orbax logs each failure at length; we report it once

KEPT = 2
CHECKSUM = "checksum"
BYTES_READ_AT_ONCE = 2**28
SECONDS_BEFORE_RETRIES = (1, 5)

# tensorstore reports the system's errors as a ValueError. Only number 2, a file that is missing, means damage.
_SYSTEM_FAULT = re.compile(
    r"RESOURCE_EXHAUSTED|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|PERMISSION_DENIED|os_error_code='(?!2')|start new thread"
)


class _ShardHandler(ocp.type_handlers.NumpyHandler):
    """orbax's own writes only on the first host. This also leaves out compression, which gains little on weights."""

    async def serialize(self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None) -> list[Any]:
        async def write(shard: np.ndarray, info: Any) -> None:
            spec = ocp.type_handlers.get_json_tspec_write(info, True, shard.shape, shard.shape, shard.dtype, 0)
            spec["metadata"]["compressor"] = None
            store = await tensorstore.open(spec, create=True, context=info.ts_context)
            await store.write(shard, can_reference_source_data_indefinitely=True)

        await asyncio.gather(*map(write, values, infos))
        return []


class Checkpoints:
    """A checkpoint has a part from each host. It counts only once every part has been read back."""

    def __init__(self, folder: Place) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._writing: list[Future[None]] = []
        # It keeps this launch's parts apart from any that a killed or displaced one left.
        self._launch = hosts.on_lead(lambda: secrets.token_hex(4))
        if hosts.count() > 1:
            self._require_shared()
        host = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
        # Format version 1 stored its arrays under JAX's type.
        registry = ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, _ShardHandler()), (jax.Array, ocp.type_handlers.ArrayHandler())
        )
        self._handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=registry)
        self._checkpointer = ocp.Checkpointer(self._handler, multiprocessing_options=alone)

    def steps(self) -> list[int]:
        return checkpoint_steps(self._folder)

    def save(self, step: int, state: TrainState, *, in_background: bool = False) -> None:
        """In the background, the caller waits only for a copy of its shards, and for the save before this one."""
        self.wait()
        part = f".{self._launch}.{jax.process_index()}-of-{hosts.count()}" if hosts.count() > 1 else ""
        shards = own_shards({"state": state})
        prune = functools.partial(self.prune, KEPT, step) if hosts.is_lead() else lambda: None
        self.write_next(functools.partial(self._write, step, part, shards, prune))
        if not in_background:
            self.wait()

    def write_next(self, write: Callable[[], None]) -> None:
        """Writes something in the background. No later checkpoint is begun unless that succeeds."""
        futures.wait(self._writing[:-1])  # each holds a copy of some weights
        self._writing.append(self._thread.submit(write))

    def wait(self) -> None:
        """Waits for the writes in the background, and raises their error. With several hosts, all must call this."""
        writing, self._writing = self._writing, []
        hosts.on_each(lambda: [write.result() for write in writing])

    @property
    def has_failed(self) -> bool:
        return any(write.done() and write.exception() for write in self._writing)

    def close(self) -> None:
        """Lets a save in the background finish, when training ends with an error of its own."""
        if not all(write.done() for write in self._writing):
            log.info("Waiting for a checkpoint that is being written to %s.", self._folder)
        self._thread.shutdown()

    def restore(self, abstract: TrainState) -> TrainState | None:
        """Returns the newest checkpoint that is not damaged. Newer ones are set aside, but only once it is restored."""
        causes: dict[int, str] = {}
        for step, parts in hosts.on_lead(lambda: sorted(checkpoint_parts(self._folder).items(), reverse=True)):
            state, cause, is_damaged = self._fetch(parts, abstract)
            causes_by_host, damaged_by_host = zip(*hosts.gather((cause, is_damaged)), strict=True)
            if all(damaged_by_host):
                causes[step] = cause
                continue
            for host, cause in enumerate(causes_by_host):
                if cause:
                    where = f", on host {host}" if jax.process_count() > 1 else ""
                    raise UserError(
                        f"{self._named(step, parts)} could not be read ({cause}{where}). Nothing was changed: once "
                        "the cause has passed, the same command continues. If it lasts, remove that folder."
                    )
            placed = jax.block_until_ready(sharding.place(state, jax.tree.map(lambda array: array.sharding, abstract)))
            hosts.on_lead(functools.partial(self._clear_after, step, causes))
            return placed
        if causes:
            listed = "; ".join(f"step {step}: {cause}" for step, cause in causes.items())
            raise UserError(
                f"No checkpoint in {self._folder} could be read ({listed}). Nothing was changed. "
                "Remove that folder, and this stage starts afresh."
            )
        hosts.on_lead(lambda: self._clear_after(0, {}))
        return None

    def prune(self, kept: int, under_way: int | None = None) -> None:
        """Also removes what a killed save left. Other hosts may still be writing the step that is `under_way`."""
        needed = {name for _, parts in sorted(checkpoint_parts(self._folder).items())[-kept:] for name in parts}
        for name in set(storage.names(self._folder)) - needed:
            is_ours = (
                CHECKPOINT_PART.fullmatch(name) or name.startswith(storage.DRAFT) or "orbax-checkpoint-tmp" in name
            )
            if is_ours and f"{under_way}.{self._launch}." not in name:
                storage.remove(self._folder / name)

    def _require_shared(self) -> None:
        """Parts on separate disks would never make a checkpoint."""
        probe = self._folder / f"{storage.DRAFT}{self._launch}"

        def look() -> None:
            for pause in (0, *SECONDS_BEFORE_RETRIES):  # a network's file system may be late to show it
                time.sleep(pause)
                if storage.exists(probe):
                    return
            raise UserError(f"Host {jax.process_index()} does not see {self._folder}. All hosts must share --workdir.")

        hosts.on_lead(lambda: storage.write_bytes(probe, b""))
        hosts.on_each(look)
        hosts.on_lead(lambda: storage.remove(probe))

    def _write(self, step: int, part: str, shards: Shards, prune: Callable[[], None]) -> None:
        if not all(np.isfinite(shard).all() for shard in shards.values()):
            raise UserError(
                f"The {self._folder.parent.name} model diverged: its weights are not finite after step {step}. "
                f"No checkpoint holds that step. Lower {self._folder.parent.name}.learning_rate."
            )
        place = self._folder / f"{step}{part}"
        checksum = np.array(sum(map(_bit_sum, shards.values())) % 2**32, np.uint32)
        try:
            if part:  # the last save may not have been whole yet when this host had done its part
                prune()
            with storage.new_folder(place) as draft:
                with _plainly_named(draft) as folder:
                    self._checkpointer.save(folder, {**shards, CHECKSUM: checksum}, force=True)
                runtime.release_freed_memory()
                for _ in self._read(draft):
                    pass
        except TakenOver:
            raise
        except Exception as error:  # tensorstore reports a full disk as a ValueError
            with suppress(UserError):
                prune()
            raise UserError(
                f"{place} could not be written ({_cause(error)}). Earlier checkpoints are intact: "
                "put that right, and run the same command again."
            ) from error
        prune()

    def _fetch(self, parts: list[str], like: TrainState) -> tuple[TrainState | None, str, bool]:
        """Returns the state; or else the cause, and whether it lay in the files' content at every attempt."""

        def shards() -> Iterator[tuple[str, np.ndarray]]:
            for part in parts:
                with storage.on_disk(self._folder / part) as folder:
                    yield from self._read(folder)

        damage = fault = ""
        for pause in (0, *SECONDS_BEFORE_RETRIES):
            time.sleep(pause)
            try:
                return joined(shards(), {"state": like})["state"], "", False
            except Exception as error:  # orbax raises many kinds, by which of its files is hurt
                if _is_system_fault(error):
                    fault = _cause(error)
                else:
                    damage = _cause(error)
        return None, fault or damage, not fault

    def _read(self, folder: Path) -> Iterator[tuple[str, np.ndarray]]:
        """Yields a part's shards in this host's memory, so that a full device is never taken for a damaged file."""
        unexplained = 0
        try:
            with _plainly_named(folder) as path:
                shapes, tree = jax.tree.flatten(self._handler.metadata(epath.Path(path)).tree)
                shares = np.cumsum([math.prod(x.shape) * x.dtype.itemsize for x in shapes]) // BYTES_READ_AT_ONCE
                as_numpy = jax.tree.unflatten(tree, [ocp.RestoreArgs(restore_type=np.ndarray)] * len(shapes))
                for share in np.unique(shares):
                    wanted = jax.tree.unflatten(tree, [0 if own == share else ocp.PLACEHOLDER for own in shares])
                    stored = self._checkpointer.restore(path, item=wanted, restore_args=as_numpy)
                    for name, shard in named(stored).items():
                        if shard is ocp.PLACEHOLDER:
                            continue
                        unexplained += int(shard) if name == CHECKSUM else -_bit_sum(shard)
                        if name != CHECKSUM:
                            yield name, shard
        except Exception:
            _ignore_abandoned_reads()
            raise
        if unexplained % 2**32:
            raise ValueError("its checksum does not match")

    def _clear_after(self, restored: int, causes: dict[int, str]) -> None:
        """Sets damaged checkpoints aside. Removes later parts too, which a displaced launch's hosts could complete."""
        for step, cause in causes.items():
            parts = checkpoint_parts(self._folder)[step]
            place = self._named(step, parts)
            log.warning(
                f"{place} could not be read ({cause}). It is now damaged-{place.name}, and step {restored} is used."
            )
            for part in parts:
                storage.rename(self._folder / part, f"damaged-{part}")
        for name in storage.names(self._folder):
            if (found := CHECKPOINT_PART.fullmatch(name)) and found["hosts"] and int(found["step"]) > restored:
                storage.remove(self._folder / name)

    def _named(self, step: int, parts: list[str]) -> Place:
        return self._folder / (parts[0] if len(parts) == 1 else f"{step}.*")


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
