"""The metrics beyond the paper's. Each is a function of sums over the stories, so that it can be resampled."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from ceg_jax.data.records import Likelihood

TITLES = {
    "rouge_l": "ROUGE-L",
    "chrf": "chrF",
    "sacrebleu": "sacreBLEU",
    "context_repetition": "Repetition",
    "ending_perplexity": "Perplexity",
    "bertscore": "BERTScore",
}
OF_TEXT = ("rouge_l", "chrf", "sacrebleu", "context_repetition")  # these need no model
PERPLEXITY, BERTSCORE = "ending_perplexity", "bertscore"
LOWER_IS_BETTER = ("context_repetition", PERPLEXITY)


@dataclass(frozen=True, slots=True)
class Texts:
    """Each has an entry for every story."""

    contexts: Sequence[Sequence[str]]
    endings: Sequence[str]
    targets: Sequence[Sequence[str]]


class Measured(NamedTuple):
    statistics: np.ndarray  # [stories, columns]
    score: Callable[[np.ndarray], np.ndarray]  # from sums of [..., columns] to [..., 1]
    signature: str = ""

    @property
    def value(self) -> float:
        return float(self.score(self.statistics.sum(axis=0))[0])


def measure(key: str, texts: Texts) -> Measured:
    """`key` is one of OF_TEXT."""
    if key == "rouge_l":
        best = map(_rouge("rougeL").score_multi, texts.targets, texts.endings)
        return mean_of([100 * scores["rougeL"].fmeasure for scores in best])
    if key == "context_repetition":
        shared = map(_rouge("rouge2").score, map(" ".join, texts.contexts), texts.endings)
        return mean_of([100 * scores["rouge2"].precision for scores in shared])

    from sacrebleu.metrics import BLEU, CHRF

    metric: Any = CHRF() if key == "chrf" else BLEU(force=True)

    # The two calls of sacreBLEU's own bootstrap, which pairs no seeds.
    def score(sums: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(lambda row: [metric._compute_score_from_stats(row.tolist()).score], -1, sums)

    statistics = metric._extract_corpus_statistics(texts.endings, list(zip_longest(*texts.targets)))
    return Measured(np.array(statistics), score, metric.get_signature().format())


def perplexity(likelihoods: Sequence[Likelihood]) -> Measured:
    statistics = np.array([(likelihood.nats, likelihood.tokens) for likelihood in likelihoods])
    return Measured(statistics, lambda sums: np.exp(np.minimum(_ratio(sums), 700)))  # JSON has no infinity


def mean_of(values: Sequence[float], signature: str = "") -> Measured:
    return Measured(np.stack([values, np.ones(len(values))], axis=1), _ratio, signature)


def _ratio(sums: np.ndarray) -> np.ndarray:
    return sums[..., :1] / sums[..., 1:]


@functools.cache
def _rouge(kind: str) -> Any:
    from rouge_score import rouge_scorer, tokenizers  # takes seconds

    # Left to choose a tokenizer, it says so, and so takes over the root logger.
    return rouge_scorer.RougeScorer([kind], tokenizer=tokenizers.DefaultTokenizer(use_stemmer=False))
