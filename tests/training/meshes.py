"""Trains three steps on several meshes. It needs eight devices, so test_step.py runs it in a process of its own."""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import optax

from ceg_jax.batching.batches import Division
from ceg_jax.devices import runtime, sharding
from ceg_jax.nn.loss import Term
from ceg_jax.settings import Compute
from tests import tiny

# devices, fsdp, micro-batch size, rematerialisation
MESHES = [(1, 1, 1, True), (2, 2, 1, False), (8, 2, 0, False), (8, 1, 0, False), (8, 8, 0, True)]


def setup(devices=1, fsdp=1, micro_batch_size=0, remat=False, dtype="float32"):
    spec = tiny.spec(dropout=0, attention_dropout=0, activation_dropout=0).with_compute(Compute(dtype, remat=remat))
    mesh, division = sharding.make_mesh(fsdp, jax.devices()[:devices]), Division.of(4, devices, micro_batch_size)
    stage = tiny.stage(spec, 1e-3, 30, mesh, division.micro_batches)
    inputs = sharding.place_by_pack(tiny.batch(spec, division=division), mesh), stage.requests()
    return stage, stage.initial_state(tiny.params(spec.config, scale=0.1)), inputs


def train(*mesh, steps=3, **options):
    stage, state, inputs = setup(*mesh, **options)
    compiled, found, squares = stage.compiled(inputs[0]), [], []
    for _ in range(steps):
        before, (state, outcome) = state, compiled(state, *inputs)
        found.append((float(outcome.loss), float(outcome.gradient_norm)))
        squares.append(jax.tree.map(np.array, optax.tree.get(state.optimiser, "nu")))
    arrays = [array for array in jax.tree.leaves(state) if array.ndim == 2]
    return {
        "losses": found,
        "params": sharding.to_host(state.params),
        "moments": sharding.to_host([optax.tree.get(state.optimiser, name) for name in ("mu", "nu")]),
        "squares_by_step": jax.tree.map(lambda *arrays: np.stack(arrays), *squares),
        "share": sum(array.addressable_shards[0].data.size for array in arrays) / sum(array.size for array in arrays),
        "donated": all(array.is_deleted() for array in jax.tree.leaves(before.params)),
        "program": compiled.as_text(),
    }


def draws():
    """What each of 8 devices x 2 micro-batches draws with its dropout key: the gradient of a weight of its own."""

    def loss(params, own, key):
        return {"only": Term(jax.random.uniform(key) * params["weight"][own].sum(), 1)}

    params = {"weight": np.zeros(16, np.float32)}
    stage = tiny.stage(tiny.Toy(loss, params), 0.0, 1, micro_batches=2)
    state, _ = stage.update(stage.initial_state(params), np.arange(16, dtype=np.int32))
    return np.array(optax.tree.get(state.optimiser, "mu")["weight"])


if __name__ == "__main__":
    runtime.configure()
    Path(sys.argv[1]).write_bytes(pickle.dumps({mesh: train(*mesh) for mesh in MESHES} | {"draws": draws()}))
