"""Scoring systems side by side, and laying the result out as tables and notes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ceg_jax.errors import UserError
from ceg_jax.evaluation.metrics import BLEU_KEYS, DISTINCT_KEYS, SCORE_KEYS, bleu_statistics, score_endings, score_title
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


@dataclass(frozen=True, slots=True)
class Comparison:
    results: Sequence[Result]
    published: Sequence[Published]
    baseline: str
    stories: int
    seed: int
    is_sample: bool
    unlike_published: str  # how the stories differ from those of the published rows, if they do

    @property
    def mark(self) -> str:
        """Goes in each of our rows, so that it stays with a row that is copied elsewhere."""
        return "sample data" if self.is_sample else ""


def compare(
    systems: Sequence[System], *, baseline: str | None = None, published: bool = False, seed: int = 0
) -> Comparison:
    """Scores systems that `read_systems` has read. The baseline is the first, unless one is named."""
    names = [system.name for system in systems]
    if baseline is not None and baseline not in names:
        raise UserError(f"No system is named {baseline!r}. --baseline is one of: {', '.join(map(repr, names))}.")
    place = 0 if baseline is None else names.index(baseline)
    targets = _targets(systems[0])
    endings = [[line.ending for line in system.predictions] for system in systems]
    tests = paired_bootstrap(np.stack([bleu_statistics(own, targets) for own in endings]), place, seed)
    scores = [score_endings(own, targets) for own in endings]
    distinct = [[own[key] for key in DISTINCT_KEYS] for own in scores]
    return Comparison(
        results=list(map(Result, names, tests, distinct)),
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
    tables = [table for table in (score_table(comparison), difference_table(comparison)) if table.rows]
    lines = "\n".join(render_note(note, format) for note in notes(comparison))
    return "\n\n".join([*(render_table(*table, format) for table in tables), lines])


def score_table(comparison: Comparison) -> Table:
    rows = [
        [
            result.name,
            *(f"{test.score.value:.2f} ± {(test.score.high - test.score.low) / 2:.2f}" for test in result.bleu),
            *(f"{score:.2f}" for score in result.distinct),
            comparison.mark,
        ]
        for result in comparison.results
    ]
    rows += [[row.name, *(f"{score:.1f}" for score in row.scores), row.mark] for row in comparison.published]
    header = ["System", *map(score_title, SCORE_KEYS), "Note"]
    if any(row[-1] for row in rows):
        return Table(header, rows)
    return Table(header[:-1], [row[:-1] for row in rows])


def difference_table(comparison: Comparison) -> Table:
    rows = [
        [
            result.name,
            score_title(key),
            f"{test.difference.value:+.2f}",
            f"({test.difference.low:+.2f}, {test.difference.high:+.2f})",
            "<0.001" if test.p < 0.001 else f"{test.p:.3f}",
        ]
        for result in comparison.results
        if result.name != comparison.baseline
        for key, test in zip(BLEU_KEYS, result.bleu, strict=True)
    ]
    return Table([f"Against {comparison.baseline}", "Score", "Difference", "95% interval", "p"], rows)


def notes(comparison: Comparison) -> list[str]:
    """What a reader needs in order to read the tables."""
    return [
        f"{comparison.stories:,} stories. ± is half the width of a 95% interval. Intervals and two-sided p-values "
        f"are from {RESAMPLES:,} paired resamples of the stories, with seed {comparison.seed}.",
        *(f"{row.name}: {row.provenance}, for {TEST_STORIES:,} test stories." for row in comparison.published),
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
    tested = [f"{key}_{column}" for key in BLEU_KEYS for column in _TEST_COLUMNS]
    rows = []
    for result in comparison.results:
        figures = [*(test.score.value for test in result.bleu), *result.distinct]
        for test in result.bleu:
            gap = test.difference
            figures += [test.score.low, test.score.high, gap.value, gap.low, gap.high, test.p]
        cells = [f"{figure:.4f}" for figure in figures]
        rows.append([result.name, comparison.mark, str(comparison.stories), *cells, comparison.baseline])
    for row in comparison.published:
        rows.append([row.name, row.mark, str(TEST_STORIES), *map(str, row.scores), *[""] * len(tested), ""])
    return Table(["system", "note", "stories", *SCORE_KEYS, *tested, "baseline"], rows)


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
