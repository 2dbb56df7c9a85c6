"""One update over all devices, with its optimiser and the state that it carries forward."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from ceg_jax.batching.batches import Batches
from ceg_jax.devices import runtime, sharding
from ceg_jax.nn.loss import Term, weighted_total
from ceg_jax.nn.stack import as_shards
from ceg_jax.settings import StageSettings
from ceg_jax.storage.tensors import Params


class Trainable(Protocol):
    """The part of a family that training uses. `Family` explains each method."""

    GATHERS_WEIGHTS: ClassVar[bool]

    def param_shapes(self) -> Params: ...
    def loss(self, params: Params, batch: Any, key: Array | None) -> dict[str, Term]: ...
    def weights(self, step: Any) -> dict[str, Any]: ...
    def optimiser(self, rate: optax.Schedule, steps_per_epoch: int) -> optax.GradientTransformation: ...
    def logged_rate(self, scheduled: Array, optimiser: optax.OptState) -> Array: ...


@struct.dataclass
class TrainState:
    step: jax.Array  # updates done
    params: Params
    optimiser: optax.OptState


@struct.dataclass
class Outcome:
    """What a step measured before its update. Every host gets the same."""

    loss: Array
    terms: dict[str, Array]  # unweighted means
    gradient_norm: Array
    learning_rate: Array
    requests: Array  # true where any host asked


@dataclass(frozen=True)
class Stage:
    """All that fixes the programs of one stage of training. A run trains on it, and a plan only compiles it."""

    model: Trainable
    settings: StageSettings
    batches: Batches
    mesh: Mesh
    _by_shape: dict[Any, Any] = field(default_factory=dict, init=False)

    def step(self, state: TrainState, batch: Any, requests: Array) -> tuple[TrainState, Outcome]:
        """`requests` is [devices, 2]. It travels with the gradients, so that hosts agree on when to stop or save."""
        shardings = sharding.state_shardings(state, self.mesh)
        specs, whole, by_pack = jax.tree.map(lambda to: to.spec, shardings.params), PartitionSpec(), sharding.BY_PACK
        gradients, ((total, terms), requests) = jax.shard_map(
            functools.partial(self._on_device, specs),
            mesh=self.mesh,
            in_specs=(specs, by_pack, by_pack, whole),
            out_specs=(specs, whole),
            check_vma=False,
        )(state.params, batch, requests, state.step)
        updates, optimiser = self.optimiser.update(gradients, state.optimiser, state.params, terms=terms)
        rate = self.model.logged_rate(self.rate(state.step), state.optimiser)
        outcome = Outcome(total, terms, _norm(gradients), rate, requests > 0)
        state = TrainState(state.step + 1, optax.apply_updates(state.params, updates), optimiser)
        return jax.lax.with_sharding_constraint(state, shardings), outcome

    def _on_device(self, specs: Any, params: Params, batch: Any, requests: Array, step: Array) -> tuple[Params, Any]:
        key = jax.random.fold_in(jax.random.key(self.batches.seed, impl="threefry2x32"), step)
        key = jax.random.fold_in(key, jax.lax.axis_index(sharding.AXES))

        def loss(params: Params, batch: Any, key: Array) -> dict[str, Term]:
            shards = as_shards(params, specs)
            return self.model.loss(shards if self.model.GATHERS_WEIGHTS else nn.meta.unbox(shards), batch, key)

        micro_batches = self.batches.packer.division.micro_batches
        gradients, shares = _accumulate(loss, self.model.weights(step + 1), params, batch, key, micro_batches)
        # The gradient of a split weight comes already summed over the devices that share it.
        gradients = jax.tree.map(lambda part, spec: _sum_over(self.mesh, part, done=spec), gradients, specs)
        return gradients, _sum_over(self.mesh, (shares, requests[0]))

    def rate(self, updates_done: Any) -> Any:
        """The learning rate rises linearly, and then falls to 0 or stays constant."""
        peak, warmup = self.settings.learning_rate, round(self.settings.warmup_ratio * self.batches.steps)
        rest = max(self.batches.steps - warmup, 1)
        after = {
            "linear": optax.linear_schedule(peak, 0, rest),
            "cosine": optax.cosine_decay_schedule(peak, rest),
            "constant": optax.constant_schedule(peak),
        }[self.settings.schedule]
        return optax.join_schedules([optax.linear_schedule(0, peak, max(warmup, 1)), after], [warmup])(updates_done)

    @property
    def optimiser(self) -> optax.GradientTransformationExtraArgs:
        clip_norm, weight_decay = self.settings.clip_norm, self.settings.weight_decay
        clip = optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity()
        rule = self.model.optimiser(self.rate, self.batches.steps_per_epoch)
        if not weight_decay:  # so that the state has no entry for it
            return optax.chain(clip, rule)
        # AdamW's decay, after any rule. Biases and the norms' scales are spared.
        decay = optax.add_decayed_weights(
            lambda done: -weight_decay * self.rate(done), lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
        )
        return optax.chain(clip, rule, decay)

    def abstract_state(self) -> TrainState:
        """Returns the state's shapes and shardings, with no memory behind them."""
        state = jax.eval_shape(self._new_state, self.model.param_shapes())
        return jax.tree.map(
            lambda array, placed: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placed),
            state,
            sharding.state_shardings(state, self.mesh),
        )

    def initial_state(self, params: Params) -> TrainState:
        """The state is born sharded, so no device ever holds more than its share."""
        shardings = jax.tree.map(lambda array: array.sharding, self.abstract_state())
        return jax.jit(self._new_state, out_shardings=shardings)(sharding.place(params, shardings.params))

    def _new_state(self, params: Params) -> TrainState:
        return TrainState(jnp.int32(0), params, self.optimiser.init(params))

    def update(self, state: TrainState, batch: Any, requests: Array | None = None) -> tuple[TrainState, Outcome]:
        """Runs the compiled step, to which the old state is donated."""
        return self.compiled(batch)(state, batch, self.requests() if requests is None else requests)

    def requests(self, stop: bool = False, save: bool = False) -> Array:
        return sharding.place_by_pack(np.tile(np.array([stop, save], np.int32), (self.mesh.size, 1)), self.mesh)

    def compiled(self, batch: Any) -> Any:
        """The step is compiled once for each shape of batch."""
        shape = tuple(array.shape for array in jax.tree.leaves(batch))
        if shape not in self._by_shape:
            self._by_shape[shape] = self.traced(batch).lower().compile()
            runtime.release_freed_memory()
        return self._by_shape[shape]

    def traced(self, batch: Any) -> Any:
        inputs = batch, np.zeros((self.mesh.size, 2), np.int32)
        step = jax.jit(
            self.step, donate_argnums=0, compiler_options=runtime.compiler_options(sharding.platform_of(self.mesh))
        )
        return step.trace(self.abstract_state(), *sharding.abstract(inputs, self.mesh, sharding.BY_PACK))


def _norm(tree: Any) -> Array:
    """The arrays' partial sums are joined first, since finishing each by itself would take a GPU a kernel each."""
    sums = [jnp.square(array).sum(axis=-1) if array.ndim > 1 else jnp.square(array) for array in jax.tree.leaves(tree)]
    return jnp.sqrt(jax.lax.optimization_barrier(jnp.concatenate([part.ravel() for part in sums])).sum())


def _sum_over(mesh: Mesh, tree: Any, done: Collection[str] = ()) -> Any:
    axes = tuple(axis for axis, size in mesh.shape.items() if size > 1 and axis not in done)
    return jax.lax.psum(tree, axes) if axes else tree


def _accumulate(
    loss: Callable[..., dict[str, Term]], weights: dict[str, Any], params: Params, batch: Any, key: Array, count: int
) -> tuple[Params, Any]:
    """Returns this device's share of the gradient, of the objective and of each term's mean.

    Each sum is divided by its count over the whole step, so a token weighs the same in any device or micro-batch.
    """

    def counts_of(inputs: tuple[Any, Array]) -> dict[str, Array]:  # the compiler drops the rest of this pass
        return {name: jnp.asarray(term.count) for name, term in loss(params, *inputs).items()}

    def share(params: Params, part: Any, key: Array) -> tuple[Array, Any]:
        terms = {name: Term(term.sum, counts[name]) for name, term in loss(params, part, key).items()}
        return (total := weighted_total(terms, weights)), (total, {name: term.mean for name, term in terms.items()})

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
