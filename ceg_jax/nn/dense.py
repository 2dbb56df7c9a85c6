"""A linear layer."""

from typing import NamedTuple

import flax.linen as nn
import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from ceg_jax.nn.compute import Compute
from ceg_jax.nn.cpu_hints import for_each_token
from ceg_jax.nn.products import product
from ceg_jax.nn.tensors import Params

INITIAL_WEIGHTS = nn.initializers.normal(0.02)
PROJECTED = "projected"  # names a layer's result, for jax.checkpoint


class Affine(NamedTuple):
    """A layer's result with its bias not yet added, so that the next kernel can add it, and sum its gradient."""

    product: Array  # [tokens, features]
    bias: Array

    def summed(self) -> Array:
        return checkpoint_name(_add_bias(*self), PROJECTED)


@jax.custom_jvp
def _add_bias(rows: Array, bias: Array) -> Array:
    """In the rows' own type, in which cuBLAS does it for free. The bias's gradient is still summed in float32."""
    return rows + bias.astype(rows.dtype)


@_add_bias.defjvp
def _derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    rows, bias = tangents
    return _add_bias(*primals), (rows + for_each_token(bias, len(rows))).astype(rows.dtype)


class Dense(nn.Module):
    features: int
    compute: Compute

    @nn.compact
    def __call__(self, x: Array) -> Affine:
        kernel = self.param("kernel", INITIAL_WEIGHTS, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        rows = product("ti,io->to", x.reshape(-1, x.shape[-1]), kernel, self.compute)
        return Affine(checkpoint_name(rows, PROJECTED), bias)


def linear(layer: Params, x: Array, compute: Compute) -> Array:
    """For a model that is no Flax module. `layer` has a kernel, and may have a bias. The result is float32."""
    rows = product("ti,io->to", x.reshape(-1, x.shape[-1]), layer["kernel"], compute, "float32")
    return (Affine(rows, layer["bias"]).summed() if "bias" in layer else rows).reshape(*x.shape[:-1], rows.shape[-1])


def new_linear(key: Array, inputs: int, outputs: int, *, bias: bool = False) -> Params:
    """As TensorFlow starts one."""
    layer = {"kernel": nn.initializers.glorot_uniform()(key, (inputs, outputs))}
    return layer | {"bias": jax.numpy.zeros(outputs)} if bias else layer
