"""The LSTM's cell, a whole layer of it, and a stack that is fed its decoder's last output (Luong et al., 2015).

A stack's weights are under "0", "1" and so on. Its first layer's `input` reads the word, and its `recurrent` the rest.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ceg_jax.baselines.recurrence import Multiply
from ceg_jax.nn.cpu import computed_once
from ceg_jax.nn.layers import linear
from ceg_jax.nn.ops import einsum
from ceg_jax.settings import Compute
from ceg_jax.storage.tensors import Params


class LstmState(NamedTuple):
    hidden: Array
    cell: Array


# The backward pass works the gates out again, which is cheaper than storing each.
@functools.partial(jax.checkpoint, prevent_cse=False)
def lstm(gates: Array, cell: Array) -> LstmState:
    """`gates` is [..., 4 x width], in PyTorch's order."""
    write, keep, new, show = jnp.split(gates, 4, axis=-1)
    cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(write) * jnp.tanh(new)
    return LstmState(jax.nn.sigmoid(show) * jnp.tanh(cell), cell)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def lstm_layer(compute: Compute, layer: Params, x: Array, goes_on: Array) -> LstmState:
    """Every state over `x`, [steps, rows, inputs]. A row starts from zero where `goes_on`, [steps, rows, 1], is false.

    The derivative is written out so that one array holds the inputs' share of the gates, then the gates, then their
    gradient. JAX's own keeps five, and a CPU pays for each page of them at every training step.
    """
    return _forward(compute, layer, x, goes_on)[0]


def _forward(compute: Compute, layer: Params, x: Array, goes_on: Array) -> tuple[LstmState, Any]:
    recurrent = layer["recurrent"]["kernel"].astype(compute.dtype)

    def step(carry: Any, index: Array) -> tuple[Any, LstmState]:
        gates, before = carry[0], LstmState(*(array * goes_on[index] for array in carry[1]))
        own = computed_once(gates[index] + layer["input"]["bias"] + _times(before.hidden, recurrent, compute))
        state = lstm(own, before.cell)
        return (gates.at[index].set(own), state), state

    start = _times(x, layer["input"]["kernel"], compute), LstmState(*jnp.zeros((2, x.shape[1], len(recurrent))))
    (gates, _), states = jax.lax.scan(step, start, jnp.arange(len(x)))
    return states, (layer, x, goes_on, gates, states)


def _backward(compute: Compute, saved: Any, of_states: LstmState) -> tuple[Params, Array, None]:
    layer, x, goes_on, gates, states = saved
    back = computed_once(layer["recurrent"]["kernel"].astype(compute.dtype).T)
    goes_on = goes_on.at[0].set(False)

    def step(carry: Any, index: Array) -> tuple[Any, None]:
        gates, later = carry
        of_state = jax.tree.map(lambda own, passed: own[index] + passed, of_states, later)
        of_gates, of_cell = computed_once(
            jax.vjp(lstm, gates[index], states.cell[index - 1] * goes_on[index])[1](of_state)
        )
        earlier = LstmState(_times(of_gates, back, compute) * goes_on[index], of_cell * goes_on[index])
        return (gates.at[index].set(of_gates), earlier), None

    nothing = LstmState(*(jnp.zeros_like(array[0]) for array in states))
    of_gates = jax.lax.scan(step, (gates, nothing), jnp.arange(len(x)), reverse=True)[0][0]
    flat = jax.lax.collapse(of_gates, 0, 2)

    def of_kernel(rows: Array) -> Array:
        return einsum("ti,to->io", jax.lax.collapse(rows, 0, 2), flat, compute, "float32")

    of_layer = {
        "input": {"kernel": of_kernel(x), "bias": jnp.ones(len(flat)) @ flat},
        "recurrent": {"kernel": of_kernel(jnp.roll(states.hidden, 1, axis=0) * goes_on)},
    }
    return of_layer, _times(of_gates, layer["input"]["kernel"].T, compute), None


lstm_layer.defvjp(_forward, _backward)


def _times(x: Array, matrix: Array, compute: Compute) -> Array:
    return linear({"kernel": matrix}, x, compute)


class DecoderState(NamedTuple):
    layers: list[LstmState]
    attended: Array  # the last step's output


def stack_matrices(stack: Params) -> dict[str, Array]:
    return {
        **{f"recurrent {number}": layer["recurrent"]["kernel"] for number, layer in stack.items()},
        **{f"input {number}": layer["input"]["kernel"] for number, layer in stack.items() if number != "0"},
    }


def stack_biases(stack: Params) -> list[Array]:
    return [stack[str(number)]["input"]["bias"] for number in range(1, len(stack))]


def advance_stack(
    multiply: Multiply, biases: Sequence[Array], state: DecoderState, gates: Array, kept: Sequence[Array] = ()
) -> list[LstmState]:
    """`gates` is the word's share of the first layer's. `kept` is the factors of any dropout between layers."""
    first, *others = state.layers
    layers = [lstm(gates + multiply("recurrent 0", jnp.concatenate([state.attended, first.hidden], -1)), first.cell)]
    for number, (before, bias) in enumerate(zip(others, biases, strict=True), 1):
        below = layers[-1].hidden * kept[number - 1] if kept else layers[-1].hidden
        gates = multiply(f"input {number}", below) + multiply(f"recurrent {number}", before.hidden)
        layers.append(lstm(gates + bias, before.cell))
    return layers
