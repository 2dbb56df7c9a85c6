"""A story's subgraph: its context's concepts, and their best connected neighbours, hop by hop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ceg_jax.batching.packing import NOTHING
from ceg_jax.batching.ragged import Ragged, offsets_of, ranks_among_equals, spans
from ceg_jax.data.cache import Arrays, cached
from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.data.graphs import graph_fingerprint
from ceg_jax.progress import progress

NODES_A_HOP, INCOMING, MAX_NODES, MAX_TRIPLES = 100, 5, 400, 800
SOURCE, NEIGHBOUR, TARGET = range(3)  # a target is a neighbour that the ending uses
CACHED_FROM_STORIES = 1000


class Subgraph(NamedTuple):
    """A triple is kept with its tail, so that a node's incoming triples are an axis. Padding is NOTHING."""

    tokens: Any  # [..., nodes]
    roles: Any  # [..., nodes]
    heads: Any  # [..., nodes, INCOMING], as places among the nodes
    relations: Any  # [..., nodes, INCOMING]


@dataclass(frozen=True)
class Concepts:
    sources: list[int]
    targets: list[int]


def subgraphs(graph: Arrays, stories: Sequence[Concepts], hops: int) -> Subgraph:
    """Each field is a Ragged, with a sequence for each story."""

    def with_progress() -> Arrays:
        walker, found = _Walker(graph, hops), []
        with progress("subgraphs", len(stories), "stories") as advance:
            for story in stories:
                found.append(walker.around(story))
                advance(1)
        return _joined(found)

    if len(stories) < CACHED_FROM_STORIES:
        arrays = _joined(list(map(_Walker(graph, hops).around, stories)))
    else:
        inputs = fingerprint([graph_fingerprint(graph), hops, *((s.sources, s.targets) for s in stories)])
        arrays = cached(f"subgraphs-1-{inputs}", with_progress)
    return Subgraph(*(Ragged(arrays[name], arrays["offsets"]) for name in Subgraph._fields))


def _joined(found: Sequence[Subgraph]) -> Arrays:
    arrays = {name: np.concatenate([getattr(one, name) for one in found]) for name in Subgraph._fields}
    return arrays | {"offsets": offsets_of(np.array([len(one.tokens) for one in found]))}


class _Walker:
    def __init__(self, graph: Arrays, hops: int) -> None:
        self.heads, self.relations, self.tails = np.ascontiguousarray(graph["triples"].T)
        self.size, self.hops = int(graph["concepts"].max()) + 1, hops
        self.degrees = np.bincount(self.heads, minlength=self.size)
        self.firsts = offsets_of(self.degrees)

    def around(self, story: Concepts) -> Subgraph:
        nodes = frontier = np.array(story.sources[:MAX_NODES], np.int32)
        places, met = np.full(self.size, NOTHING, np.int16), []
        places[nodes] = np.arange(len(nodes))
        for _ in range(self.hops):
            edges = spans(self.firsts[frontier], self.degrees[frontier])
            met.append(edges[places[self.tails[edges]] == NOTHING])
            neighbours, counts = np.unique(self.tails[met[-1]], return_counts=True)
            frontier = neighbours[np.argsort(-counts, kind="stable")[: min(NODES_A_HOP, MAX_NODES - len(nodes))]]
            places[frontier] = len(nodes) + np.arange(len(frontier))
            nodes = np.concatenate([nodes, frontier])

        # A node that was passed over at one hop and taken at the next keeps its earlier triples too.
        edges = np.concatenate(met)
        edges = edges[places[self.tails[edges]] != NOTHING]
        edges = edges[np.argsort(places[self.tails[edges]], kind="stable")]
        tails = places[self.tails[edges]]
        ranks = ranks_among_equals(tails)
        kept = np.flatnonzero(ranks < INCOMING)[:MAX_TRIPLES]
        heads, relations = (np.full((len(nodes), INCOMING), NOTHING, dtype) for dtype in (np.int16, np.int8))
        heads[tails[kept], ranks[kept]] = places[self.heads[edges[kept]]]
        relations[tails[kept], ranks[kept]] = self.relations[edges[kept]]
        roles = np.where(np.isin(nodes, story.targets), TARGET, NEIGHBOUR).astype(np.int8)
        roles[: len(story.sources)] = SOURCE
        return Subgraph(nodes, roles, heads, relations)
