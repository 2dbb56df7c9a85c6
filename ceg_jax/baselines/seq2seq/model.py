"""An LSTM encoder and an LSTM decoder with attention and input feeding (Luong et al., 2015).

A row may hold several stories, one after another. `stories` says whose each of its slots is.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ceg_jax.baselines.lstm import DecoderState, LstmState, advance_stack, lstm_layer, stack_biases, stack_matrices
from ceg_jax.baselines.recurrence import Multiply, multiplier, recur
from ceg_jax.nn.dropout import dropped
from ceg_jax.nn.layers import linear
from ceg_jax.nn.ops import MASKED
from ceg_jax.settings import Compute
from ceg_jax.storage.tensors import Params

INITIAL_RANGE, ZIPF_OFFSET = 0.1, 4.0


class Memory(NamedTuple):
    states: Array  # [rows, length, width]
    mask: Array  # [..., rows, length]


def random_params(key: Array, vocabulary: int, word_width: int, width: int, layers: int) -> Params:
    def dense(inputs: int, outputs: int) -> Params:
        return {"kernel": jnp.zeros((inputs, outputs)), "bias": jnp.zeros(outputs)}

    def layer(inputs: int, recurrent: int) -> Params:
        return {"input": dense(inputs, 4 * width), "recurrent": {"kernel": jnp.zeros((recurrent, 4 * width))}}

    zeros = {
        "embedding": jnp.zeros((vocabulary, word_width)),
        "encoder": {str(n): layer(width if n else word_width, width) for n in range(layers)},
        "decoder": {str(n): layer(width if n else word_width, width if n else 2 * width) for n in range(layers)},
        "query": {"kernel": jnp.zeros((width, width))},
        "combine": {"kernel": jnp.zeros((2 * width, width))},
        "output": dense(width, vocabulary),
    }
    params = optax.tree.random_like(
        key, zeros, functools.partial(jax.random.uniform, minval=-INITIAL_RANGE, maxval=INITIAL_RANGE)
    )
    # If these two start as small as the rest, the first epoch teaches little but how common each word is.
    params["embedding"] = jax.random.normal(key, (vocabulary, word_width))
    params["output"]["bias"] = -jnp.log(jnp.arange(vocabulary) + ZIPF_OFFSET)  # the commonest words come first
    return params


@dataclass(frozen=True)
class Seq2Seq:
    params: Params
    compute: Compute
    dropout: float = 0.0
    key: Array | None = None

    def encode(self, ids: Array, stories: Array, readers: Array) -> tuple[Memory, DecoderState]:
        """`ids` and `stories` are [length, rows]. Gives what each story in `readers`, [..., rows], starts from."""
        mask = readers[..., None] == stories.T
        lasts = jnp.where(mask, jnp.arange(len(ids)), 0).max(axis=-1), jnp.arange(ids.shape[1])
        x, finals = self.params["embedding"][ids], []
        for number in range(len(self.params["encoder"])):
            layer = self.params["encoder"][str(number)]
            states = lstm_layer(self.compute, layer, self._drop(x, f"encoder {number}"), _goes_on(stories))
            x = states.hidden
            finals.append(LstmState(*(array[lasts] for array in states)))
        return Memory(x.swapaxes(0, 1), mask), DecoderState(finals, jnp.zeros_like(finals[0].hidden))

    def decode(self, memory: Memory, starts: DecoderState, ids: Array, stories: Array) -> Array:
        """Maps [steps, rows] to [steps, rows, width]. `memory` and `starts` are what `encode` gave these `stories`."""
        first = jax.tree.map(lambda array: jnp.zeros_like(array[0]), starts)
        inputs = _goes_on(stories), starts, (memory.mask, *self._inputs(ids))
        return recur(
            _restarting_step, self.compute, self._matrices(memory), stack_biases(self.params["decoder"]), first, inputs
        )

    def step(self, memory: Memory, state: DecoderState, ids: Array) -> DecoderState:
        multiply = multiplier(self._matrices(memory), self.compute)
        inputs = memory.mask, *self._inputs(ids)
        return _decoder_step(multiply, stack_biases(self.params["decoder"]), state, inputs)[0]

    def logits(self, attended: Array) -> Array:
        return linear(self.params["output"], self._drop(attended, "output"), self.compute)

    def _inputs(self, ids: Array) -> tuple[Array, list[Array]]:
        """Returns what does not wait for the recurrence: the words' share of the first gates, and dropout between
        layers.
        """
        decoder = self.params["decoder"]
        gates = linear(decoder["0"]["input"], self._drop(self.params["embedding"][ids], "decoder 0"), self.compute)
        ones = jnp.ones((*ids.shape, gates.shape[-1] // 4))
        return gates, [self._drop(ones, f"decoder {number}") for number in range(1, len(decoder))]

    def _matrices(self, memory: Memory) -> dict[str, Array]:
        return {
            "scores": memory.states.swapaxes(1, 2),
            "context": memory.states,
            **{name: self.params[name]["kernel"] for name in ("query", "combine")},
            **stack_matrices(self.params["decoder"]),
        }

    def _drop(self, x: Array, place: str) -> Array:
        return dropped(x, self.key, self.dropout, place)


def _goes_on(stories: Array) -> Array:
    """Returns a mask of [steps, rows, 1] that is false where a story begins."""
    return (stories == jnp.roll(stories, 1, axis=0)).at[0].set(False)[..., None]


def _restarting_step(multiply: Multiply, biases: Any, state: DecoderState, inputs: Any) -> tuple[DecoderState, Array]:
    goes_on, start, inputs = inputs
    return _decoder_step(multiply, biases, jax.tree.map(functools.partial(jnp.where, goes_on), state, start), inputs)


def _decoder_step(multiply: Multiply, biases: Any, state: DecoderState, inputs: Any) -> tuple[DecoderState, Array]:
    mask, gates, kept = inputs
    layers = advance_stack(multiply, biases, state, gates, kept)

    # s . (W m) as (s W) . m: an ending has fewer tokens than its context.
    top = layers[-1].hidden
    scores = multiply("scores", multiply("query", top))
    context = multiply("context", jax.nn.softmax(jnp.where(mask, scores, MASKED)))
    attended = jnp.tanh(multiply("combine", jnp.concatenate([top, context], axis=-1)))
    return DecoderState(layers, attended), attended
