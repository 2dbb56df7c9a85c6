"""Saving and restoring the train state. A checkpoint restores on any mesh."""

import logging
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from ceg_jax import sharding
from ceg_jax.errors import UserError
from ceg_jax.training.state import TrainState

log = logging.getLogger(__name__)
logging.getLogger("absl").setLevel(logging.CRITICAL)  # orbax logs each failure at length; we report it once

KEPT = 2


class Checkpoints:
    """Each is a folder named for its step, which appears only once it is whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()  # orbax refuses a relative path
        self._checkpointer = ocp.Checkpointer(ocp.StandardCheckpointHandler())

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdigit())

    def save(self, step: int, state: TrainState) -> None:
        path = self._folder / str(step)
        try:
            self._checkpointer.save(path, {"state": state, "checksum": _checksum(state)})
        except (OSError, ValueError) as error:  # tensorstore reports a full disk as a ValueError
            self.prune(KEPT)
            cause = str(error).partition(" [")[0]
            raise UserError(
                f"{path} could not be written ({cause}). Earlier checkpoints are intact: make room and run again."
            ) from error
        sharding.on_lead(lambda: self.prune(KEPT))

    def restore(self, abstract: TrainState) -> TrainState | None:
        """The newest checkpoint that is intact. A damaged one is renamed, not deleted."""
        checksum = jax.ShapeDtypeStruct((), jnp.uint32, sharding=abstract.step.sharding)
        steps = sharding.on_lead(self.steps)
        for step in reversed(steps):
            path = self._folder / str(step)
            try:
                target = ocp.args.StandardRestore({"state": abstract, "checksum": checksum})
                stored = self._checkpointer.restore(path, args=target)
                intact = bool(_checksum(stored["state"]) == stored["checksum"])
            except (jax.errors.JaxRuntimeError, MemoryError, PermissionError):
                raise
            except Exception:  # orbax raises many kinds, by which of its files is hurt
                intact = False
            if all(sharding.gather(intact)):
                return stored["state"]
            log.warning("%s is damaged. It is set aside, and the run goes back to the point saved before it.", path)
            sharding.on_lead(lambda path=path: _set_aside(path))  # type: ignore[misc]
        if steps:  # the fault may be the disk's or the network's, and starting again would erase the stage's log
            raise UserError(
                f"No checkpoint in {self._folder} could be read. To try one again, rename damaged-STEP to STEP. "
                "Otherwise the same command starts this stage afresh."
            )
        return None

    def prune(self, kept: int) -> None:
        unfinished = self._folder.glob("*orbax-checkpoint-tmp*")
        for path in [*unfinished, *(self._folder / str(step) for step in self.steps()[:-kept])]:
            shutil.rmtree(path, ignore_errors=True)


def _set_aside(path: Path) -> None:
    aside = path.with_name(f"damaged-{path.name}")
    shutil.rmtree(aside, ignore_errors=True)
    path.rename(aside)


def _checksum(state: TrainState) -> jax.Array:
    """A wrapping sum of the bits, which is the same on every mesh."""
    total = jnp.uint32(0)
    for array in jax.tree.leaves(state):
        # A long queue of programs that exchange data deadlocks XLA's CPU devices.
        total = _add_bits(total, array).block_until_ready()
    return total


@jax.jit  # one array at a time: a program over the whole state would hold a copy of it
def _add_bits(total: jax.Array, array: jax.Array) -> jax.Array:
    return total + jax.lax.bitcast_convert_type(array, jnp.uint32).sum()
