"""GRF as a family: GPT-2, whose next token may be copied from the story's subgraph."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from pydantic import Field

from ceg_jax.baselines.gpt2.family import Gpt2Family
from ceg_jax.baselines.gpt2.pretrained import gpt2_params
from ceg_jax.baselines.grf.batch import (
    CONTEXT,
    CONTEXT_PADDING,
    ENDING_PADDING,
    KINDS,
    PADDED_CONTEXT,
    PADDED_ENDING,
    GrfBatch,
    GrfPacker,
    GroundedPairs,
    tokens_of,
)
from ceg_jax.baselines.grf.concepts import concept_graph, concepts_in, words_of
from ceg_jax.baselines.grf.model import Reasoner, random_params
from ceg_jax.baselines.grf.subgraphs import MAX_TRIPLES, SOURCE, TARGET, Concepts, Subgraph, subgraphs
from ceg_jax.batching.batches import stories_for_a_cpu
from ceg_jax.batching.packing import NOTHING, round_up
from ceg_jax.batching.pairs import Pairs, padded
from ceg_jax.batching.ragged import Ragged
from ceg_jax.data.cache import Arrays
from ceg_jax.data.graphs import Graph
from ceg_jax.data.records import Story
from ceg_jax.decoding.search import StepFunction
from ceg_jax.nn.loss import Term, labelled_logits, token_nats
from ceg_jax.nn.ops import take_each
from ceg_jax.storage.tensors import Params

LEAST_IN_TRAINING = 1e-5  # the release's floor under a token's probability
LEAST_PROBABILITY = 1e-37
NODE_ROUNDING = 128  # in decoding

Weight = Annotated[float, Field(ge=0)]


class Outcome(NamedTuple):
    """All but `triple_nats` are [packs, labels]."""

    nats: Array
    gates: Array  # logits
    is_target: Array  # the token is a target of its story's subgraph
    is_gated: Array  # its story has such a token
    triple_nats: Array


@dataclass(frozen=True, eq=False)
class GrfFamily(Gpt2Family):
    @dataclass(frozen=True)
    class Options(Gpt2Family.Options):
        hops: Annotated[int, Field(ge=1, le=4)] = 2
        discount: Annotated[float, Field(ge=0, le=1)] = 0.5
        gate_weight: Weight = 3.0
        triple_weight: Weight = 1.0

    PACKER = GrfPacker
    OTHER_KEYS = ("data.graph",)

    def loss(self, params: Params, batch: GrfBatch, key: Array | None) -> dict[str, Term]:
        """With a key it is the release's training loss. Without one, the ending's is its likelihood in decoding."""
        outcome = self.outcome(params, batch, key)
        gate_nats = optax.sigmoid_binary_cross_entropy(outcome.gates, outcome.is_target) * outcome.is_gated
        # The release divides by its padded sizes.
        positions = batch.repeats.any(axis=-1).sum() * float(PADDED_CONTEXT + PADDED_ENDING)
        return {
            "ending": Term(outcome.nats.sum(), jnp.sum(batch.text.labels.targets != NOTHING)),
            "gate": Term(gate_nats.sum(), positions),
            "triple": Term(outcome.triple_nats, positions * MAX_TRIPLES),
        }

    def weights(self, step: Any) -> dict[str, Any]:
        return {"gate": self.options.gate_weight, "triple": self.options.triple_weight}

    def outcome(self, params: Params, batch: GrfBatch, key: Array | None = None) -> Outcome:
        states, embedding = self._read(params, batch, key)
        reasoner, labels, layout = self._reasoner(params), batch.text.labels, batch.text.tokens.layout
        graph, repeats, endings = jax.tree.map(_by_story, (batch.subgraphs, batch.repeats, batch.endings))
        windows = _by_story(take_each(states[:, 0], batch.slots))
        relevance = reasoner.relevance(windows, *reasoner.encode(embedding, graph), graph)
        of_triples = optax.sigmoid_binary_cross_entropy(relevance, reasoner.on_paths(graph)[..., None])
        triple_nats = jnp.sum(of_triples * (graph.heads != NOTHING)[..., None] * repeats[:, None, None])
        concepts = reasoner.concepts(jax.vmap(lambda own, places: own[..., places])(relevance, endings), graph)

        # From each story's own arrays to its pack's labels.
        labelled, owners = labels.targets != NOTHING, take_each(layout.stories[:, 0], labels.slots)
        stories = owners + batch.slots.shape[1] * jnp.arange(len(owners))[:, None]
        matches = (graph.tokens[stories] == labels.targets[..., None]) & labelled[..., None]
        copied = jnp.sum(concepts[stories, take_each(layout.positions[:, 0], labels.slots)] * matches, axis=-1)
        is_target = (matches & (graph.roles[stories] == TARGET)).any(axis=-1)
        is_gated = labelled & ((owners[..., None] == owners[:, None]) & is_target[:, None]).any(axis=-1)

        gates = reasoner.gate(take_each(states[:, 0], labels.slots))
        if key is None:
            may_copy, least = (graph.roles[stories] > SOURCE).any(axis=-1), LEAST_PROBABILITY
        else:  # only training may look at the gold ending to shut the gate
            may_copy, least = is_gated, LEAST_IN_TRAINING
        share = jax.nn.sigmoid(gates) * may_copy
        written = jnp.exp(-token_nats(labelled_logits(states, labels, embedding, self.compute), labels.targets))
        nats = -jnp.log(jnp.maximum((1 - share) * written + share * copied, least)) * labelled
        return Outcome(nats, gates, is_target, is_gated, triple_nats)

    def _read(self, params: Params, batch: GrfBatch, key: Array | None) -> tuple[Array, Array]:
        """GPT-2's states and embedding. Padding is at position 0, and no token sees the context's."""
        tokens = batch.text.tokens
        layout, kinds = tokens.layout, tokens.layout.segment_ids % len(KINDS)
        mask = self._mask(layout.stories, kinds == CONTEXT) & (kinds != CONTEXT_PADDING)[..., None, :]
        layout = replace(layout, positions=jnp.where(kinds == ENDING_PADDING, 0, layout.positions))
        return self._states(params, replace(tokens, layout=layout), mask, key)

    def continuation(self, params: Params, reading: Any, beams: int, steps: int) -> tuple[StepFunction, Any]:
        (contexts, graph), reasoner = reading, self._reasoner(params)
        gpt2_step, gpt2_cache = super().continuation(params, contexts, beams, steps)
        nodes, relations = reasoner.encode(params["embedding"], graph)

        def step(cache: Any, *inputs: Array) -> tuple[Array, Array, Any]:
            logits, states, gpt2_cache = gpt2_step(cache[0], *inputs)
            nodes, graph = jax.tree.map(lambda array: array[0], cache[1])
            concepts = reasoner.concepts(reasoner.relevance(states[0], nodes, relations, graph), graph)
            share = (jax.nn.sigmoid(reasoner.gate(states[0])) * (graph.roles > SOURCE).any(axis=1)[:, None])[..., None]
            add = jax.vmap(lambda written, tokens, copied: written.at[:, tokens].add(copied))
            mixed = add((1 - share) * jax.nn.softmax(logits[0]), graph.tokens, share * concepts)
            return jnp.log(jnp.maximum(mixed, LEAST_PROBABILITY))[None], inputs[0], (gpt2_cache, cache[1])

        return step, (gpt2_cache, (nodes, graph))

    def _reasoner(self, params: Params) -> Reasoner:
        return Reasoner(nn.meta.unbox(params["reasoner"]), self.compute, self.options.discount)

    def init(self, key: Array) -> Params:
        return super().init(key) | {"reasoner": random_params(key, self.sizes.n_embd, self.options.hops)}

    def initial_params(self, seed: int) -> Params:
        shapes = {name: part for name, part in self.param_shapes().items() if name != "reasoner"}
        new = random_params(jax.random.key(seed), self.sizes.n_embd, self.options.hops)
        return gpt2_params(self.options.pretrained, shapes) | {"reasoner": jax.device_get(new)}

    def usable_part(self, graph: Graph, stories: Sequence[Story]) -> Arrays:
        return concept_graph(graph, self.tokenizer, stories)

    def examples(self, stories: Sequence[Story]) -> GroundedPairs:
        return GroundedPairs(
            **vars(super().examples(stories)), subgraphs=self._subgraphs(stories), pad=self.tokenizer.pad
        )

    def reading(self, stories: Sequence[Story], contexts: Ragged, table: np.ndarray) -> Any:
        found = self._subgraphs(stories)
        nodes = round_up(int(found.tokens.lengths().max(initial=1)), NODE_ROUNDING)
        return super().reading(stories, contexts, table), Subgraph(*(padded(part, table, nodes) for part in found))

    def _subgraphs(self, stories: Sequence[Story]) -> Subgraph:
        texts = ((" ".join(story.context), story.ending or "") for story in stories)
        concepts = [Concepts(*(concepts_in(text, self._concepts) for text in pair)) for pair in texts]
        return subgraphs(self.conceptnet, concepts, self.options.hops)

    @functools.cached_property
    def _concepts(self) -> dict[str, int]:
        return words_of(self.conceptnet["concepts"].tolist(), self.tokenizer)

    def cpu_micro_batch(self, examples: Pairs) -> int:
        tokens = tokens_of(examples.contexts.lengths(), examples.endings.lengths())
        return stories_for_a_cpu(len(examples), int(tokens.sum()))

    def flops(self, batch: GrfBatch) -> float:
        nodes, positions = np.count_nonzero(batch.subgraphs.tokens != NOTHING), np.count_nonzero(batch.repeats)
        return super().flops(batch.text) + 6.0 * self.sizes.n_embd**2 * (2 * self.options.hops * nodes + 3 * positions)


def _by_story(array: Array) -> Array:
    return jax.lax.collapse(array, 0, 2)
