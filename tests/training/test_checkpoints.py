"""Checkpoints of a sharded state. It needs eight devices, so this file runs itself in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

from ceg_jax.devices import sharding
from ceg_jax.training.checkpoints import Checkpoints
from ceg_jax.training.step import TrainState
from tests.processes import ROOT, TIMEOUT


def many_arrays(mesh):
    params = {str(number): np.full((64, 64), number + 0.1, np.float32) for number in range(400)}
    state = TrainState(np.array(1, np.int32), params, ())
    return sharding.place(state, sharding.state_shardings(state, mesh))


def test_hundreds_of_sharded_arrays_are_saved_without_a_deadlock_and_restore_on_one_device(tmp_path, monkeypatch):
    monkeypatch.setattr("ceg_jax.training.checkpoints.BYTES_READ_AT_ONCE", 2**21)  # a third of them
    command = [sys.executable, "-m", "tests.training.test_checkpoints", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}, check=True, timeout=TIMEOUT)
    expected = many_arrays(sharding.make_mesh())
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), expected)
    jax.tree.map(np.testing.assert_array_equal, Checkpoints(tmp_path).restore(abstract), expected)


if __name__ == "__main__":
    Checkpoints(Path(sys.argv[1])).save(1, many_arrays(sharding.make_mesh(fsdp=4)))
