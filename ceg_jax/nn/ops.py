"""Products in the model's compute type, and other operations on arrays."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ceg_jax.nn.cpu import computed_once, on_cpu
from ceg_jax.settings import Compute

MASKED = -1e30  # the logit of what attention may not see; it is finite, so that a row of padding gives no NaN


def einsum(spec: str, left: Array, right: Array, compute: Compute, dtype: str | None = None) -> Array:
    """einsum of two arrays, rounded to the compute type. The result has that type too, unless `dtype` is given."""
    if compute.dtype == "float32":
        if on_cpu() and left.ndim == 2:
            return _cpu_product(spec, left, right)
        return jnp.einsum(spec, left, right, precision=compute.precision)
    return _half_product(spec, dtype or compute.dtype, left, right)


def rounded_weights(params: Any, compute: Compute) -> Any:
    """Rounds the layers' matrices once, where decoding would otherwise round them at every token."""
    return jax.tree.map_with_path(
        lambda path, array: array.astype(compute.dtype) if path[-1].key == "kernel" else array, params
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cpu_product(spec: str, left: Array, right: Array) -> Array:
    """XLA's fast kernels for the CPU take no sum over both factors' rows, which a weight's gradient is."""
    left_axes, right_axes, _ = _axes(spec)
    if left_axes[0] == right_axes[0]:
        return jnp.einsum(left_axes[::-1] + spec[2:], computed_once(left.T), right)
    return jnp.einsum(spec, left, right)


@_cpu_product.defjvp
def _derivative(spec: str, factors: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    left, right = factors
    of_right = jnp.einsum(spec[1::-1] + spec[2:], computed_once(left.T), tangents[1])
    return _cpu_product(spec, left, right), jnp.einsum(spec, tangents[0], right) + of_right


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _half_product(spec: str, dtype: str, left: Array, right: Array) -> Array:
    """Both factors are bfloat16 in the backward pass too, and a float32 weight gets a float32 gradient."""
    left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    if not on_cpu():
        return jnp.einsum(spec, left, right, preferred_element_type=dtype)
    # XLA's bfloat16 kernels for the CPU only write float32, and leave a sum over both factors' rows to float32's.
    left_axes, right_axes, result_axes = _axes(spec)
    if left.ndim == 2 and left_axes[0] == right_axes[0]:
        first, second = (left, right) if result_axes[0] in left_axes else (right, left)
        return jnp.matmul(computed_once(first.T), second, preferred_element_type=jnp.float32).astype(dtype)
    return jnp.einsum(spec, left, right, preferred_element_type=jnp.float32).astype(dtype)


def _axes(spec: str) -> list[str]:
    return spec.replace("->", ",").split(",")


def _forward(spec: str, dtype: str, left: Array, right: Array) -> tuple[Array, tuple[Array, Array]]:
    return _half_product(spec, dtype, left, right), (left, right)


def _backward(spec: str, _: str, factors: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    left, right = factors
    left_axes, right_axes, result_axes = _axes(spec)
    return (
        _half_product(f"{result_axes},{right_axes}->{left_axes}", left.dtype.name, gradient, right),
        _half_product(f"{left_axes},{result_axes}->{right_axes}", right.dtype.name, left, gradient),
    )


_half_product.defvjp(_forward, _backward)


def take_each(tables: Array, indices: Array) -> Array:
    """Both start with the same axis, such as the packs': each table gives its own rows."""
    return jax.vmap(lambda table, chosen: table[chosen])(tables, indices)
