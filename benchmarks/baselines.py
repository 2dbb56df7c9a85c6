"""The baselines at a benchmark's sizes, and its stories as they read them."""

import numpy as np

from ceg_jax.baselines.gpt2.family import Gpt2Family
from ceg_jax.baselines.gpt2.model import Gpt2Config
from ceg_jax.baselines.grf.batch import GroundedPairs
from ceg_jax.baselines.grf.family import GrfFamily
from ceg_jax.baselines.grf.subgraphs import Concepts, Subgraph, subgraphs
from ceg_jax.baselines.seq2seq.family import Seq2SeqFamily
from ceg_jax.baselines.simple import SimpleFamily
from ceg_jax.batching.pairs import Pairs
from ceg_jax.batching.ragged import Ragged
from ceg_jax.batching.words import WordTokenizer
from ceg_jax.ceg.examples import Examples
from ceg_jax.pipeline.config import load_settings

RECIPES = {name: load_settings(name, {}).joint for name in ("gpt2", "seq2seq", "grf")}
CONCEPTS, NEIGHBOURS, SOURCES, DISTINCT_SUBGRAPHS = 4000, 200, 16, 64

GPT2_SIZES = {
    "tiny": Gpt2Config(512, 1024, 32, 1, 2),
    "base": Gpt2Config(50259),
    "large": Gpt2Config(50259, 1024, 1024, 24, 16),
}
SEQ2SEQ_SIZES = {
    "tiny": Seq2SeqFamily.Options(512, 8, 16),
    "base": Seq2SeqFamily.Options(),
    "large": Seq2SeqFamily.Options(width=1024),
}


def spec(name: str, size: str) -> SimpleFamily:
    """Its tokenizer is a stand-in of the right size."""
    if name == "gpt2":
        return Gpt2Family(Gpt2Family.Options(), _numbers(GPT2_SIZES[size].vocab_size), sizes=GPT2_SIZES[size])
    if name == "grf":
        return GrfFamily(GrfFamily.Options(), _numbers(GPT2_SIZES[size].vocab_size), sizes=GPT2_SIZES[size])
    return Seq2SeqFamily(SEQ2SEQ_SIZES[size], _numbers(SEQ2SEQ_SIZES[size].vocabulary))


def pairs(examples: Examples, spec: SimpleFamily) -> Pairs:
    """At the lengths of BART's tokens, which are GPT-2's too. An ending keeps one of its three special tokens."""
    contexts, endings = examples.contexts, examples.endings.take(np.arange(len(examples)), skip=2)
    contexts, endings = (Ragged(part.values % len(spec.tokenizer), part.offsets) for part in (contexts, endings))
    if not isinstance(spec, GrfFamily):
        return Pairs(contexts, endings, spec.tokenizer.end)
    found = _full_subgraphs(len(examples), min(len(spec.tokenizer), CONCEPTS))
    return GroundedPairs(contexts, endings, spec.tokenizer.end, found, spec.tokenizer.pad)


def _full_subgraphs(stories: int, concepts: int) -> Subgraph:
    """Of a random graph so dense that every hop takes all the nodes that it may."""
    random = np.random.default_rng(0)
    heads = np.arange(concepts).repeat(NEIGHBOURS)
    triples = np.stack(
        [heads, random.integers(34, size=len(heads)), random.integers(concepts, size=len(heads))], axis=1
    )
    chosen = [
        random.choice(concepts, SOURCES + 3, replace=False).tolist() for _ in range(min(stories, DISTINCT_SUBGRAPHS))
    ]
    graph = {"concepts": np.arange(concepts), "triples": triples}
    found = subgraphs(graph, [Concepts(ids[:SOURCES], ids[SOURCES:]) for ids in chosen], hops=2)
    return Subgraph(*(part.take(np.arange(stories) % len(chosen)) for part in found))


def _numbers(size: int) -> WordTokenizer:
    return WordTokenizer.of(map(str, range(size)), size)
