"""The figure of a sweep over a number: each score against it, with 95% intervals."""

import io
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

from ceg_jax import storage
from ceg_jax.data.preview import counted
from ceg_jax.evaluation.compared import Comparison
from ceg_jax.evaluation.comparison import compare
from ceg_jax.evaluation.extra_metrics import PERPLEXITY, TITLES
from ceg_jax.evaluation.metrics import score_title
from ceg_jax.evaluation.report import COLOURS
from ceg_jax.evaluation.results import Scoring
from ceg_jax.evaluation.significance import Estimate, Tested
from ceg_jax.evaluation.systems import Location, read_systems
from ceg_jax.experiments.sweep import Launch
from ceg_jax.pipeline.config import split_name
from ceg_jax.storage import Place

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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


def draw_figures(launches: Sequence[Launch]) -> dict[str, "Figure"]:
    """Returns a figure for each key of the grid that takes several numbers, given finished runs."""
    seeds, values = defaultdict(list), defaultdict(set)
    for launch in launches:
        if launch.variant:
            seeds[launch.variant].append(launch)
        for key, value in launch.point.items():
            values[key].add(value)
    numeric = [key for key, own in values.items() if len(own) > 1 and set(map(type, own)) <= {int, float}]
    figures: dict[str, dict[str, dict[Any, Comparison]]] = {key: defaultdict(dict) for key in numeric}
    for name, runs in seeds.items() if numeric else ():
        # Each is scored alone, since a grid may change the test stories.
        systems = read_systems([Location(name, runs[0].workdir.parent, [run.workdir for run in runs])], None)
        scores, (file, variant) = compare(systems, scoring=Scoring(PANELS)), split_name(runs[0].config)
        for key, lines in figures.items():
            others = [f"{other}={value}" for other, value in runs[0].point.items() if other != key]
            lines[", ".join([variant or file.stem, *others])][runs[0].point.get(key)] = scores
    return {key: _draw(key, lines, _places(key, values[key])) for key, lines in figures.items()}


def _places(key: str, values: set[float]) -> dict[float, tuple[float, str]]:
    """Returns each value's place on the axis, and its label. With `no limit` among them, they are evenly spaced."""
    labels = {value: f"{value:,}" for value in sorted(values)}
    if 0 in values and any(mark in key for mark in _LIMITS):
        del labels[0]
        return {value: (place, label) for place, (value, label) in enumerate((labels | {0: "no limit"}).items())}
    return {value: (value, label) for value, label in labels.items()}


def _draw(key: str, lines: Lines, places: Mapping[float, tuple[float, str]]) -> "Figure":
    from matplotlib.figure import Figure

    everyone = [scores for line in lines.values() for scores in line.values()]
    metrics = [metric for metric in PANELS if all(_estimate(scores, metric) for scores in everyone)]
    ticks, labels = zip(*places.values(), strict=True)
    figure = Figure(figsize=(7, 4.8 + 0.1 * len(lines)), layout="constrained")
    for number, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(2, 2, number)
        for (label, line), colour, marker in zip(lines.items(), cycle(COLOURS), cycle("osD^v")):
            is_flat = None in line
            points = [
                (x, _estimate(line[None if is_flat else v], metric))
                for v, (x, _) in places.items()
                if is_flat or v in line
            ]
            x, y, low, high = zip(*((x, y.value, y.low, y.high) for x, y in points if y), strict=True)
            axes.plot(
                x, y, "--" if is_flat else f"-{marker}", color=colour, markersize=4, label=label.replace("$", r"\$")
            )
            axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
            axes.vlines(x, low, high, color=colour, linewidth=0 if is_flat else 1)
        axes.set_xscale("log" if 0 < 8 * ticks[0] <= ticks[-1] else "linear")
        axes.minorticks_off()
        axes.set_xticks(ticks, labels, rotation=45 * (sum(map(len, labels)) > 26))
        axes.set(xlabel=key, ylabel=TITLES.get(metric) or score_title(metric))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, fontsize=9, frameon=False)
    figure.suptitle(_heading(everyone), fontsize=9)
    return figure


def _heading(everyone: Sequence[Comparison]) -> str:
    stories = " or ".join(map(counted, sorted({scores.stories for scores in everyone})))
    marks = {"Sample data.": any(scores.is_sample for scores in everyone)}
    seeds = counted(everyone[0].results[0].seeds, "seed", "seeds")
    return " ".join(
        [f"{stories}, {seeds}. Bars are 95% bootstrap intervals; DISTINCT has none.", *filter(marks.get, marks)]
    )


def _estimate(scores: Comparison, metric: str) -> Estimate | None:
    score = scores.score(scores.baseline, metric)
    return score.score if isinstance(score, Tested) else None if score is None else Estimate(score, score, score)
