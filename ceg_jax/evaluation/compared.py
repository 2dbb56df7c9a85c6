"""What a comparison found, before it is laid out."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ceg_jax.data.preview import counted
from ceg_jax.evaluation.columns import Column
from ceg_jax.evaluation.metrics import LOWERCASE, SCORE_KEYS
from ceg_jax.evaluation.published import Published
from ceg_jax.evaluation.significance import Tested, holm
from ceg_jax.evaluation.systems import FIXED_ENDING, FIXED_NAME


@dataclass(frozen=True, slots=True)
class Result:
    name: str
    bleu: Sequence[Tested]
    distinct: Sequence[float]
    seeds: int
    caveats: Sequence[str]
    is_floor: bool


@dataclass(frozen=True)
class Comparison:
    results: Sequence[Result]
    lowercased: Sequence[Result]
    further: Sequence[Column]
    chosen: Sequence[str]  # the metrics that are reported: a paper's columns, and the tests that are corrected for
    lower_is_better: Sequence[str]
    references: int  # the most that a story has
    published: Sequence[Published]
    baseline: str
    stories: int
    seed: int
    is_sample: bool
    unlike_published: str  # how the stories differ from those of the published rows, if they do

    def mark(self, result: Result, *more: str) -> str:
        """Goes in each of our rows, so that it stays with a row that is copied elsewhere."""
        marks = {
            "sample data": self.is_sample,
            f"mean of {result.seeds} seeds": result.seeds > 1,
            f"{counted(self.stories)}, not the paper's test set": self.unlike_published,
            f"up to {self.references} references": self.published and self.references > 1,
        }
        return "; ".join([*result.caveats, *(mark for mark, holds in marks.items() if holds), *more])

    def published_mark(self, row: Published) -> str:
        if self.unlike_published:
            return f"{row.mark}; not comparable: a test set of {row.stories:,} stories"
        return f"{row.mark}; not comparable: one reference" if self.references > 1 else row.mark

    def difference_mark(self, result: Result, lowercased: bool = False) -> str:
        """A difference is no fairer than either of its sides."""
        baseline = next(
            each for each in (self.lowercased if lowercased else self.results) if each.name == self.baseline
        )
        return "; ".join([*result.caveats, *(f"{baseline.name}: {caveat}" for caveat in baseline.caveats)])

    def further_caveats(self, result: Result) -> list[str]:
        mixed = (column for column in self.further if column.is_of_mixed_tokens and result.name in column.tests)
        return [f"{column.title} is not comparable: the systems' tokens differ" for column in mixed]

    @property
    def floor_notes(self) -> list[str]:
        is_fixed = any(result.is_floor and result.name == FIXED_NAME for result in self.results)
        return [f"The fixed sentence is: {FIXED_ENDING}"] * is_fixed

    def column(self, key: str) -> Column | None:
        return next((column for column in self.further if column.key == key), None)

    def score(self, name: str, key: str) -> Tested | float | None:
        """Returns a plain number for DISTINCT, and None where the system lacks the metric."""
        if column := self.column(key):
            return column.tests.get(name)
        [result] = (r for r in (self.lowercased if key.startswith(LOWERCASE) else self.results) if r.name == name)
        scores: list[Tested | float] = [*result.bleu, *result.distinct]
        return scores[SCORE_KEYS.index(key.removeprefix(LOWERCASE))]

    @functools.cached_property
    def corrected(self) -> dict[tuple[str, str], float]:
        """The p-values by system and metric, corrected together for all the tests of the chosen metrics."""
        names, paired = [result.name for result in self.results], {each.key: each.paired for each in self.further}
        tests = {
            (name, key): test.p
            for key in self.chosen
            for name in paired.get(key, names)
            if name != self.baseline and isinstance(test := self.score(name, key), Tested)
        }
        return dict(zip(tests, holm(list(tests.values())), strict=True)) if tests else {}
