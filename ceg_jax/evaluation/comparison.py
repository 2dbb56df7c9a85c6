"""Scoring systems side by side, and laying the result out as tables and notes."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ceg_jax.errors import UserError
from ceg_jax.evaluation.metrics import (
    BLEU_KEYS,
    DISTINCT_KEYS,
    LOWERCASE,
    SCORE_KEYS,
    bleu_statistics,
    score_endings,
    score_title,
)
from ceg_jax.evaluation.published import PUBLISHED, TEST_STORIES, Published, difference_from_test_set
from ceg_jax.evaluation.significance import RESAMPLES, BleuTest, paired_bootstrap
from ceg_jax.evaluation.systems import System
from ceg_jax.evaluation.tables import render_note, render_table

_FEW_STORIES = 30
_TEST_COLUMNS = ("low", "high", "difference", "difference_low", "difference_high", "p")


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True, slots=True)
class Result:
    name: str
    bleu: Sequence[BleuTest]
    distinct: Sequence[float]
    seeds: int


@dataclass(frozen=True, slots=True)
class Comparison:
    results: Sequence[Result]
    lowercased: Sequence[Result]
    published: Sequence[Published]
    baseline: str
    stories: int
    seed: int
    is_sample: bool
    unlike_published: str  # how the stories differ from those of the published rows, if they do

    def mark(self, result: Result) -> str:
        """Goes in each of our rows, so that it stays with a row that is copied elsewhere."""
        marks = {"sample data": self.is_sample, f"mean of {result.seeds} seeds": result.seeds > 1}
        return ", ".join(mark for mark, holds in marks.items() if holds)


def compare(
    systems: Sequence[System], *, baseline: str | None = None, published: bool = False, seed: int = 0
) -> Comparison:
    """Scores systems that `read_systems` has read. The baseline is the first, unless one is named."""
    names = [system.name for system in systems]
    if baseline is not None and baseline not in names:
        raise UserError(f"No system is named {baseline!r}. --baseline is one of: {', '.join(map(repr, names))}.")
    place = 0 if baseline is None else names.index(baseline)
    targets = _targets(systems[0])

    def results(cased: Callable[[str], str]) -> list[Result]:
        gold, runs = list(map(cased, targets)), [(system.predictions, *system.other_seeds) for system in systems]
        endings = [[[cased(line.ending) for line in run] for run in seeds] for seeds in runs]
        tests = paired_bootstrap(
            [np.stack([bleu_statistics(run, gold) for run in own]) for own in endings], place, seed
        )
        scores = [[score_endings(run, gold) for run in own] for own in endings]
        distinct = [[statistics.fmean(run[key] for run in own) for key in DISTINCT_KEYS] for own in scores]
        return list(map(Result, names, tests, distinct, map(len, runs)))

    return Comparison(
        results=results(str),
        lowercased=results(str.lower),
        published=PUBLISHED if published else (),
        baseline=names[place],
        stories=len(targets),
        seed=seed,
        is_sample=any(system.is_sample for system in systems),
        unlike_published=difference_from_test_set(systems[0].predictions) if published else "",
    )


def render_comparison(comparison: Comparison, format: str) -> str:
    if format == "csv":
        return render_table(*_flat_table(comparison), format)
    tables = [make(comparison, lowercased) for lowercased in (False, True) for make in (score_table, difference_table)]
    lines = "\n".join(render_note(note, format) for note in notes(comparison))
    return "\n\n".join([*(render_table(*table, format) for table in tables if table.rows), lines])


def score_table(comparison: Comparison, lowercased: bool = False) -> Table:
    rows = [
        [
            result.name,
            *(f"{test.score.value:.2f} ± {(test.score.high - test.score.low) / 2:.2f}" for test in result.bleu),
            *(f"{score:.2f}" for score in result.distinct),
            comparison.mark(result),
        ]
        for result in (comparison.lowercased if lowercased else comparison.results)
    ]
    rows += [[row.name, *_cells(row), row.mark] for row in comparison.published if row.is_lowercased == lowercased]
    header = ["System, lowercased" if lowercased else "System", *map(score_title, SCORE_KEYS), "Note"]
    if any(row[-1] for row in rows):
        return Table(header, rows)
    return Table(header[:-1], [row[:-1] for row in rows])


def difference_table(comparison: Comparison, lowercased: bool = False) -> Table:
    rows = [
        [
            result.name,
            score_title(key),
            f"{test.difference.value:+.2f}",
            f"({test.difference.low:+.2f}, {test.difference.high:+.2f})",
            "<0.001" if test.p < 0.001 else f"{test.p:.3f}",
        ]
        for result in (comparison.lowercased if lowercased else comparison.results)
        if result.name != comparison.baseline
        for key, test in zip(BLEU_KEYS, result.bleu, strict=True)
    ]
    title = f"Against {comparison.baseline}" + (", lowercased" if lowercased else "")
    return Table([title, "Score", "Difference", "95% interval", "p"], rows)


def notes(comparison: Comparison) -> list[str]:
    """What a reader needs in order to read the tables."""
    seeds = "A system of several seeds has their mean score, and each resample also draws its seeds."
    return [
        f"{comparison.stories:,} stories. ± is half the width of a 95% interval. Intervals and two-sided p-values "
        f"are from {RESAMPLES:,} paired resamples of the stories, with seed {comparison.seed}.",
        *([seeds] if any(result.seeds > 1 for result in comparison.results) else []),
        *(f"{row.name}: {row.provenance}." for row in comparison.published),
    ]


def warnings(comparison: Comparison) -> list[str]:
    """What could mislead a reader."""
    found = []
    if comparison.is_sample:
        found.append("These scores are on the bundled sample's stories, and say nothing about quality on ROCStories.")
    if comparison.stories < _FEW_STORIES:
        found.append(f"With fewer than {_FEW_STORIES} stories, the intervals and p-values are not to be trusted.")
    if comparison.unlike_published:
        found.append(
            f"These {comparison.stories:,} stories are not the paper's full test set of {TEST_STORIES:,}, so the "
            f"published rows are not comparable with the others. {comparison.unlike_published}"
        )
    return found


def _flat_table(comparison: Comparison) -> Table:
    """Everything in one table with a number a cell, for a script or a spreadsheet."""
    keys = [*SCORE_KEYS, *(f"{key}_{column}" for key in BLEU_KEYS for column in _TEST_COLUMNS)]

    def cells(result: Result) -> list[str]:
        figures = [*(test.score.value for test in result.bleu), *result.distinct]
        for test in result.bleu:
            gap = test.difference
            figures += [test.score.low, test.score.high, gap.value, gap.low, gap.high, test.p]
        return [f"{figure:.4f}" for figure in figures]

    stories, baseline, nothing = str(comparison.stories), comparison.baseline, [""] * len(keys)
    rows = [
        [result.name, comparison.mark(result), stories, *cells(result), baseline, str(result.seeds), *cells(lowercased)]
        for result, lowercased in zip(comparison.results, comparison.lowercased, strict=True)
    ]
    for row in comparison.published:
        figures = [*_cells(row), *nothing[len(SCORE_KEYS) :]]
        cased, lower = (nothing, figures) if row.is_lowercased else (figures, nothing)
        rows.append([row.name, row.mark, str(row.stories), *cased, "", "", *lower])
    return Table(["system", "note", "stories", *keys, "baseline", "seeds", *(LOWERCASE + key for key in keys)], rows)


def _cells(row: Published) -> list[str]:
    return ["" if score is None else str(score) for score in row.scores]


def _targets(system: System) -> list[str]:
    targets = []
    for number, line in enumerate(system.predictions, 1):
        if line.target is None:
            raise UserError(
                f"Story {number} of {system.name!r} has no gold ending to score against. "
                "Use the output of `ceg evaluate`, not of `ceg generate`."
            )
        targets.append(line.target)
    return targets
