"""A Transformer layer's two products and the activation between them."""

import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from ceg_jax.nn.compute import Compute
from ceg_jax.nn.cpu_hints import recomputed
from ceg_jax.nn.dense import Affine, Dense
from ceg_jax.nn.dropout import Noise, Seed, noise


def gelu(x: Array) -> Array:
    """The exact GELU, not the tanh approximation that is JAX's default."""
    return 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2)))


# The backward pass needs only `hidden`, and none of the float32 steps.
@functools.partial(jax.checkpoint, static_argnums=0)
def _activate(name: str, hidden: Array, dropout: Noise) -> Array:
    activations: dict[str, Callable[[Array], Array]] = {"gelu": gelu, "gelu_new": jax.nn.gelu, "relu": jax.nn.relu}
    return dropout.drop(activations[name](hidden.astype(jnp.float32))).astype(hidden.dtype)


class FeedForward(nn.Module):
    hidden: int
    activation: str  # as transformers names it
    dropout: float
    compute: Compute

    @nn.compact
    def __call__(self, x: Array, seed: Seed) -> Affine:
        dropout = noise(self, seed, self.dropout)

        def narrow(_: nn.Module, hidden: Array) -> Affine:
            return Dense(x.shape[-1], self.compute, name="down")(_activate(self.activation, hidden, dropout))

        return recomputed(narrow)(self, Dense(self.hidden, self.compute, name="up")(x).summed())
