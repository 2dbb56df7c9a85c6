"""The paired bootstrap (Koehn, 2004). DISTINCT has none: a resample repeats endings, which lowers it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ceg_jax.errors import UserError

RESAMPLES = 10_000
LEVEL = 0.05  # a corrected p below this earns a mark
FEW_STORIES = 30  # resampling fewer gives intervals that are too narrow
FEW_STORIES_NOTE = f"With fewer than {FEW_STORIES} stories, the intervals and p-values are not to be trusted."
TEST_COLUMNS = ("low", "high", "difference", "difference_low", "difference_high", "p")
DIFFERENCE_TITLES = ("Difference", "95% interval", "p")
_DRAWS_AT_ONCE = 1_000_000  # bounds the memory, whatever the number of stories


@dataclass(frozen=True, slots=True)
class Estimate:
    """A value and its 95% percentile interval."""

    value: float
    low: float
    high: float

    @property
    def margin(self) -> float:
        return (self.high - self.low) / 2

    def with_margin(self, digits: int = 2) -> str:
        return f"{self.value:.{digits}f} ± {self.margin:.{digits}f}"

    def interval(self, style: str) -> str:
        return f"({self.low:{style}}, {self.high:{style}})"


@dataclass(frozen=True, slots=True)
class Tested:
    score: Estimate
    difference: Estimate  # from the baseline
    p: float  # two-sided

    @property
    def csv_cells(self) -> list[str]:
        """Returns the cells under TEST_COLUMNS."""
        gap = self.difference
        figures = (self.score.low, self.score.high, gap.value, gap.low, gap.high, self.p)
        return [f"{figure:.4f}" for figure in figures]

    def difference_cells(self, digits: int = 2) -> list[str]:
        """Returns the cells under DIFFERENCE_TITLES."""
        return [f"{self.difference.value:+.{digits}f}", self.difference.interval(f"+.{digits}f"), p_cell(self.p)]


def p_cell(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def baseline_place(names: Sequence[str], baseline: str | None) -> int:
    """Returns the first system's place, unless one is named."""
    if baseline is not None and baseline not in names:
        raise UserError(f"No system is named {baseline!r}. --baseline is one of: {', '.join(map(repr, names))}.")
    return 0 if baseline is None else names.index(baseline)


def paired_bootstrap(
    statistics: Sequence[np.ndarray], scores_of: Callable[[np.ndarray], np.ndarray], baseline: int, seed: int
) -> list[list[Tested]]:
    """Tests each system's scores against the baseline's, given its statistics: [runs, stories, columns].

    `scores_of` turns sums of [..., columns] into [..., scores].
    A system's score is its runs' mean, and a resample draws its runs as well as the stories (Sellam et al., 2022).
    """
    scores = np.stack([scores_of(runs.sum(axis=1)).mean(axis=0) for runs in statistics])  # [systems, scores]
    # Two equal systems are ranked alike on all n stories with a chance of 2 in 2^n, so no p can be lower than that.
    test = functools.partial(_test, 2.0 ** (1 - statistics[0].shape[1]))
    of_all_runs = scores_of(_resampled_sums(np.concatenate(statistics), seed))
    of_runs = np.split(of_all_runs, np.cumsum(list(map(len, statistics)))[:-1])
    generator = np.random.default_rng([seed, 1])
    resampled = [  # each [resamples, scores]
        runs[generator.integers(len(runs), size=runs.shape[:2]), np.arange(RESAMPLES)].mean(axis=0) for runs in of_runs
    ]
    return [
        list(map(test, score, draws.T, score - scores[baseline], (draws - resampled[baseline]).T))
        for score, draws in zip(scores, resampled, strict=True)
    ]


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrects p-values for their number (Holm, 1979). It holds however the tests depend on each other."""
    order = np.argsort(p_values)
    corrected = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)[np.argsort(order)].tolist()


def _resampled_sums(statistics: np.ndarray, seed: int) -> np.ndarray:
    stories = statistics.shape[1]
    generator = np.random.default_rng(seed)
    counts = statistics.astype(np.float64)  # exact at these sizes, and only floats get a fast matrix product
    chunk = max(_DRAWS_AT_ONCE // stories, 1)
    sums = []
    for start in range(0, RESAMPLES, chunk):
        size = min(chunk, RESAMPLES - start)
        drawn = generator.integers(stories, size=(size, stories)) + stories * np.arange(size)[:, None]
        times_drawn = np.bincount(drawn.ravel(), minlength=size * stories).reshape(size, stories)
        sums.append(times_drawn.astype(np.float64) @ counts)  # every system gets the same draws: that is the pairing
    return np.concatenate(sums, axis=1)


def _test(least_p: float, score: float, scores: np.ndarray, difference: float, differences: np.ndarray) -> Tested:
    # Ties count on both sides, so a system against itself has p = 1. Adding one keeps p above 0.
    differences = differences.round(9)  # sums of thirds miss a tie by rounding
    rarer_side = min(np.count_nonzero(differences <= 0), np.count_nonzero(differences >= 0))
    p = min(1.0, max(least_p, 2 * (int(rarer_side) + 1) / (len(differences) + 1)))
    return Tested(_estimate(score, scores), _estimate(difference, differences), p)


def _estimate(value: float, resampled: np.ndarray) -> Estimate:
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Estimate(float(value), float(low), float(high))
