"""GRF's whole graph. A concept is a word that is one token after a space, and it goes by that token's id."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ceg_jax.batching.tokens import Tokenizer
from ceg_jax.data.cache import Arrays
from ceg_jax.data.graphs import RELATIONS, Graph
from ceg_jax.data.lemmas import lemma
from ceg_jax.data.records import Story

# Each of the 17 relations, and those merged into it. A star swaps head and tail.
MERGED = (
    "antonym distinctfrom",
    "atlocation locatednear",
    "capableof",
    "causes causesdesire *motivatedbygoal",
    "createdby",
    "isa instanceof definedas",
    "desires",
    "hassubevent hasfirstsubevent haslastsubevent hasprerequisite entails mannerof",
    "partof *hasa",
    "",  # hascontext has a number, but its edges are removed
    "hasproperty",
    "madeof",
    "notcapableof",
    "notdesires",
    "receivesaction",
    "relatedto similarto synonym",
    "usedfor",
)
TOO_GENERAL = {"object", "person", "people", "like", "gone", "going", "wanter", "want", "find"}  # beside stop words

_WORD = re.compile(r"[^\W\d_]+(?:['\u2019][^\W\d_]+)?")


def concept_graph(graph: Graph, tokenizer: Tokenizer, stories: Sequence[Story]) -> Arrays:
    """`concepts`, and `triples` by head and then tail, with one relation for each pair. All tails are in `stories`."""
    from spacy.lang.en.stop_words import STOP_WORDS  # takes seconds

    spelled = words_of(range(len(tokenizer)), tokenizer)
    words = [word for word in spelled if len(word) > 2 and word not in STOP_WORDS and word not in TOO_GENERAL]
    encoded = tokenizer.encode([" " + word for word in words])
    ids = {word: tokens[0] for word, tokens in zip(words, encoded, strict=True) if len(tokens) == 1}
    id_of = np.array([ids.get(word, -1) for word in graph.words], np.int32)

    merged, swapped = np.full(len(RELATIONS), -1, np.int32), np.zeros(len(RELATIONS), bool)
    for number, names in enumerate(MERGED):
        for name in names.split():
            place = RELATIONS.index(name.lstrip("*"))
            merged[place], swapped[place] = number, name.startswith("*")
    heads, relations, tails = graph.triples.T
    triples = np.stack([id_of[heads], merged[relations], id_of[tails]], axis=1)
    triples = np.where(swapped[relations, None], triples[:, ::-1], triples)[(triples >= 0).all(1) & (heads != tails)]
    concepts = np.unique(triples[:, ::2])

    triples = np.concatenate([triples, triples[:, ::-1] + np.array([0, len(MERGED), 0], np.int32)])
    texts = (text for story in stories for text in (*story.context, story.ending or ""))
    triples = triples[np.isin(triples[:, 2], list({id for text in texts for id in concepts_in(text, ids)}))]
    triples = triples[np.lexsort(triples.T[[1, 2, 0]])]
    return {"concepts": concepts, "triples": triples[np.diff(triples[:, ::2], axis=0, prepend=-1).any(axis=1)]}


def words_of(ids: Iterable[int], tokenizer: Tokenizer) -> dict[str, int]:
    """Finds the tokens that are a space and a word."""
    return {text[1:]: id for id in ids if (text := tokenizer.token(id)).startswith(" ") and text[1:].isalpha()}


def concepts_in(text: str, ids: Mapping[str, int]) -> list[int]:
    """Returns each concept once, in the order of the text."""
    return [ids[word] for word in dict.fromkeys(map(lemma, _WORD.findall(text))) if word in ids]
