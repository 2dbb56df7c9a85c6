"""An incremental encoder: each sentence is decoded in turn, attending to the last one's states and graph vectors."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ceg_jax.baselines.iega.batch import Sentences
from ceg_jax.baselines.lstm import DecoderState, LstmState, advance_stack, lstm_layer, stack_biases, stack_matrices
from ceg_jax.baselines.recurrence import Multiply, multiplier, recur
from ceg_jax.batching.packing import NOTHING
from ceg_jax.nn.dropout import dropped
from ceg_jax.nn.layers import linear, new_linear
from ceg_jax.nn.ops import MASKED
from ceg_jax.settings import Compute
from ceg_jax.storage.tensors import Params

RELATION_ROWS = 64
EMBEDDING_DEVIATION = 0.3


class Memory(NamedTuple):
    """Of one sentence of each story."""

    states: Array  # [stories, length, width]
    vectors: Array  # [stories, length, 2 x word width]
    mask: Array  # [stories, length]


def random_params(key: Array, vocabulary: int, word_width: int, width: int, layers: int) -> Params:
    keys = iter(jax.random.split(key, 4 * layers + 11))

    def new(inputs: int, outputs: int, bias: bool = False) -> Params:
        return new_linear(next(keys), inputs, outputs, bias=bias)

    def layer(inputs: int, recurrent: int) -> Params:
        keeping = jnp.array([0.0, 1, 0, 0]).repeat(width)
        return {"input": new(inputs, 4 * width) | {"bias": keeping}, "recurrent": new(recurrent, 4 * width)}

    return {
        "embedding": EMBEDDING_DEVIATION * jax.random.normal(next(keys), (vocabulary, word_width)),
        "relations": EMBEDDING_DEVIATION * jax.random.normal(next(keys), (RELATION_ROWS, word_width)),
        "of_relation": new(word_width, word_width, bias=True),
        "of_ends": new(2 * word_width, word_width, bias=True),
        "encoder": {str(n): layer(width if n else word_width, width) for n in range(layers)},
        "decoder": {str(n): layer(width if n else word_width, width if n else 2 * width) for n in range(layers)},
        "state_query": new(width, width),
        "graph_query": new(width, 2 * word_width),
        "graph_value": new(2 * word_width, width),
        "with_states": new(2 * width, width),
        "with_graph": new(2 * width, width),
        "combine": new(2 * width, width),
        "output": new(width, vocabulary, bias=True),
    }


@dataclass(frozen=True)
class Iega:
    params: Params
    start: int  # the token
    compute: Compute
    dropout: float = 0.0
    key: Array | None = None

    def read(self, contexts: Sentences, endings: Array | None = None) -> tuple[Memory, DecoderState, Array]:
        """Returns what the next sentence starts from, and the outputs after the first: [sentences, length, stories,
        width].
        """
        words, vectors = contexts.words.swapaxes(0, 1), self.graph_vectors(contexts).swapaxes(0, 1)
        if endings is not None:
            words, vectors = jnp.concatenate([words, endings[None]]), jnp.pad(vectors, [(0, 1), *[(0, 0)] * 3])
        shifted = jnp.roll(words[1:], 1, axis=-1).at[..., 0].set(self.start)
        inputs = words[1:] != NOTHING, self._embed(shifted.swapaxes(1, 2), "later"), vectors[1:]
        matrices = self.matrices()

        def sentence(before: tuple[Memory, DecoderState], inputs: Any) -> tuple[Any, Array]:
            (memory, state), (mask, x, vectors) = before, inputs
            gates, shared = self._linear(self.params["decoder"]["0"]["input"], x), self._shared(memory)
            states = recur(_step, self.compute, matrices | _attended(memory), shared, state, gates)
            after = Memory(states.attended.swapaxes(0, 1), vectors, mask), _closing(states.layers, mask)
            # A story with fewer sentences than its neighbours waits for its ending.
            return jax.tree.map(functools.partial(jax.vmap(jnp.where), mask[:, 0]), after, before), states.attended

        (memory, state), outputs = jax.lax.scan(sentence, self._first(words[0], vectors[0]), inputs)
        return memory, state, outputs

    def graph_vectors(self, contexts: Sentences) -> Array:
        """Attends over each word's triples, to give [stories, sentences, length, 2 x word width]."""
        params, exists = self.params, contexts.tails != NOTHING
        heads, tails = params["embedding"][contexts.heads], params["embedding"][contexts.tails]
        for_heads, for_tails = jnp.split(params["of_ends"]["kernel"], 2)
        of_heads = self._linear(params["of_ends"] | {"kernel": for_heads}, heads)
        ends = jnp.tanh(of_heads[..., None, :] + self._linear({"kernel": for_tails}, tails))
        scores = jnp.sum(self._linear(params["of_relation"], params["relations"])[contexts.relations] * ends, axis=-1)
        weights = jax.nn.softmax(jnp.where(exists, scores, MASKED)) * exists
        return jnp.concatenate([heads * exists[..., :1], jnp.sum(weights[..., None] * tails, axis=-2)], axis=-1)

    def matrices(self) -> dict[str, Array]:
        """The output is linear in the state and the two contexts, so its four matrices are folded into one."""
        names = ("state_query", "graph_query", "graph_value", "with_states", "with_graph", "combine")
        kernels = {name: self.params[name]["kernel"] for name in names}
        through_graph, through_states = (
            jnp.split(self._linear({"kernel": half}, kernels[name]), 2)
            for name, half in zip(("with_graph", "with_states"), jnp.split(kernels["combine"], 2), strict=True)
        )
        of_vectors = self._linear({"kernel": through_graph[1]}, kernels["graph_value"])
        return stack_matrices(self.params["decoder"]) | {
            "query": jnp.concatenate([kernels["state_query"], kernels["graph_query"]], axis=1),
            "output": jnp.concatenate([through_graph[0] + through_states[0], through_states[1], of_vectors]),
        }

    def step(self, matrices: dict[str, Array], memory: Memory, state: DecoderState, ids: Array) -> DecoderState:
        gates = self._linear(self.params["decoder"]["0"]["input"], self._embed(ids, "later"))
        return _step(multiplier(matrices | _attended(memory), self.compute), self._shared(memory), state, gates)[0]

    def logits(self, attended: Array) -> Array:
        return self._linear(self.params["output"], dropped(attended, self.key, self.dropout, "output"))

    def _first(self, words: Array, vectors: Array) -> tuple[Memory, DecoderState]:
        x, layers, mask = self._embed(words.T, "first"), [], words != NOTHING
        for number in range(len(self.params["encoder"])):
            layers.append(lstm_layer(self.compute, self.params["encoder"][str(number)], x, mask.T[..., None]))
            x = layers[-1].hidden
        return Memory(x.swapaxes(0, 1), vectors, mask), _closing(layers, mask)

    def _shared(self, memory: Memory) -> tuple[list[Array], Array]:
        return stack_biases(self.params["decoder"]), memory.mask

    def _embed(self, ids: Array, place: str) -> Array:
        return dropped(self.params["embedding"][ids], self.key, self.dropout, place)

    def _linear(self, layer: Params, x: Array) -> Array:
        return linear(layer, x, self.compute)


def _closing(layers: list[LstmState], mask: Array) -> DecoderState:
    """Returns the state after each story's last word, from states of [length, stories, width]."""
    finals = jax.tree.map(lambda array: array[mask.sum(axis=1) - 1, jnp.arange(len(mask))], layers)
    return DecoderState(finals, jnp.zeros_like(finals[0].hidden))


def _attended(memory: Memory) -> dict[str, Array]:
    values = {"states": memory.states, "vectors": memory.vectors}
    return values | {f"keys of {name}": array.swapaxes(1, 2) for name, array in values.items()}


def _step(multiply: Multiply, shared: Any, state: DecoderState, gates: Array) -> tuple[DecoderState, DecoderState]:
    biases, mask = shared
    layers = advance_stack(multiply, biases, state, gates)
    top = layers[-1].hidden
    queries = zip(("states", "vectors"), jnp.split(multiply("query", top), [top.shape[-1]], axis=-1), strict=True)
    contexts = [
        multiply(name, jax.nn.softmax(jnp.where(mask, multiply(f"keys of {name}", query), MASKED)))
        for name, query in queries
    ]
    state = DecoderState(layers, multiply("output", jnp.concatenate([top, *contexts], axis=-1)))
    return state, state
