"""Story Cloze: choosing between two endings by their likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import scipy.stats

from ceg_jax.data.cloze import ClozeItem
from ceg_jax.family.base import Family
from ceg_jax.family.generation import Generator, check_contexts
from ceg_jax.settings import DecodeOptions
from ceg_jax.storage.tensors import Params


@dataclass(frozen=True)
class Accuracy:
    """In percent, with its 95% Wilson interval. A tie counts as wrong."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, right: Sequence[bool]) -> "Accuracy":
        interval = scipy.stats.binomtest(sum(right), len(right)).proportion_ci(method="wilson")
        return cls(100 * sum(right) / len(right), 100 * interval.low, 100 * interval.high)


def check_cloze(items: Sequence[ClozeItem], spec: Family) -> None:
    check_contexts(spec, [item.story for item in items])
    spec.check([replace(item.story, ending=ending) for item in items for ending in item.endings])


def cloze_accuracy(
    items: Sequence[ClozeItem], spec: Family, params: Params, options: DecodeOptions
) -> dict[str, Accuracy]:
    """Chooses by log-probability for each token (`mean`), and by its total (`sum`), which favours the shorter."""
    generator = Generator(spec, params, options, len(items))
    by_mean, by_sum = [], []
    for item, scores in zip(items, generator.likelihoods([(i.story, i.endings) for i in items]), strict=True):
        right, wrong = scores[item.right], scores[1 - item.right]
        by_mean.append(right.nats / right.tokens < wrong.nats / wrong.tokens)
        by_sum.append(right.nats < wrong.nats)
    return {"mean": Accuracy.of(by_mean), "sum": Accuracy.of(by_sum)}
