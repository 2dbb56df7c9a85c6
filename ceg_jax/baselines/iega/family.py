"""IE+GA as a family."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from pydantic import Field

from ceg_jax.baselines.iega.batch import IegaBatch, IegaPacker, LinkedContexts, LinkedPairs, Sentences
from ceg_jax.baselines.iega.model import Iega, Memory, random_params
from ceg_jax.baselines.lstm import DecoderState
from ceg_jax.baselines.simple import recurrent_continuation
from ceg_jax.baselines.word_vectors import VectorFamily
from ceg_jax.batching.packing import NOTHING, round_up
from ceg_jax.batching.pairs import Pairs
from ceg_jax.batching.ragged import Ragged, offsets_of, ranks_among_equals
from ceg_jax.data.cache import Arrays
from ceg_jax.data.graphs import Graph
from ceg_jax.data.lemmas import lemma
from ceg_jax.data.records import Story
from ceg_jax.decoding.search import StepFunction
from ceg_jax.nn.loss import Term, token_nats
from ceg_jax.settings import Size
from ceg_jax.storage.tensors import Params

TRIPLES_A_WORD = 10
LAST_SENTENCE_TERM = 4  # later sentences of a longer context share it
MOMENTUM, DECAY, EPOCHS_REMEMBERED = 0.9, 0.95, 3


class _Search(NamedTuple):
    memory: Memory
    state: DecoderState
    is_writing: Array
    stand_in: Array  # the word that is printed if the unknown token was the likeliest, or else NOTHING


@dataclass(frozen=True, eq=False)
class IegaFamily(VectorFamily):
    @dataclass(frozen=True)
    class Options:
        vocabulary: Annotated[int, Field(ge=5)] = VectorFamily.VOCABULARY
        word_width: Size = 200
        width: Size = 512
        layers: Size = 2
        word_vectors: str = ""

    PACKER = IegaPacker
    OTHER_KEYS = ("data.graph",)
    CPU_DECODING_BATCH = 64

    def init(self, key: Array) -> Params:
        return random_params(key, len(self.tokenizer), self.options.word_width, self.options.width, self.options.layers)

    def loss(self, params: Params, batch: IegaBatch, key: Array | None) -> dict[str, Term]:
        model, labels = Iega(params, self.tokenizer.start, self.compute, self.dropout or 0, key), batch.labels
        *_, outputs = model.read(batch.contexts, batch.endings)
        nats = token_nats(model.logits(jax.lax.collapse(outputs, 0, 3)[labels.slots]), labels.targets)
        numbers = labels.slots // batch.endings.size + 2
        is_ending = numbers == len(outputs) + 1
        chosen = {
            f"sentence_{number}": ~is_ending & (jnp.minimum(numbers, LAST_SENTENCE_TERM) == number)
            for number in range(2, LAST_SENTENCE_TERM + 1)
        }
        return {
            name: Term(jnp.sum(nats * own), jnp.sum(own & (labels.targets != NOTHING)))
            for name, own in (chosen | {"ending": is_ending}).items()
        }

    def optimiser(self, rate: optax.Schedule, steps_per_epoch: int) -> optax.GradientTransformation:
        return slowing_sgd(rate, steps_per_epoch)

    def logged_rate(self, scheduled: Array, optimiser: optax.OptState) -> Array:
        return scheduled * optax.tree.get(optimiser, "rate_scale")

    def continuation(self, params: Params, reading: Sentences, beams: int, steps: int) -> tuple[StepFunction, Any]:
        model, tokenizer = Iega(params, self.tokenizer.start, self.compute), self.tokenizer
        matrices, unknown = model.matrices(), tokenizer.id_of(tokenizer.UNKNOWN)

        def step(search: _Search, tokens: Array) -> tuple[Array, _Search]:
            # As in the release, the unknown token is fed back where another word is printed in its place.
            state = model.step(
                matrices, search.memory, search.state, jnp.where(tokens == search.stand_in, unknown, tokens)
            )
            logits = model.logits(state.attended)
            printed = logits.at[:, tokenizer.never_written].set(-jnp.inf).argmax(axis=-1)
            stand_in = jnp.where(search.is_writing & (logits.argmax(axis=-1) == unknown), printed, NOTHING)
            return logits, search._replace(state=state, stand_in=stand_in)

        memory, state, _ = model.read(reading)
        rows = len(memory.mask)
        return recurrent_continuation(
            step, _Search(memory, state, jnp.zeros(rows, bool), jnp.full(rows, NOTHING, jnp.int32)), beams
        )

    def for_writing(self, cache: _Search, seeds: Array) -> _Search:
        return cache._replace(is_writing=jnp.ones_like(cache.is_writing))

    def usable_part(self, graph: Graph, stories: Sequence[Story]) -> Arrays:
        """Returns each word's triples with its rarest tails, by head. The vocabulary has its commonest words first."""
        triples = graph.triples.copy()
        triples[:, ::2] = np.array([self.tokenizer.id_of_word(word) for word in graph.words])[triples[:, ::2]]
        triples = triples[(triples >= 0).all(axis=1) & (triples[:, 0] != triples[:, 2])]
        triples = triples[np.lexsort([triples[:, 1], -triples[:, 2], triples[:, 0]])]
        return {"triples": triples[ranks_among_equals(triples[:, 0]) < TRIPLES_A_WORD]}

    def pairs(self, stories: Sequence[Story]) -> Pairs:
        return Pairs.of(stories, self.tokenizer, closing=[self.tokenizer.end])

    def examples(self, stories: Sequence[Story]) -> LinkedPairs:
        pairs = super().examples(stories)
        return LinkedPairs(**vars(pairs), linked=self._linked(stories, pairs.contexts))

    def reading(self, stories: Sequence[Story], contexts: Ragged, table: np.ndarray) -> Sentences:
        linked = self._linked(stories, contexts)
        return linked.laid_out(
            table, int(linked.stories.lengths().max()), round_up(int(linked.words.lengths().max()), 8)
        )

    def _linked(self, stories: Sequence[Story], contexts: Ragged) -> LinkedContexts:
        """A word outside the vocabulary still has its lemma's triples."""
        tokenizer, counts = self.tokenizer, np.array([len(story.context) for story in stories])
        head_of = functools.cache(lambda word: tokenizer.id_of_word(lemma(word)))
        heads = Ragged.of(
            [[*map(head_of, tokenizer.words(text)), NOTHING] for story in stories for text in story.context]
        )
        numbers = Ragged(np.arange(len(heads)), offsets_of(counts))
        return LinkedContexts(numbers, Ragged(contexts.values, heads.offsets), heads, self._triples)

    @functools.cached_property
    def _triples(self) -> np.ndarray:
        triples, table = (
            self.conceptnet["triples"],
            np.full((len(self.tokenizer), TRIPLES_A_WORD, 2), NOTHING, np.int32),
        )
        table[triples[:, 0], ranks_among_equals(triples[:, 0])] = triples[:, 1:]
        return table

    def flops(self, batch: IegaBatch) -> float:
        words, width, layers = self.options.word_width, self.options.width, self.options.layers
        encoder = 4 * width * (words + (2 * layers - 1) * width)
        decoder = encoder + (4 + 3) * width**2 + 4 * words * width + width * len(self.tokenizer)
        first, later, triples = (
            np.count_nonzero(part != NOTHING)
            for part in (batch.contexts.words[:, 0], batch.labels.targets, batch.contexts.tails)
        )
        return 6.0 * (encoder * first + decoder * later + words**2 * triples)


class Progress(NamedTuple):
    steps: Array
    total: Array  # of this epoch's losses on endings
    earlier: Array
    rate_scale: Array


def slowing_sgd(rate: optax.Schedule, steps_per_epoch: int) -> optax.GradientTransformation:
    """Returns SGD that slows down after an epoch that is worse than each of the last three."""

    def init(_: Any) -> Progress:
        never = jnp.full(EPOCHS_REMEMBERED, jnp.finfo(jnp.float32).max)
        return Progress(jnp.int32(0), jnp.float32(0), never, jnp.float32(1))

    def update(updates: Any, state: Any, params: Any = None, **given: Any) -> tuple[Any, Progress]:
        total, is_over = state.total + given["terms"]["ending"], (state.steps + 1) % steps_per_epoch == 0
        return jax.tree.map(lambda array: array * state.rate_scale, updates), Progress(
            steps=state.steps + 1,
            total=jnp.where(is_over, 0, total),
            earlier=jnp.where(is_over, jnp.append(state.earlier[1:], total), state.earlier),
            rate_scale=state.rate_scale * jnp.where(is_over & (total > state.earlier.max()), DECAY, 1),
        )

    sgd = optax.chain(_lazy_momentum(), optax.scale_by_learning_rate(rate))
    return optax.chain(sgd, optax.GradientTransformationExtraArgs(init, update))


def _lazy_momentum() -> optax.GradientTransformation:
    """As in TensorFlow, an embedding that a step does not read stays still, and keeps its momentum for later."""
    momentum = optax.trace(MOMENTUM)

    def update(gradients: Any, before: Any, params: Any = None) -> tuple[Any, optax.TraceState]:
        updates: Any = momentum.update(gradients, before)[0]
        is_read = {name: gradients[name].any(axis=1, keepdims=True) for name in ("embedding", "relations")}
        kept = {name: jnp.where(rows, updates[name], before.trace[name]) for name, rows in is_read.items()}
        moved = {name: updates[name] * rows for name, rows in is_read.items()}
        return updates | moved, optax.TraceState(updates | kept)

    return optax.GradientTransformation(momentum.init, update)
