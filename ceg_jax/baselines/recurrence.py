"""A scan whose weights get their gradients in one large product each, not in a small one at every step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ceg_jax.nn.cpu import computed_once
from ceg_jax.nn.ops import einsum
from ceg_jax.settings import Compute

# [rows, inputs] by the named matrix, which a step uses once. A stack of matrices has one for each row.
Multiply = Callable[[str, Array], Array]
Cell = Callable[[Multiply, Any, Any, Any], tuple[Any, Any]]  # (multiply, shared, carry, input) -> (carry, output)


def multiplier(matrices: dict[str, Array], compute: Compute) -> Multiply:
    return lambda name, rows: _times(rows, matrices[name], compute)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def recur(cell: Cell, compute: Compute, matrices: dict[str, Array], shared: Any, carry: Any, inputs: Any) -> Any:
    """Returns the cell's outputs over inputs of [steps, rows, ...]. It may use no array but those that it is given."""
    return jax.lax.scan(functools.partial(cell, multiplier(matrices, compute), shared), carry, inputs)[1]


def _forward(cell: Cell, compute: Compute, matrices: dict[str, Array], *operands: Any) -> tuple[Any, Any]:
    # Both ways round, once: a product with a transposed matrix would transpose it at every step.
    rounded = {name: matrix.astype(compute.dtype) for name, matrix in matrices.items()}
    both_ways = {name: (matrix, computed_once(matrix.swapaxes(-1, -2))) for name, matrix in rounded.items()}

    def run(probes: dict[str, Array], shared: Any, carry: Any, inputs: Any) -> tuple[Any, dict[str, Array]]:
        """A probe's gradient is its product's. Also returns what was multiplied."""

        def step(carry: Any, current: Any) -> tuple[Any, Any]:
            factors = {}

            def noting(name: str, rows: Array) -> Array:
                factors[name] = rows
                return _probed(compute, rows, both_ways[name], current[0][name])

            carry, output = cell(noting, shared, carry, current[1])
            return carry, (output, factors)

        return jax.lax.scan(step, carry, (probes, inputs))[1]

    steps, rows = jax.tree.leaves(operands[-1])[0].shape[:2]
    probes = {name: jnp.zeros((steps, rows, matrix.shape[-1])) for name, matrix in matrices.items()}
    outputs, backward, factors = jax.vjp(run, probes, *operands, has_aux=True)
    return outputs, (backward, matrices, factors)


def _backward(_: Cell, compute: Compute, saved: Any, gradient: Any) -> tuple[Any, ...]:
    backward, matrices, factors = saved
    of_products, *of_operands = backward(gradient)

    def of_matrix(matrix: Array, rows: Array, of_product: Array) -> Array:
        if matrix.ndim == 2:
            rows, of_product = (jax.lax.collapse(x, 0, 2) for x in (rows, of_product))
            return einsum("ti,to->io", rows, of_product, compute, "float32")
        rows, of_product = computed_once(rows.transpose(1, 2, 0)), computed_once(of_product.swapaxes(0, 1))
        return einsum("rit,rto->rio", rows, of_product, compute, "float32")

    return jax.tree.map(of_matrix, matrices, factors, of_products), *of_operands


recur.defvjp(_forward, _backward)


def _times(rows: Array, matrix: Array, compute: Compute) -> Array:
    if matrix.ndim == 2:
        return einsum("ti,io->to", rows, matrix, compute, "float32")
    return einsum("rti,rio->rto", rows[:, None], matrix, compute, "float32")[:, 0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _probed(compute: Compute, rows: Array, both_ways: tuple[Array, Array], probe: Array) -> Array:
    return _times(rows, both_ways[0], compute)


_probed.defvjp(
    lambda compute, rows, both_ways, _: (_times(rows, both_ways[0], compute), both_ways[1]),
    lambda compute, transposed, gradient: (_times(gradient, transposed, compute), None, gradient),
)
