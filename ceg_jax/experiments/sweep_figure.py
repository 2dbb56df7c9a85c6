"""The figure of a sweep over a number: each score against it, with 95% intervals."""

import io
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from itertools import cycle
from typing import Any

from matplotlib.figure import Figure

from ceg_jax import storage
from ceg_jax.data.preview import counted
from ceg_jax.evaluation.columns import likelihoods_of
from ceg_jax.evaluation.compared import Comparison
from ceg_jax.evaluation.comparison import compare
from ceg_jax.evaluation.extra_metrics import PERPLEXITY, TITLES
from ceg_jax.evaluation.metrics import score_title
from ceg_jax.evaluation.report import COLOURS
from ceg_jax.evaluation.results import Scoring
from ceg_jax.evaluation.significance import Tested
from ceg_jax.evaluation.systems import Location, read_systems
from ceg_jax.experiments.sweep import Launch
from ceg_jax.pipeline.config import split_name
from ceg_jax.storage import Place

log = logging.getLogger(__name__)

PANELS = ("bleu_1", "bleu_2", "distinct_2", PERPLEXITY)
_LIMITS = (".max_", ".keep_events", ".clip_norm")  # in the keys for which 0 is no limit, and so the largest value

Lines = Mapping[str, Mapping[Any, Comparison]]  # by label, then by the key's value, or None if its run does not read it


def write_figures(launches: Sequence[Launch], root: Place) -> None:
    for key, figure in draw_figures(launches).items():
        for format, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
            figure.savefig(content := io.BytesIO(), format=format, dpi=200, metadata=metadata)
            storage.write_bytes(root / f"{key}.{format}", content.getvalue())
        log.info("Drew the scores against %s in %s, and as PNG.", key, root / f"{key}.pdf")


def draw_figures(launches: Sequence[Launch]) -> dict[str, Figure]:
    """Returns a figure for each key of the grid that takes several numbers, given finished runs."""
    seeds, values = defaultdict(list), defaultdict(set)
    for launch in (launch for launch in launches if launch.variant):
        seeds[launch.workdir.parent].append(launch)
        for key, value in launch.point.items():
            values[key].add(value)
    numeric = [key for key, own in values.items() if len(own) > 1 and set(map(type, own)) <= {int, float}]
    figures: dict[str, dict[str, dict[Any, Comparison]]] = {key: defaultdict(dict) for key in numeric}
    vocabularies: set[int | None] = set()
    for folder, runs in seeds.items() if numeric else ():
        # Each is scored alone, since a grid may change the test stories.
        [system] = read_systems([Location(folder.name, folder, [run.workdir for run in runs])], None)
        scores, (file, variant) = compare([system], scoring=Scoring(PANELS)), split_name(runs[0].config)
        vocabularies |= {run[0].vocabulary for run in likelihoods_of(system)} or {None}
        for key, lines in figures.items():
            others = [f"{other}={value}" for other, value in runs[0].point.items() if other != key]
            lines[", ".join([variant or file.stem, *others])][runs[0].point.get(key)] = scores
    has_perplexity = len(vocabularies) == 1 and None not in vocabularies  # it compares only under one tokenizer
    metrics = [metric for metric in PANELS if metric != PERPLEXITY or has_perplexity]
    return {key: _draw(key, values[key], lines, metrics) for key, lines in figures.items()}


def _axis(key: str, values: set[float]) -> tuple[list[float], list[float], list[str]]:
    """Returns the values in order, their places and their labels. With `no limit`, they are evenly spaced."""
    if 0 in values and any(mark in key for mark in _LIMITS):
        limits = sorted(values - {0})
        return [*limits, 0], list(range(len(values))), [*(f"{limit:,}" for limit in limits), "no limit"]
    return sorted(values), sorted(values), [f"{value:,}" for value in sorted(values)]


def _draw(key: str, values: set[float], lines: Lines, metrics: Sequence[str]) -> Figure:
    ordered, places, labels = _axis(key, values)
    figure = Figure(figsize=(7, 4.8 + 0.1 * len(lines)), layout="constrained")
    for number, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(2, 2, number)
        for (label, line), colour, marker in zip(lines.items(), cycle(COLOURS), cycle("osD^v")):
            is_flat = None in line
            points = ((x, line.get(None if is_flat else value)) for value, x in zip(ordered, places, strict=True))
            x, y, low, high = zip(*((x, *_estimate(scores, metric)) for x, scores in points if scores), strict=True)
            style = "--" if is_flat else f"-{marker}"
            axes.plot(x, y, style, color=colour, markersize=4, label=label.replace("$", r"\$"))
            axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
            axes.vlines(x, low, high, color=colour, linewidth=0 if is_flat else 1)
        axes.set_xscale("log" if 0 < 8 * places[0] <= places[-1] else "linear")
        axes.minorticks_off()
        axes.set_xticks(places, labels, rotation=45 * (sum(map(len, labels)) > 26))
        axes.set(xlabel=key, ylabel=TITLES.get(metric) or score_title(metric))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, fontsize=9, frameon=False)
    everyone = [scores for line in lines.values() for scores in line.values()]
    stories = " or ".join(map(counted, sorted({scores.stories for scores in everyone})))
    stories += " of the sample" * any(scores.is_sample for scores in everyone)
    seeds = counted(everyone[0].results[0].seeds, "seed", "seeds")
    figure.suptitle(f"{stories}, {seeds}. Bars are 95% bootstrap intervals; DISTINCT has none.", fontsize=9)
    return figure


def _estimate(scores: Comparison, metric: str) -> tuple[Any, ...]:
    """Returns the value, and the ends of its interval."""
    score = scores.score(scores.baseline, metric)
    return astuple(score.score) if isinstance(score, Tested) else (score,) * 3
