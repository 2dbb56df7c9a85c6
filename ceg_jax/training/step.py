"""One update, over all devices."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from ceg_jax import runtime, sharding
from ceg_jax.data.batches import Batch, Division
from ceg_jax.data.examples import Examples
from ceg_jax.model.ceg import Params
from ceg_jax.model.fsdp import as_shards
from ceg_jax.model.loss import Losses, token_count
from ceg_jax.training.state import Recipe, TrainState

LossFunction = Callable[[Params, Batch, Array], Losses]  # the array is the dropout key

CPU_MICRO_BATCH_TOKENS = 2000  # two stories; more takes memory and gains little speed


@struct.dataclass
class Outcome:
    """All from before the update, and the same on every host."""

    loss: Array
    event_loss: Array | None
    ending_loss: Array | None
    gradient_norm: Array
    learning_rate: Array
    requests: Array  # true where any host asked


def divide(examples: Examples, batch_size: int, mesh: Mesh, micro_batch_size: int) -> Division:
    """Unless told otherwise, an accelerator takes its whole share at once, and a CPU only what keeps it busy."""
    if not micro_batch_size and sharding.platform_of(mesh) == "cpu":
        tokens = len(examples.events.values) + len(examples.contexts.values)
        micro_batch_size = max(1, round(CPU_MICRO_BATCH_TOKENS * len(examples) / tokens))
    return Division.of(batch_size, mesh.size, micro_batch_size)


def make_step(loss: LossFunction, recipe: Recipe, mesh: Mesh, *, micro_batches: int = 1, seed: int = 0) -> Any:
    """Returns step(state, batch, requests) -> (state, Outcome). The old state is donated.

    `requests` is [devices, flags]. It rides along with the gradients, so that hosts agree on when to save or stop.
    """

    def on_device(specs: Any, params: Params, batch: Batch, requests: Array, step: Array) -> tuple[Params, Any]:
        key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step)
        key = jax.random.fold_in(key, jax.lax.axis_index(sharding.AXES))
        gradients, losses = _accumulate(
            lambda params, *rest: loss(as_shards(params, specs), *rest), params, batch, key, micro_batches
        )
        # The gradient of a split weight comes already summed over the devices that share it.
        gradients = jax.tree.map(lambda part, spec: _sum_over(mesh, part, done=spec), gradients, specs)
        return gradients, _sum_over(mesh, (losses, requests[0]))

    def step(state: TrainState, batch: Batch, requests: Array) -> tuple[TrainState, Outcome]:
        shardings = sharding.state_shardings(state, mesh)
        specs, whole, by_pack = jax.tree.map(lambda to: to.spec, shardings.params), PartitionSpec(), sharding.BY_PACK
        gradients, (losses, requests) = jax.shard_map(
            functools.partial(on_device, specs),
            mesh=mesh,
            in_specs=(specs, by_pack, by_pack, whole),
            out_specs=(specs, whole),
            check_vma=False,
        )(state.params, batch, requests, state.step)
        updates, optimiser = recipe.optimiser().update(gradients, state.optimiser, state.params)
        outcome = Outcome(
            loss=losses.total,
            event_loss=losses.event.mean if losses.event else None,
            ending_loss=losses.ending.mean if losses.ending else None,
            gradient_norm=optax.tree.norm(gradients),
            learning_rate=recipe.rate(state.step),
            requests=requests > 0,
        )
        state = TrainState(state.step + 1, optax.apply_updates(state.params, updates), optimiser)
        return jax.lax.with_sharding_constraint(state, shardings), outcome

    return jax.jit(step, donate_argnums=0, compiler_options=runtime.compiler_options(sharding.platform_of(mesh)))


class Programs:
    """A step, compiled once for each shape of batch, and apart from running it."""

    def __init__(self, step: Any) -> None:
        self._step, self._by_shape = step, dict[tuple[Any, ...], Any]()

    def for_inputs(self, state: TrainState, batch: Batch, requests: Array) -> Any:
        shape = tuple(array.shape for array in jax.tree.leaves(batch))
        if shape not in self._by_shape:
            self._by_shape[shape] = self._step.lower(state, batch, requests).compile()
            runtime.release_freed_memory()
        return self._by_shape[shape]

    def __call__(self, state: TrainState, batch: Batch, requests: Array) -> tuple[TrainState, Outcome]:
        return self.for_inputs(state, batch, requests)(state, batch, requests)


def _sum_over(mesh: Mesh, tree: Any, done: Collection[str] = ()) -> Any:
    axes = tuple(axis for axis, size in mesh.shape.items() if size > 1 and axis not in done)
    return jax.lax.psum(tree, axes) if axes else tree


def _accumulate(loss: LossFunction, params: Params, batch: Batch, key: Array, count: int) -> tuple[Params, Losses]:
    """This device's share of the gradient. Every token weighs the same, whichever device or micro-batch holds it."""
    tokens = [
        jax.lax.psum(token_count(labels), sharding.AXES) if labels else 0
        for labels in (batch.event_labels, batch.ending_labels)
    ]

    def share(params: Params, part: Batch, key: Array) -> tuple[Array, Losses]:
        losses = loss(params, part, key)
        pairs = zip((losses.event, losses.ending), tokens, strict=True)
        return sum((summed.nats / total for summed, total in pairs if summed is not None), jnp.zeros(())), losses

    gradient = jax.grad(share, has_aux=True)
    if count == 1:
        return gradient(params, batch, key)

    def add(total: Params, inputs: tuple[Batch, Array]) -> tuple[Params, Losses]:
        gradients, losses = gradient(params, *inputs)
        return jax.tree.map(jnp.add, total, gradients), losses

    parts = jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[1:]), batch)
    gradients, losses = jax.lax.scan(add, optax.tree.zeros_like(params), (parts, jax.random.split(key, count)))
    return gradients, jax.tree.map(jnp.sum, losses)
