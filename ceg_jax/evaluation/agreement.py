"""How far raters agree. A unit is the list of ratings that one ending got, from however many raters."""

from collections.abc import Sequence

import numpy as np


def ordinal_alpha(units: Sequence[Sequence[int]]) -> float | None:
    """Krippendorff's alpha for ordered ratings: 1 is full agreement and 0 is chance.

    It is undefined when no unit has two ratings, or all ratings are the same.
    """
    coincidences = _coincidences(units)
    if len(coincidences) < 2:
        return None
    totals = coincidences.sum(axis=0)
    ranks = np.cumsum(totals) - totals / 2  # the ordinal distance is that between two values' middle ranks
    distances = (ranks[:, None] - ranks) ** 2
    by_chance = np.outer(totals, totals) / (totals.sum() - 1)
    return float(1 - (coincidences * distances).sum() / (by_chance * distances).sum())


def exact_agreement(units: Sequence[Sequence[int]]) -> float | None:
    """Returns the chance that a second rater of an ending gave it the very same rating."""
    coincidences = _coincidences(units)
    return float(coincidences.trace() / coincidences.sum()) if coincidences.size else None


def _coincidences(units: Sequence[Sequence[int]]) -> np.ndarray:
    """Counts, as [values, values], how often two values were given to one unit, weighted so that each rating counts
    once.
    """
    pairable = [unit for unit in units if len(unit) > 1]
    values = sorted({value for unit in pairable for value in unit})
    matrix = np.zeros((len(values), len(values)))
    for unit in pairable:
        counts = np.array([unit.count(value) for value in values])
        matrix += (np.outer(counts, counts) - np.diag(counts)) / (len(unit) - 1)
    return matrix
