"""The optimiser and the state that a step carries forward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.sharding import Mesh

from ceg_jax import sharding
from ceg_jax.nn.tensors import Params


def adam(rate: optax.Schedule) -> optax.GradientTransformation:
    return optax.adamw(rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0.0)


@dataclass(frozen=True)
class Recipe:
    """An update rule, at a rate that rises linearly, and then falls to 0 or stays constant."""

    learning_rate: float
    steps: int
    warmup_ratio: float = 0.0
    clip_norm: float = 0.0  # 0 is none
    schedule: str = "linear"
    rule: Callable[[optax.Schedule], optax.GradientTransformation] = adam
    weight_decay: float = 0.0

    def rate(self, updates_done: Any) -> Any:
        peak, warmup = self.learning_rate, round(self.warmup_ratio * self.steps)
        rest = max(self.steps - warmup, 1)
        after = {
            "linear": optax.linear_schedule(peak, 0, rest),
            "cosine": optax.cosine_decay_schedule(peak, rest),
            "constant": optax.constant_schedule(peak),
        }[self.schedule]
        return optax.join_schedules([optax.linear_schedule(0, peak, max(warmup, 1)), after], [warmup])(updates_done)

    def optimiser(self) -> optax.GradientTransformationExtraArgs:
        clip = optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity()
        if not self.weight_decay:  # so that the state has no entry for it
            return optax.chain(clip, self.rule(self.rate))
        # AdamW's decay, after any rule. Biases and the norms' scales are spared.
        decay = optax.add_decayed_weights(
            lambda done: -self.weight_decay * self.rate(done), lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
        )
        return optax.chain(clip, self.rule(self.rate), decay)


@struct.dataclass
class TrainState:
    step: jax.Array  # updates done
    params: Params
    optimiser: optax.OptState


def abstract_state(shapes: Params, recipe: Recipe, mesh: Mesh) -> TrainState:
    """The state's shapes and shardings, with no memory behind them."""
    state = jax.eval_shape(lambda params: TrainState(jnp.int32(0), params, recipe.optimiser().init(params)), shapes)
    return jax.tree.map(
        lambda array, placed: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placed),
        state,
        sharding.state_shardings(state, mesh),
    )


def initial_state(params: Params, recipe: Recipe, mesh: Mesh) -> TrainState:
    """Born sharded: no device ever holds more than its share."""
    shardings = jax.tree.map(lambda array: array.sharding, abstract_state(params, recipe, mesh))
    create = jax.jit(
        lambda params: TrainState(jnp.int32(0), params, recipe.optimiser().init(params)), out_shardings=shardings
    )
    return create(sharding.place(params, shardings.params))
