"""An LSTM encoder and an LSTM decoder with attention and input feeding (Luong et al., 2015).

A *pack* is a row of the encoder, which may hold several contexts. The decoder has a row for each of them.
"""

import functools
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ceg_jax.nn.compute import Compute
from ceg_jax.nn.cpu_hints import for_each_token
from ceg_jax.nn.dense import Affine
from ceg_jax.nn.dropout import Noise
from ceg_jax.nn.kernels.attention import MASKED
from ceg_jax.nn.products import product
from ceg_jax.nn.recurrence import LstmState, Multiply, lstm, multiplier, recur
from ceg_jax.nn.tensors import Params

INITIAL_RANGE = 0.1


class Memory(NamedTuple):
    states: Array  # [packs, length, width]
    mask: Array  # [packs, stories a pack, length]


class DecoderState(NamedTuple):
    layers: list[LstmState]
    attended: Array  # the last step's output, which is fed back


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
    return optax.tree.random_like(
        key, zeros, functools.partial(jax.random.uniform, minval=-INITIAL_RANGE, maxval=INITIAL_RANGE)
    )


@dataclass(frozen=True)
class Seq2Seq:
    params: Params
    compute: Compute
    dropout: float = 0.0
    key: Array | None = None

    def encode(self, ids: Array, stories: Array, per_pack: int) -> tuple[Memory, DecoderState]:
        """`ids` and `stories` are [packs, length]."""
        mask = stories[:, None] == jnp.arange(per_pack)[:, None]
        lasts = jnp.where(mask, jnp.arange(ids.shape[1]), 0).max(axis=-1), jnp.arange(len(ids))[:, None]
        goes_on = (stories == jnp.roll(stories, 1, axis=1)).T[..., None]
        x, finals = self.params["embedding"][ids.T], []
        for number in range(len(self.params["encoder"])):
            layer = self.params["encoder"][str(number)]
            matrices = {"recurrent": layer["recurrent"]["kernel"]}
            empty = LstmState(*jnp.zeros((2, len(ids), len(matrices["recurrent"]))))
            gates = self._dense(layer["input"], self._drop(x, f"encoder {number}"))
            states = recur(_encoder_step, self.compute, matrices, (), empty, (gates, goes_on))
            x = states.hidden
            finals.append(LstmState(*(jax.lax.collapse(array[lasts], 0, 2) for array in states)))
        return Memory(x.swapaxes(0, 1), mask), DecoderState(finals, jnp.zeros_like(finals[0].hidden))

    def decode(self, memory: Memory, state: DecoderState, ids: Array) -> Array:
        """[steps, rows] to [steps, rows, width]."""
        shared = memory.mask, self._biases()
        return recur(_decoder_step, self.compute, self._matrices(memory), shared, state, self._inputs(ids))

    def step(self, memory: Memory, state: DecoderState, ids: Array) -> DecoderState:
        multiply = multiplier(self._matrices(memory), self.compute)
        return _decoder_step(multiply, (memory.mask, self._biases()), state, self._inputs(ids))[0]

    def logits(self, attended: Array) -> Array:
        return self._dense(self.params["output"], self._drop(attended, "output"))

    def _inputs(self, ids: Array) -> tuple[Array, list[Array]]:
        """What does not wait for the recurrence: the words' share of the first gates, and dropout between layers."""
        decoder = self.params["decoder"]
        gates = self._dense(decoder["0"]["input"], self._drop(self.params["embedding"][ids], "decoder 0"))
        ones = jnp.ones((*ids.shape, gates.shape[-1] // 4))
        return gates, [self._drop(ones, f"decoder {number}") for number in range(1, len(decoder))]

    def _matrices(self, memory: Memory) -> dict[str, Array]:
        decoder = self.params["decoder"]
        return {
            "scores": memory.states.swapaxes(1, 2),
            "context": memory.states,
            **{name: self.params[name]["kernel"] for name in ("query", "combine")},
            **{f"recurrent {number}": layer["recurrent"]["kernel"] for number, layer in decoder.items()},
            **{f"input {number}": layer["input"]["kernel"] for number, layer in decoder.items() if number != "0"},
        }

    def _biases(self) -> list[Array]:
        return [self.params["decoder"][str(n)]["input"]["bias"] for n in range(1, len(self.params["decoder"]))]

    def _dense(self, layer: Params, x: Array) -> Array:
        rows = product("ti,io->to", x.reshape(-1, x.shape[-1]), layer["kernel"], self.compute, "float32")
        return Affine(rows, layer["bias"]).summed().reshape(*x.shape[:-1], -1)

    def _drop(self, x: Array, place: str) -> Array:
        if self.key is None or not self.dropout:
            return x
        seed = jax.random.bits(jax.random.fold_in(self.key, zlib.crc32(place.encode())), (2,), jnp.uint32)
        return Noise(seed, self.dropout).drop(x)


def _encoder_step(multiply: Multiply, _: Any, state: LstmState, inputs: Any) -> tuple[LstmState, LstmState]:
    gates, goes_on = inputs
    state = lstm(gates + multiply("recurrent", state.hidden * goes_on), state.cell * goes_on)
    return state, state


def _decoder_step(multiply: Multiply, shared: Any, state: DecoderState, inputs: Any) -> tuple[DecoderState, Array]:
    (mask, biases), (gates, kept) = shared, inputs
    first, *others = state.layers
    layers = [lstm(gates + multiply("recurrent 0", jnp.concatenate([state.attended, first.hidden], -1)), first.cell)]
    for number, (before, bias, factor) in enumerate(zip(others, biases, kept, strict=True), 1):
        gates = multiply(f"input {number}", layers[-1].hidden * factor) + multiply(f"recurrent {number}", before.hidden)
        layers.append(lstm(gates + for_each_token(bias, len(gates)), before.cell))

    # s . (W m) as (s W) . m: an ending has fewer tokens than its context.
    top = layers[-1].hidden
    scores = multiply("scores", multiply("query", top))
    context = multiply("context", jax.nn.softmax(jnp.where(mask.reshape(scores.shape), scores, MASKED)))
    attended = jnp.tanh(multiply("combine", jnp.concatenate([top, context], axis=-1)))
    return DecoderState(layers, attended), attended
