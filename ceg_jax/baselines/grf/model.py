"""GRF's reasoning: a graph encoder, a flow of evidence along the triples, and a gate.

Shapes: S stories, N nodes, K triples into a node, T positions, W the width.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from ceg_jax.baselines.grf.subgraphs import SOURCE, TARGET, Subgraph
from ceg_jax.batching.packing import NOTHING
from ceg_jax.nn.layers import INITIAL_WEIGHTS, linear
from ceg_jax.nn.loss import logits_of
from ceg_jax.nn.ops import MASKED, einsum, take_each
from ceg_jax.settings import Compute
from ceg_jax.storage.tensors import Params

RELATION_ROWS = 40


def random_params(key: Array, width: int, hops: int) -> Params:
    keys = iter(jax.random.split(key, 3 * hops + 3))

    def layer(outputs: int) -> Params:
        return {"kernel": INITIAL_WEIGHTS(next(keys), (width, outputs))}

    return {
        "relations": INITIAL_WEIGHTS(next(keys), (RELATION_ROWS, width)),
        "layers": {str(n): {name: layer(width) for name in ("own", "neighbours", "relations")} for n in range(hops)},
        "triples": layer(3 * width),
        "gate": layer(1) | {"bias": jnp.zeros(1)},
    }


@dataclass(frozen=True)
class Reasoner:
    params: Params
    compute: Compute
    discount: float

    def encode(self, embedding: Array, graph: Subgraph) -> tuple[Array, Array]:
        """Returns the nodes' vectors, [S, N, W], and the relations'.

        Sums over triples are products with their counts.
        """
        heads = jax.nn.one_hot(graph.heads, graph.heads.shape[1])
        kinds = jax.nn.one_hot(graph.relations, RELATION_ROWS)
        adjacent = heads.sum(axis=2) + heads.sum(axis=2).swapaxes(1, 2)
        touching = kinds.sum(axis=2) + jnp.einsum("snkh,snkr->shr", heads, kinds)
        degrees = jnp.maximum(touching.sum(axis=-1, keepdims=True), 1)
        nodes, relations = embedding[graph.tokens], self.params["relations"]
        for number in range(self.hops):
            layer = self.params["layers"][str(number)]
            others = einsum("snm,smw->snw", adjacent, nodes, self.compute, "float32")
            around = (others - self._linear({"kernel": relations}, touching)) / degrees
            nodes = jax.nn.relu(self._linear(layer["own"], nodes) + self._linear(layer["neighbours"], around))
            relations = self._linear(layer["relations"], relations)
        return nodes, relations

    def relevance(self, states: Array, nodes: Array, relations: Array, graph: Subgraph) -> Array:
        """Returns the logits of R, [S, N, K, T].

        d . W [u; r; v] is three dot products, each with a node or a relation.
        """
        for_heads, for_relations, for_tails = jnp.split(self._linear(self.params["triples"], states), 3, axis=-1)
        of_heads, of_tails = (einsum("snw,stw->snt", nodes, d, self.compute, "float32") for d in (for_heads, for_tails))
        of_relations = logits_of(for_relations, relations, self.compute).swapaxes(1, 2)
        return take_each(of_heads, graph.heads) + take_each(of_relations, graph.relations) + of_tails[:, :, None]

    def concepts(self, relevance: Array, graph: Subgraph) -> Array:
        """Returns the distribution over the nodes, [S, T, N]."""
        evidence, exists = jax.nn.sigmoid(relevance), graph.heads[..., None] != NOTHING
        scores = jnp.broadcast_to((graph.roles == SOURCE)[..., None], evidence[:, :, 0].shape).astype(jnp.float32)
        total = jnp.zeros_like(scores)
        for _ in range(self.hops):
            scores = jnp.where(exists, self.discount * take_each(scores, graph.heads) + evidence, 0).max(axis=2)
            total += scores
        return jax.nn.softmax(jnp.where(graph.roles[:, None] > SOURCE, total.swapaxes(1, 2), MASKED))

    def gate(self, states: Array) -> Array:
        """Returns the gate's logit."""
        return self._linear(self.params["gate"], states)[..., 0]

    def on_paths(self, graph: Subgraph) -> Array:
        """Marks, as [S, N, K], the triples that lead to a target."""
        leads, is_head = graph.roles == TARGET, graph.heads[..., None] == jnp.arange(graph.heads.shape[1])
        for _ in range(self.hops - 1):
            leads |= (is_head & leads[..., None, None]).any(axis=(1, 2))
        return leads[..., None] & (graph.heads != NOTHING)

    @property
    def hops(self) -> int:
        return len(self.params["layers"])

    def _linear(self, layer: Params, x: Array) -> Array:
        return linear(layer, x, self.compute)
