"""One self-contained HTML page of scores, training curves and case studies."""

import base64
import logging
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ceg_jax.data.leftovers import leftovers
from ceg_jax.errors import UserError
from ceg_jax.evaluation.comparison import Comparison, difference_table, further_tables, notes, score_table, warnings
from ceg_jax.evaluation.curves import LOG, MAX_POINTS, draw, read_charts
from ceg_jax.evaluation.systems import Location, System

logger = logging.getLogger(__name__)

# The first six are from Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4fbb", "#7a5c3e", "#444b55")


def render_report(locations: Sequence[Location], systems: Sequence[System], comparison: Comparison | None) -> str:
    """`locations` may hold unfinished runs, which have curves but are not among `systems`."""
    names = dict.fromkeys([*(location.name for location in locations), *(system.name for system in systems)])
    colours = dict(zip(names, cycle(COLOURS)))
    folders = {first.name: first.path for first, *_ in (place.runs for place in locations) if first.path.is_dir()}
    charts = read_charts(folders)
    charted = [name for name in names if any(name in chart.curves for chart in charts)]
    for name, folder in folders.items():
        if name not in charted:
            logger.info('%s has no curve. That needs lines such as {"step": 1, "loss": 2.5} in %s.', name, folder / LOG)
    seeds = [
        f"The curves and endings of {system.name} are its first seed's." for system in systems if system.other_seeds
    ]
    unfinished = [f"{place.name} has not finished, so it has no scores." for place in locations if place.is_unfinished]
    left_over = [warning for system in systems for warning in leftovers(system.name, system.predictions)]

    environment = Environment(
        loader=PackageLoader("ceg_jax.evaluation"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("report.html").render(
        colours=colours,
        comparison=comparison,
        scores=comparison and score_table(comparison),
        differences=comparison and difference_table(comparison),
        lowercased=comparison and (score_table(comparison, True), difference_table(comparison, True)),
        further=further_tables(comparison) if comparison else [],
        notes=notes(comparison) + seeds if comparison else [],
        warnings=unfinished + left_over + (warnings(comparison) if comparison else []),
        charts=[(chart.title, base64.b64encode(draw(chart, colours)).decode()) for chart in charts],
        charted=charted,
        max_points=MAX_POINTS,
        cases=systems and _cases(systems, colours),
    )


def _cases(systems: Sequence[System], colours: dict[str, str]) -> dict[str, Any]:
    """Returns the stories as data.

    The page's script draws a few at a time: 160,000 table cells would stall a browser.
    """
    return {
        "stories": [{"context": line.story, "target": line.target} for line in systems[0].predictions],
        "systems": [
            {
                "name": system.name,
                "colour": colours[system.name],
                "relations": _relations(system),
                "endings": [line.ending for line in system.predictions],
                "events": [line.events for line in system.predictions],
                "scores": [[round(score, 2) for score in line.event_scores] for line in system.predictions],
                "kept": [line.kept_events for line in system.predictions],
            }
            for system in systems
        ],
    }


def _relations(system: System) -> tuple[str, ...]:
    """Returns the relations that head each of a system's tables of events."""
    relations = next((line.relations for line in system.predictions if line.events), ())
    for number, line in enumerate(system.predictions, 1):
        if line.events and line.relations != relations:
            raise UserError(f"Story {number} of {system.name!r} has other relations than the stories before it.")
    return relations
