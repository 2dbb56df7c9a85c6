"""LayerNorm with PyTorch's epsilon and two-pass variance, in float32 whatever the compute type."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from ceg_jax.nn.compute import Compute
from ceg_jax.nn.cpu_hints import computed_once, for_each_token, row_sums
from ceg_jax.nn.dense import Affine
from ceg_jax.nn.dropout import Seed, noise
from ceg_jax.nn.kernels.residual_norm import EPSILON, fused_residual_norm


class LayerNorm(nn.Module):
    width: int
    compute: Compute
    branch_dropout: float = 0.0

    def setup(self) -> None:
        self.scale = self.param("scale", nn.initializers.ones, (self.width,))
        self.bias = self.param("bias", nn.initializers.zeros, (self.width,))

    def __call__(self, x: Array) -> Array:
        y = standardise(x.reshape(-1, x.shape[-1]).astype(jnp.float32))
        y = y * for_each_token(self.scale, len(y)) + for_each_token(self.bias, len(y))
        return computed_once(y.astype(self.compute.dtype)).reshape(x.shape)

    def of_sum(self, x: Array, branch: Affine, seed: Seed) -> Array:
        """LayerNorm(x + dropout(branch)), which ends each part of a layer."""
        dropout = noise(self, seed, self.branch_dropout)
        if self.compute.fused:
            rows = x.reshape(branch.product.shape)
            return fused_residual_norm(rows, *branch, self.scale, self.bias, dropout).reshape(x.shape)
        return self(x + dropout.drop(branch.summed()).reshape(x.shape))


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
    return row_sums(rows) / rows.shape[-1]
