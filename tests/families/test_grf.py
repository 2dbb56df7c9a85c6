"""GRF against its authors' numbers, and its graph."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

from ceg_jax import Story
from ceg_jax.baselines.grf import subgraphs
from ceg_jax.baselines.grf.concepts import concept_graph
from ceg_jax.baselines.grf.model import Reasoner
from ceg_jax.baselines.grf.subgraphs import SOURCE, TARGET, Concepts
from ceg_jax.data.graphs import read_graph
from ceg_jax.family.saved import load_params, load_spec
from tests import tiny
from tests.families import equations, small

# The numbers are from a retyped copy of the release's `MultiHopGen`, given this model's weights and these stories'
# subgraphs. It also decoded, which test_releases.py does not cover.
SAVED = Path(__file__).parents[1] / "formats" / "v2" / "grf"
RELEASE = Path(__file__).with_name("grf_release.json")


@pytest.fixture(scope="module")
def grf():
    spec = load_spec(SAVED)
    return spec, load_params(SAVED, spec)


def test_its_three_losses_and_greedy_endings_are_the_releases(grf):
    spec, params = grf
    expected = json.loads(RELEASE.read_text())
    terms = jax.jit(dataclasses.replace(spec, dropout=0.0).loss)(params, small.batch_of(spec), jax.random.key(0))
    assert {name: float(term.mean) for name, term in terms.items()} == pytest.approx(expected["losses"], rel=1e-5)
    assert small.endings_of(spec, params) == expected["endings"]


def test_outside_training_the_endings_loss_is_its_likelihood_in_decoding(grf):
    spec, params = grf
    stories = [*tiny.STORIES[:2], *(dataclasses.replace(s, ending="She fell.") for s in tiny.STORIES[2:])]  # no concept
    scores = small.writer_of(spec, params).likelihoods([(story, [story.ending]) for story in stories])
    loss = jax.jit(spec.loss)(params, small.batch_of(spec, stories), None)["ending"]
    assert float(loss.sum) == pytest.approx(sum(only.nats for [only] in scores), rel=1e-5)


def test_relations_are_merged_and_reversed_and_only_the_stories_concepts_can_be_reached(grf, tmp_path):
    tokenizer = grf[0].tokenizer
    edges = ["house HasA window", "house RelatedTo window", "house IsA house", "bread HasContext house", "up IsA house"]
    (tmp_path / "graph.txt").write_text("\n".join([*edges, "flour UsedFor bread", "zebra IsA bread"]))
    graph = concept_graph(read_graph(str(tmp_path / "graph.txt")), tokenizer, [Story(("Houses, bread.",), "Windows.")])
    found = {(tokenizer.token(head), int(relation), tokenizer.token(tail)) for head, relation, tail in graph["triples"]}
    assert found == {(" window", 8, " house"), (" house", 15, " window"), (" flour", 16, " bread")}


@pytest.mark.parametrize("neighbours", [3, 60])
def test_a_subgraph_is_what_a_plain_loop_finds(neighbours, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(subgraphs, "CACHED_FROM_STORIES", 1)
    random = np.random.default_rng(0)
    triples = [(h, (h + t) % 34, t) for h in range(400) for t in sorted(random.choice(400, neighbours, False).tolist())]
    graph = {"concepts": np.arange(400), "triples": np.array(triples)}
    stories = [Concepts(random.choice(400, count, False).tolist(), list(range(50))) for count in (0, 1, 8, 30)]
    subgraphs.subgraphs(graph, stories[::-1], 2)
    subgraphs.subgraphs(graph, stories, 2)
    monkeypatch.delattr(subgraphs, "_Walker")
    found = subgraphs.subgraphs(graph, stories, 2)  # from the cache
    for number, story in enumerate(stories):
        tokens, roles, heads, relations = (part[number] for part in found)
        nodes, incoming = equations.subgraph(triples, story.sources)
        assert tokens.tolist() == nodes
        rows = zip(heads, relations, strict=True)
        assert [[(nodes[h], r) for h, r in zip(*row, strict=True) if h >= 0] for row in rows] == incoming
        assert set(tokens[roles == TARGET]) == set(nodes) & set(story.targets) - set(story.sources)
        assert tokens[roles == SOURCE].tolist() == story.sources


def test_only_triples_on_the_way_to_a_target_are_labelled(grf):
    heads = np.array([[[-1, -1], [0, -1], [0, -1], [1, 0], [2, -1]]])
    graph = subgraphs.Subgraph(None, np.array([[0, 1, 1, TARGET, 1]]), heads, None)
    labels = Reasoner(grf[1]["reasoner"], None, 0.5).on_paths(graph)
    assert labels[0].astype(int).tolist() == [[0, 0], [1, 0], [0, 0], [1, 1], [0, 0]]
