"""Ways to steer XLA's CPU backend. None changes a result, and an accelerator's compiler is left to itself."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


def for_each_token(vector: Array, tokens: int) -> Array:
    """Broadcasts a bias or a scale to [tokens, width]."""
    # As a product, its gradient is a product too: XLA's CPU takes twenty times longer to sum over rows.
    return jnp.einsum("t,w->tw", jnp.ones(tokens), vector) if _on_cpu() else vector


def computed_once(x: Array) -> Array:
    """XLA would work out the residual stream anew, from far back, in each loop that reads it.

    It takes effect in programs compiled with `runtime.keeping_barriers()`.
    """
    return jax.lax.optimization_barrier(x) if _on_cpu() else x


def recomputed(function: Callable[[nn.Module, Array], Array]) -> Callable[[nn.Module, Array], Array]:
    """Keeps only the input for the backward pass. A CPU's compiler does not trade time for memory by itself."""
    return nn.remat(function) if _on_cpu() else function


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"
