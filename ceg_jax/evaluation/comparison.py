"""Scoring systems side by side, and laying the result out as tables and notes."""

import statistics
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from ceg_jax.data.preview import counted
from ceg_jax.errors import UserError
from ceg_jax.evaluation.columns import Column, column_of, metric_keys, refuse_hidden_scores
from ceg_jax.evaluation.compared import Comparison, Result
from ceg_jax.evaluation.conditions import caveats
from ceg_jax.evaluation.extra_metrics import LOWER_IS_BETTER, TITLES
from ceg_jax.evaluation.metrics import (
    BLEU_KEYS,
    DISTINCT_KEYS,
    LOWERCASE,
    SCORE_KEYS,
    USUAL_KEYS,
    bleu,
    bleu_statistics,
    score_endings,
    score_title,
)
from ceg_jax.evaluation.paper_table import paper_table
from ceg_jax.evaluation.published import PUBLISHED, TEST_STORIES, Published, difference_from_test_set
from ceg_jax.evaluation.results import Scoring
from ceg_jax.evaluation.significance import (
    DIFFERENCE_TITLES,
    FEW_STORIES,
    FEW_STORIES_NOTE,
    RESAMPLES,
    TEST_COLUMNS,
    baseline_place,
    p_cell,
    paired_bootstrap,
)
from ceg_jax.evaluation.systems import System
from ceg_jax.evaluation.tables import render_note, render_table, with_notes

_CORRECTED = "Holm's p"


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def compare(
    systems: Sequence[System],
    *,
    baseline: str | None = None,
    published: bool = False,
    seed: int = 0,
    scoring: Scoring | None = None,
    lower_is_better: Sequence[str] = (),
) -> Comparison:
    """Scores systems that `read_systems` has read. The baseline is the first, unless one is named."""
    names = [system.name for system in systems]
    place = baseline_place(names, baseline)
    _require_targets(systems[0])
    scoring = scoring or Scoring()
    targets = scoring.targets(systems[0].predictions)
    refuse_hidden_scores(systems, scoring.shown)
    further = [key for key in scoring.shown if key not in USUAL_KEYS]
    if strays := [key for key in metric_keys(lower_is_better) if key not in further or key in TITLES]:
        raise UserError(f"--lower_is_better is for those of --metrics that are your own, and {strays[0]!r} is not.")

    def results(cased: Callable[[str], str]) -> list[Result]:
        gold, runs = [list(map(cased, own)) for own in targets], [system.runs for system in systems]
        endings = [[[cased(line.ending) for line in run] for run in seeds] for seeds in runs]
        tests = paired_bootstrap(
            [np.stack([bleu_statistics(run, gold) for run in own]) for own in endings], bleu, place, seed
        )
        scores = [[score_endings(run, gold) for run in own] for own in endings]
        distinct = [[statistics.fmean(run[key] for run in own) for key in DISTINCT_KEYS] for own in scores]
        marks = [caveats(system.conditions, len(targets)) for system in systems]
        for own, mark in zip(endings, marks, strict=True):
            if "".join(own[0]).islower() and not "".join(texts[0] for texts in gold).islower():
                mark.append("no capitals: read the lowercased scores")
        return list(map(Result, names, tests, distinct, map(len, runs), marks, (system.is_floor for system in systems)))

    return Comparison(
        results=results(str),
        lowercased=results(str.lower),
        further=[column_of(key, systems, targets, scoring, names[place], seed) for key in further],
        chosen=scoring.shown or SCORE_KEYS,
        lower_is_better=[*LOWER_IS_BETTER, *lower_is_better],
        references=max(map(len, targets)),
        published=PUBLISHED if published else (),
        baseline=names[place],
        stories=len(targets),
        seed=seed,
        is_sample=any(system.is_sample for system in systems),
        unlike_published=difference_from_test_set(systems[0].predictions) if published else "",
    )


def render_comparison(comparison: Comparison, format: str) -> str:
    if format == "csv":
        return render_table(*flat_table(comparison), format)
    if format == "latex":
        return paper_table(comparison)
    tables = [make(comparison, lowercased) for lowercased in (False, True) for make in (score_table, difference_table)]
    tables += further_tables(comparison)
    lines = "\n".join(render_note(note, format) for note in notes(comparison))
    return "\n\n".join([*(render_table(*table, format) for table in tables if table.rows), lines])


def score_table(comparison: Comparison, lowercased: bool = False) -> Table:
    rows = [
        [
            result.name,
            *(test.score.with_margin() for test in result.bleu),
            *(f"{score:.2f}" for score in result.distinct),
            comparison.mark(result),
        ]
        for result in (comparison.lowercased if lowercased else comparison.results)
    ]
    published = (row for row in comparison.published if row.is_lowercased == lowercased)
    rows += [[row.name, *_cells(row), comparison.published_mark(row)] for row in published]
    return Table(*with_notes(["System, lowercased" if lowercased else "System", *map(score_title, SCORE_KEYS)], rows))


def difference_table(comparison: Comparison, lowercased: bool = False) -> Table:
    rows = [
        [
            result.name,
            score_title(key),
            *test.difference_cells(),
            p_cell(comparison.corrected.get((result.name, LOWERCASE * lowercased + key))),
            comparison.difference_mark(result, lowercased),
        ]
        for result in (comparison.lowercased if lowercased else comparison.results)
        if result.name != comparison.baseline
        for key, test in zip(BLEU_KEYS, result.bleu, strict=True)
    ]
    title = f"Against {comparison.baseline}" + (", lowercased" if lowercased else "")
    return Table(*with_notes([title, "Score", *DIFFERENCE_TITLES, _CORRECTED], rows))


def further_tables(comparison: Comparison) -> list[Table]:
    """The scores and the differences, if any further metric was asked for."""
    if not (columns := comparison.further):
        return []
    scores = [
        [
            result.name,
            *(test.score.with_margin(c.digits) if (test := c.tests.get(result.name)) else "" for c in columns),
            comparison.mark(result, *comparison.further_caveats(result)),
        ]
        for result in comparison.results
    ]
    differences = [
        [
            result.name,
            column.title,
            *column.tests[result.name].difference_cells(column.digits),
            p_cell(comparison.corrected[result.name, column.key]),
            comparison.difference_mark(result),
        ]
        for result in comparison.results
        for column in columns
        if result.name != comparison.baseline and result.name in column.paired
    ]
    return [
        Table(*with_notes(["System", *(column.title for column in columns)], scores)),
        Table(*with_notes([f"Against {comparison.baseline}", "Score", *DIFFERENCE_TITLES, _CORRECTED], differences)),
    ]


def notes(comparison: Comparison) -> list[str]:
    """Returns what a reader needs in order to read the tables."""
    seeds = "A system of several seeds has their mean score, and each resample also draws its seeds."
    tests = (
        f"± is half the width of a 95% interval. Intervals and two-sided p-values are from {RESAMPLES:,} paired "
        f"resamples of the stories, with seed {comparison.seed}."
    )
    if len(comparison.corrected) > 1:
        tests += (
            f" {_CORRECTED} corrects for the {len(comparison.corrected)} tests that have one; --metrics chooses them."
        )
    return [
        f"{counted(comparison.stories)}. {tests}",
        *comparison.floor_notes,
        *([FEW_STORIES_NOTE] if comparison.stories < FEW_STORIES else []),
        *([seeds] if any(result.seeds > 1 for result in comparison.results) else []),
        *([f"A story has up to {comparison.references} references."] if comparison.references > 1 else []),
        *(column.note for column in comparison.further if column.note),
        *(f"{row.name}: {row.provenance}." for row in comparison.published),
    ]


def warnings(comparison: Comparison) -> list[str]:
    """Returns what could mislead a reader."""
    found = []
    if comparison.is_sample:
        found.append("These scores are on the bundled sample's stories, and say nothing about quality on ROCStories.")
    if comparison.stories < FEW_STORIES:  # a CSV has no notes
        found.append(FEW_STORIES_NOTE)
    if comparison.published and comparison.references > 1:
        found.append("The published rows had one reference a story, so they are not comparable with the others.")
    if comparison.unlike_published:
        found.append(
            f"These {comparison.stories:,} stories are not the paper's full test set of {TEST_STORIES:,}, so the "
            f"published rows are not comparable with the others. {comparison.unlike_published}"
        )
    return found


def flat_table(comparison: Comparison) -> Table:
    """Everything in one table with a number a cell, for a script or a spreadsheet."""
    keys = [*SCORE_KEYS, *(f"{key}_{column}" for key in BLEU_KEYS for column in TEST_COLUMNS)]

    def cells(result: Result) -> list[str]:
        scores = [f"{score:.4f}" for score in (*(test.score.value for test in result.bleu), *result.distinct)]
        return [*scores, *(cell for test in result.bleu for cell in test.csv_cells)]

    def further_cells(column: Column, name: str) -> list[str]:
        found = [f"{test.score.value:.4f}", *test.csv_cells] if (test := column.tests.get(name)) else []
        return found[: None if name in column.paired else 3]

    stories, baseline, nothing = str(comparison.stories), comparison.baseline, [""] * len(keys)
    rows = []
    for result, lowercased in zip(comparison.results, comparison.lowercased, strict=True):
        mark = comparison.mark(result, *comparison.further_caveats(result))
        rows.append([result.name, mark, stories, *cells(result), baseline, str(result.seeds), *cells(lowercased)])
    for row in comparison.published:
        figures = [*_cells(row), *nothing[len(SCORE_KEYS) :]]
        cased, lower = (nothing, figures) if row.is_lowercased else (figures, nothing)
        rows.append([row.name, comparison.published_mark(row), str(row.stories), *cased, "", "", *lower])
    header = ["system", "note", "stories", *keys, "baseline", "seeds", *(LOWERCASE + key for key in keys)]
    for column in comparison.further:
        header += [column.key, *(f"{column.key}_{name}" for name in TEST_COLUMNS)]
        for line, result in zip_longest(rows, comparison.results):
            line += further_cells(column, result.name) if result else []
            line += [""] * (len(header) - len(line))
    for key in (key for key in comparison.chosen if key.removeprefix(LOWERCASE) not in DISTINCT_KEYS):
        header.append(f"{key}_p_holm")
        for line, result in zip_longest(rows, comparison.results):
            p = comparison.corrected.get((result.name, key)) if result else None
            line.append("" if p is None else f"{p:.4f}")
    if repeated := [name for name in header if header.count(name) > 1]:
        raise UserError(f"Two columns would be named {repeated[0]!r}. Rename that score of yours.")
    return Table(header, rows)


def _cells(row: Published) -> list[str]:
    return ["" if score is None else str(score) for score in row.scores]


def _require_targets(system: System) -> None:
    for number, line in enumerate(system.predictions, 1):
        if line.target is None:
            raise UserError(
                f"Story {number} of {system.name!r} has no gold ending to score against. "
                "Use the output of `ceg evaluate`, not of `ceg generate`."
            )
