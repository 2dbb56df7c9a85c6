"""Ways to steer XLA's CPU backend. None changes a result, and an accelerator's compiler is left to itself."""

from collections.abc import Callable
from typing import TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")


def for_each_token(vector: Array, tokens: int) -> Array:
    """Broadcasts a bias or a scale to [tokens, width]."""
    # As a product, its gradient is a product too: XLA's CPU takes twenty times longer to sum over rows.
    return jnp.einsum("t,w->tw", jnp.ones(tokens), vector) if on_cpu() else vector


def row_sums(x: Array) -> Array:
    """Over the last axis, which is kept. XLA's CPU makes a sum several slow loops, and a product one call."""
    return (x @ jnp.ones(x.shape[-1], x.dtype))[..., None] if on_cpu() else x.sum(axis=-1, keepdims=True)


def highest(x: Array) -> Array:
    """The argmax over the last axis, which is kept. XLA's CPU is quicker at top_k."""
    return jax.lax.top_k(x, 1)[1] if on_cpu() else x.argmax(axis=-1, keepdims=True)


def computed_once(x: T) -> T:
    """XLA would work out the residual stream anew, from far back, in each loop that reads it.

    It takes effect in programs compiled with `runtime.compiler_options`.
    """
    return jax.lax.optimization_barrier(x) if on_cpu() else x


def recomputed(function: Callable[[nn.Module, Array], T]) -> Callable[[nn.Module, Array], T]:
    """Keeps only the input for the backward pass. A CPU's compiler does not trade time for memory by itself."""
    return nn.remat(function) if on_cpu() else function


def on_cpu() -> bool:
    """Whether the program being traced is for a CPU. Its mesh may be of devices that this machine lacks."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device.platform if device else jax.default_backend()) == "cpu"
