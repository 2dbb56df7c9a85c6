"""Ways to steer XLA's CPU backend. None changes a result, and an accelerator's compiler is left to itself."""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")
FEW_ROWS = 16


def computed_once(x: T) -> T:
    """Pins a value in memory. XLA would otherwise compute it anew, from far back, in each loop that reads it.

    It takes effect in programs compiled with `runtime.compiler_options`.
    """
    return jax.lax.optimization_barrier(x) if on_cpu() else x


def on_cpu() -> bool:
    """Tells whether the program being traced is for a CPU. Its mesh may be of devices that this machine lacks."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device.platform if device else jax.default_backend()) == "cpu"


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def float32_product(spec: str, left: Array, right: Array) -> Array:
    """XLA's fast kernels for the CPU take no sum over both factors' rows, which a weight's gradient is."""
    left_axes, right_axes, result_axes = axes_of(spec)
    if left_axes[0] == right_axes[0]:
        return jnp.einsum(left_axes[::-1] + spec[2:], computed_once(left.T), right)
    if left_axes[1] == right_axes[1] and len(left) <= FEW_ROWS:
        # The kernels first copy their right factor, so for a few tokens' logits the vocabulary goes on the left.
        swapped = f"{right_axes},{left_axes[::-1]}->{result_axes[::-1]}"
        return computed_once(jnp.einsum(swapped, right, computed_once(left.T))).T
    return jnp.einsum(spec, left, right)


@float32_product.defjvp
def _derivative(spec: str, factors: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    left, right = factors
    of_right = jnp.einsum(spec[1::-1] + spec[2:], computed_once(left.T), tangents[1])
    return float32_product(spec, left, right), jnp.einsum(spec, tangents[0], right) + of_right


def bfloat16_product(spec: str, left: Array, right: Array) -> Array:
    """XLA's bfloat16 kernels write only float32, and have the same limit as its float32 ones."""
    left_axes, right_axes, result_axes = axes_of(spec)
    if left.ndim == 2 and left_axes[0] == right_axes[0]:
        first, second = (left, right) if result_axes[0] in left_axes else (right, left)
        return jnp.matmul(computed_once(first.T), second, preferred_element_type=jnp.float32)
    return jnp.einsum(spec, left, right, preferred_element_type=jnp.float32)


def axes_of(spec: str) -> list[str]:
    return spec.replace("->", ",").split(",")
