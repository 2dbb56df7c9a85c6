"""`ceg compare` as a Python function."""

import logging
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

from ceg_jax import storage
from ceg_jax.data.stories import read_stories
from ceg_jax.errors import UserError, public
from ceg_jax.evaluation import comparison
from ceg_jax.evaluation.bertscore import BertScorer
from ceg_jax.evaluation.columns import metric_keys
from ceg_jax.evaluation.compared import Comparison
from ceg_jax.evaluation.extra_metrics import BERTSCORE
from ceg_jax.evaluation.results import Scoring
from ceg_jax.evaluation.seeds import check_seeds
from ceg_jax.evaluation.systems import Data, locate, read_systems, with_floors

logger = logging.getLogger(__name__)

PathName = str | PathLike[str]


class Report:
    """Shows itself as tables, in a terminal or a notebook."""

    def __init__(self, found: Comparison) -> None:
        self._found = found

    @property
    def scores(self) -> dict[str, dict[str, Any]]:
        """The columns of --format=csv, by system. A figure that a system lacks is None."""
        header, rows = comparison.flat_table(self._found)
        types: dict[str, type] = {"note": str, "baseline": str, "stories": int, "seeds": int}
        return {
            name: {
                key: types.get(key, float)(cell) if cell else None for key, cell in zip(header[1:], row, strict=True)
            }
            for name, *row in rows
        }

    def render(self, format: str = "text") -> str:
        """Returns what `ceg compare` prints, as text, markdown, csv or latex."""
        return comparison.render_comparison(self._found, format)

    def __repr__(self) -> str:
        return self.render()

    def _repr_markdown_(self) -> str:
        return self.render("markdown")


@public
def compare(
    systems: PathName | Iterable[PathName] | Mapping[str, PathName],
    data: PathName | None = None,
    *,
    split: str | None = None,
    limit: int = 0,
    metrics: str | Iterable[str] = (),
    lower_is_better: str | Iterable[str] = (),
    baseline: str | None = None,
    copy: bool = False,
    fixed: bool = False,
    published: bool = False,
    references: PathName | Iterable[PathName] = (),
    as_written: bool = False,
    seed: int = 0,
    bertscore_model: str = "FacebookAI/roberta-large",
) -> Report:
    """Scores systems, and tests each against the first. The keywords are the flags of `ceg compare`."""
    if not all(type(number) is int and number >= 0 for number in (limit, seed)):
        raise UserError("limit and seed are whole numbers, 0 or more.")
    if split and not data:
        raise UserError("split chooses among the stories of data. A run or an output brings its own stories.")
    named = {str(name): str(path) for name, path in systems.items()} if isinstance(systems, Mapping) else None
    if not (locations := locate(named or _listed(systems))):
        raise UserError("There are no systems to compare.")
    read = read_systems(locations, _stories(str(data), split, limit) if data else None, limit, as_written)
    for location in locations:
        check_seeds([run.path for run in location.runs])
    keys = metric_keys(_names(metrics))
    bert = BertScorer(bertscore_model, "cpu") if BERTSCORE in keys else None  # JAX may hold a GPU's memory
    found = comparison.compare(
        with_floors(read, copy=bool(copy), fixed=bool(fixed)),
        baseline=baseline,
        published=published,
        seed=seed,
        scoring=Scoring(keys, list(map(storage.locate, _listed(references))), read[0].available, bert, as_written),
        lower_is_better=_names(lower_is_better),
    )
    for warning in comparison.warnings(found):
        logger.warning(warning)
    return Report(found)


def _stories(data: str, split: str | None, limit: int) -> Data:
    source = read_stories(data)
    if not (stories := source.split(split or ("test" if source.has_splits else "all"))):
        raise UserError(f'{data} has no stories in that split. Choose another, or split="all".')
    return Data(stories[: limit or None], len(stories), source.is_sample)


def _listed(given: Any) -> list[str]:
    return list(map(str, [given] if isinstance(given, str) or not isinstance(given, Iterable) else given))


def _names(given: str | Iterable[str]) -> list[str]:
    return [name.strip() for text in _listed(given) for name in text.split(",") if name.strip()]
