"""A stack of LSTMs that is fed its decoder's last output beside each word (Luong et al., 2015), for use in `recur`.

Its weights are under "0", "1" and so on. The first layer's `input` reads the word, and its `recurrent` the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ceg_jax.nn.cpu_hints import for_each_token
from ceg_jax.nn.lstm import LstmState, lstm
from ceg_jax.nn.recurrence import Multiply
from ceg_jax.nn.tensors import Params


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
        layers.append(lstm(gates + for_each_token(bias, len(gates)), before.cell))
    return layers
