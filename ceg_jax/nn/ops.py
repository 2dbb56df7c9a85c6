"""Products in the model's compute type, and other operations on arrays."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ceg_jax.nn.cpu import axes_of, bfloat16_product, float32_product, on_cpu
from ceg_jax.settings import Compute

MASKED = -1e30  # the logit of what attention may not see; it is finite, so that a row of padding gives no NaN


def einsum(spec: str, left: Array, right: Array, compute: Compute, dtype: str | None = None) -> Array:
    """einsum of two arrays, rounded to the compute type. The result has that type too, unless `dtype` is given."""
    if compute.dtype == "float32":
        if on_cpu() and left.ndim == 2:
            return float32_product(spec, left, right)
        return jnp.einsum(spec, left, right, precision=compute.precision)
    return _rounded_product(spec, dtype or compute.dtype, left, right)


def rounded_weights(params: Any, compute: Compute) -> Any:
    """Rounds the layers' matrices once, where decoding would otherwise round them at every token."""
    return jax.tree.map_with_path(
        lambda path, array: array.astype(compute.dtype) if path[-1].key == "kernel" else array, params
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _rounded_product(spec: str, dtype: str, left: Array, right: Array) -> Array:
    """Both factors are bfloat16 in the backward pass too, and a float32 weight gets a float32 gradient."""
    left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    if on_cpu():
        return bfloat16_product(spec, left, right).astype(dtype)
    return jnp.einsum(spec, left, right, preferred_element_type=dtype)


def _forward(spec: str, dtype: str, left: Array, right: Array) -> tuple[Array, tuple[Array, Array]]:
    return _rounded_product(spec, dtype, left, right), (left, right)


def _backward(spec: str, _: str, factors: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    left, right = factors
    left_axes, right_axes, result_axes = axes_of(spec)
    return (
        _rounded_product(f"{result_axes},{right_axes}->{left_axes}", left.dtype.name, gradient, right),
        _rounded_product(f"{left_axes},{result_axes}->{right_axes}", right.dtype.name, left, gradient),
    )


_rounded_product.defvjp(_forward, _backward)


def take_each(tables: Array, indices: Array) -> Array:
    """Both start with the same axis, such as the packs': each table gives its own rows."""
    return jax.vmap(lambda table, chosen: table[chosen])(tables, indices)
