"""In a process of its own, since the fault is an abort."""

import subprocess
import sys

from tests.processes import ROOT

SCRIPT = """
import jax.numpy as jnp, numpy as np
from ceg_jax import UserError
from ceg_jax.devices import sharding
from ceg_jax.decoding.writer import Devices

def too_large(params, x):
    return jnp.sin(x + jnp.arange(2**22)[:, None] * jnp.arange(2**23))[None]

try:
    with sharding.explaining_out_of_memory("Lower the batch."):
        np.asarray(Devices({}, sharding.local_mesh()).call(too_large, np.ones((1, 1), np.float32)))
except UserError as error:
    print(error)
"""


def test_a_result_that_finds_no_memory_is_refused_and_does_not_abort():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stdout) == (0, "The device ran out of memory. Lower the batch.\n")
