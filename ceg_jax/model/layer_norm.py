"""LayerNorm with PyTorch's epsilon and two-pass variance, in float32 whatever the compute type."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from ceg_jax.model.config import Compute
from ceg_jax.model.cpu_hints import computed_once, for_each_token

EPSILON = 1e-5


class LayerNorm(nn.Module):
    compute: Compute

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        y = standardise(x.reshape(-1, x.shape[-1]).astype(jnp.float32))
        y = y * for_each_token(scale, len(y)) + for_each_token(bias, len(y))
        return computed_once(y.astype(self.compute.dtype)).reshape(x.shape)


@jax.custom_jvp
def standardise(x: Array) -> Array:
    """Gives each row mean 0 and variance 1. Its derivative is written out, so that it needs the result and not `x`."""
    return _with_inverse_deviation(x)[0]


@standardise.defjvp
def _derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y, inverse_deviation = _with_inverse_deviation(*primals)
    change = computed_once(*tangents) * inverse_deviation
    return y, computed_once(change - _mean(change) - y * _mean(change * y))


def _with_inverse_deviation(x: Array) -> tuple[Array, Array]:
    x = computed_once(x)
    centred = x - _mean(x)
    inverse_deviation = jax.lax.rsqrt(_mean(jnp.square(centred)) + EPSILON)
    return computed_once(centred * inverse_deviation), inverse_deviation


def _mean(rows: Array) -> Array:
    return rows.mean(axis=-1, keepdims=True)
