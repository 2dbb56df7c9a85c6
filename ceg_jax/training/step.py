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
from ceg_jax.nn.fsdp import as_shards
from ceg_jax.nn.loss import Losses, Term
from ceg_jax.nn.tensors import Params
from ceg_jax.training.state import Recipe, TrainState

LossFunction = Callable[[Params, Any, Array], Losses]  # of the weights, a batch and the dropout key


@struct.dataclass
class Outcome:
    """All from before the update, and the same on every host."""

    loss: Array
    terms: dict[str, Array]  # unweighted means
    gradient_norm: Array
    learning_rate: Array
    requests: Array  # true where any host asked


def make_step(
    loss: LossFunction,
    recipe: Recipe,
    mesh: Mesh,
    *,
    micro_batches: int = 1,
    seed: int = 0,
    weights: Callable[[Array], dict[str, Any]] = lambda step: {},
) -> Any:
    """Returns step(state, batch, requests) -> (state, Outcome). The old state is donated.

    `requests` is [devices, flags]. It rides along with the gradients, so that hosts agree on when to save or stop.
    """

    def on_device(specs: Any, params: Params, batch: Any, requests: Array, step: Array) -> tuple[Params, Any]:
        key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step)
        key = jax.random.fold_in(key, jax.lax.axis_index(sharding.AXES))

        def weighted(params: Params, *rest: Any) -> Losses:
            return Losses(loss(as_shards(params, specs), *rest).terms, weights(step + 1))

        gradients, shares = _accumulate(weighted, params, batch, key, micro_batches)
        # The gradient of a split weight comes already summed over the devices that share it.
        gradients = jax.tree.map(lambda part, spec: _sum_over(mesh, part, done=spec), gradients, specs)
        return gradients, _sum_over(mesh, (shares, requests[0]))

    def step(state: TrainState, batch: Any, requests: Array) -> tuple[TrainState, Outcome]:
        shardings = sharding.state_shardings(state, mesh)
        specs, whole, by_pack = jax.tree.map(lambda to: to.spec, shardings.params), PartitionSpec(), sharding.BY_PACK
        gradients, ((total, terms), requests) = jax.shard_map(
            functools.partial(on_device, specs),
            mesh=mesh,
            in_specs=(specs, by_pack, by_pack, whole),
            out_specs=(specs, whole),
            check_vma=False,
        )(state.params, batch, requests, state.step)
        updates, optimiser = recipe.optimiser().update(gradients, state.optimiser, state.params, terms=terms)
        outcome = Outcome(
            loss=total,
            terms=terms,
            gradient_norm=optax.tree.norm(gradients),
            learning_rate=recipe.rate(state.step) * optax.tree.get(state.optimiser, "rate_scale", 1),
            requests=requests > 0,
        )
        state = TrainState(state.step + 1, optax.apply_updates(state.params, updates), optimiser)
        return jax.lax.with_sharding_constraint(state, shardings), outcome

    return jax.jit(step, donate_argnums=0, compiler_options=runtime.compiler_options(sharding.platform_of(mesh)))


class Programs:
    """A step, compiled once for each shape of batch, and apart from running it."""

    def __init__(self, step: Any) -> None:
        self._step, self._by_shape = step, dict[tuple[Any, ...], Any]()

    def for_inputs(self, state: TrainState, batch: Any, requests: Array) -> Any:
        shape = tuple(array.shape for array in jax.tree.leaves(batch))
        if shape not in self._by_shape:
            self._by_shape[shape] = self._step.lower(state, batch, requests).compile()
            runtime.release_freed_memory()
        return self._by_shape[shape]

    def __call__(self, state: TrainState, batch: Any, requests: Array) -> tuple[TrainState, Outcome]:
        return self.for_inputs(state, batch, requests)(state, batch, requests)


def _sum_over(mesh: Mesh, tree: Any, done: Collection[str] = ()) -> Any:
    axes = tuple(axis for axis, size in mesh.shape.items() if size > 1 and axis not in done)
    return jax.lax.psum(tree, axes) if axes else tree


def _accumulate(loss: LossFunction, params: Params, batch: Any, key: Array, count: int) -> tuple[Params, Any]:
    """This device's share of the gradient, of the objective and of each term's mean.

    Each sum is divided by its count over the whole step, so a token weighs the same in any device or micro-batch.
    """

    def counts_of(inputs: tuple[Any, Array]) -> dict[str, Array]:  # the compiler drops the rest of this pass
        return {name: jnp.asarray(term.count) for name, term in loss(params, *inputs).terms.items()}

    def share(params: Params, part: Any, key: Array) -> tuple[Array, Any]:
        own = loss(params, part, key)
        losses = Losses({name: Term(term.sum, counts[name]) for name, term in own.terms.items()}, own.weights)
        return (total := losses.total), (total, {name: term.mean for name, term in losses.terms.items()})

    gradient = jax.grad(share, has_aux=True)
    if count == 1:
        counts = jax.lax.psum(counts_of((batch, key)), sharding.AXES)
        return gradient(params, batch, key)

    def add(total: Params, inputs: tuple[Any, Array]) -> tuple[Params, Any]:
        gradients, shares = gradient(params, *inputs)
        return jax.tree.map(jnp.add, total, gradients), shares

    parts = jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[1:]), batch), jax.random.split(key, count)
    counts = jax.lax.psum(jax.tree.map(jnp.sum, jax.lax.map(counts_of, parts)), sharding.AXES)
    gradients, shares = jax.lax.scan(add, optax.tree.zeros_like(params), parts)
    return gradients, jax.tree.map(jnp.sum, shares)
