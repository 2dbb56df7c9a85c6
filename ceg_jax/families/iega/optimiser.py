"""IE+GA's SGD, which slows down after an epoch that is worse than each of the last three."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

MOMENTUM, DECAY, EPOCHS_REMEMBERED = 0.9, 0.95, 3


class Progress(NamedTuple):
    steps: Array
    total: Array  # of this epoch's losses on endings
    earlier: Array
    rate_scale: Array


def slowing_sgd(rate: optax.Schedule, steps_per_epoch: int) -> optax.GradientTransformation:
    def init(_: Any) -> Progress:
        never = jnp.full(EPOCHS_REMEMBERED, jnp.finfo(jnp.float32).max)
        return Progress(jnp.int32(0), jnp.float32(0), never, jnp.float32(1))

    def update(updates: Any, state: Any, params: Any = None, **given: Any) -> tuple[Any, Progress]:
        total, is_over = state.total + given["terms"]["ending"], (state.steps + 1) % steps_per_epoch == 0
        return jax.tree.map(lambda array: array * state.rate_scale, updates), Progress(
            steps=state.steps + 1,
            total=jnp.where(is_over, 0, total),
            earlier=jnp.where(is_over, jnp.append(state.earlier[1:], total), state.earlier),
            rate_scale=state.rate_scale * jnp.where(is_over & (total > state.earlier.max()), DECAY, 1),
        )

    return optax.chain(optax.sgd(rate, MOMENTUM), optax.GradientTransformationExtraArgs(init, update))
