"""Choosing among sampled endings by minimum Bayes risk."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ceg_jax.evaluation.metrics import Tokens, ngrams, tokenize


@dataclass(frozen=True, slots=True)
class _Counts:
    length: int
    unigrams: Counter[Tokens]
    bigrams: Counter[Tokens]


def minimum_bayes_risk(samples: Sequence[str]) -> int:
    """Returns the index of the sample with the highest mean similarity to the others; the first, in a tie."""
    if not samples:
        raise ValueError("There are no samples to choose from.")
    counts = [_Counts(len(tokens), ngrams(tokens, 1), ngrams(tokens, 2)) for tokens in map(tokenize, samples)]

    def utility(index: int) -> float:
        # fsum is exact, so equal samples tie whatever the order of their terms.
        return math.fsum(_similarity(counts[index], other) for place, other in enumerate(counts) if place != index)

    return max(range(len(samples)), key=utility)


def _similarity(sample: _Counts, reference: _Counts) -> float:
    """Sentence-level BLEU-2, with one added to the bigram counts (Lin and Och, 2004)."""
    if not sample.length:
        return 0.0
    unigram_precision = (sample.unigrams & reference.unigrams).total() / sample.length
    bigram_precision = ((sample.bigrams & reference.bigrams).total() + 1) / (sample.bigrams.total() + 1)
    brevity = math.exp(min(0, 1 - reference.length / sample.length))
    return brevity * math.sqrt(unigram_precision * bigram_precision)
