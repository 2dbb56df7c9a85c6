"""The paper's tables and one report, from a reproduction's finished runs."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

from ceg_jax import storage
from ceg_jax.data.json_lines import read_records
from ceg_jax.evaluation.comparison import Comparison, Result, compare, render_comparison, warnings
from ceg_jax.evaluation.report import render_report
from ceg_jax.evaluation.systems import Location, read_systems
from ceg_jax.evaluation.tables import render_table
from ceg_jax.experiments.reproduction import PAPER, Work, lacks_glove
from ceg_jax.experiments.seeds import require_seeds
from ceg_jax.storage import Place
from ceg_jax.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

NO_GLOVE = "no GloVe vectors, unlike the published recipe"
SUFFIXES = {"markdown": "md", "csv": "csv", "latex": "tex"}
PREAMBLE = r"""\documentclass{article}
\usepackage[landscape,margin=1cm]{geometry}
\usepackage{booktabs,graphicx}
\setlength{\parindent}{0pt}
\setlength{\parskip}{1em}
\begin{document}
\scriptsize
"""


def write_results(works: Sequence[Work], root: Place) -> str:
    """Returns the first table as text. Only the seeds that were asked for count, whatever else `root` holds."""
    places = {
        work.planned.variant: Location(work.title, work.planned.workdir, [run.workdir for run in work.launches])
        for work in works
        if work.planned.variant
    }
    systems = dict(zip(places, read_systems(list(places.values()), None), strict=True))
    for place in places.values():
        require_seeds(place.seeds)
    without_glove = [
        place.name
        for name, place in places.items()
        if lacks_glove(name, storage.read_json(RunFolder(place.runs[0].path).record)["settings"])
    ]
    tables = {}
    for number, (name, members) in enumerate(PAPER["tables"].items()):
        is_main, chosen = number == 0, [systems[member] for member in members if member in systems]
        if chosen and (is_main or not systems.keys().isdisjoint(members[1:])):
            tables[name] = _marked(compare(chosen, published=is_main), without_glove)

    training = [_training(place) for place in places.values()]
    for format, suffix in SUFFIXES.items():
        texts = {name: render_comparison(comparison, format) for name, comparison in tables.items()}
        texts["training"] = render_table(
            ["System", "Seeds", "Stories read", "Steps", "Hours", "Decoding"], training, format
        )
        for name in (*PAPER["tables"], "training"):
            if name in texts:
                storage.write_bytes(root / "tables" / f"{name}.{suffix}", f"{texts[name]}\n".encode())
            else:  # from an earlier call, with other systems
                storage.remove(root / "tables" / f"{name}.{suffix}")
    pages = "".join(f"\\section*{{{name}}}\n\\input{{{name}}}\n\\clearpage\n" for name in (*tables, "training"))
    storage.write_bytes(root / "tables" / "all.tex", f"{PREAMBLE}{pages}\\end{{document}}\n".encode())

    everyone = _marked(compare(list(systems.values()), published=True), without_glove)
    with storage.replacing_file(root / "report.html") as file:
        file.write(render_report(list(places.values()), list(systems.values()), everyone))
    for warning in warnings(everyone):
        log.warning(warning)
    return render_comparison(next(iter(tables.values())), "text")


def _marked(comparison: Comparison, without_glove: Collection[str]) -> Comparison:
    def marked(results: Sequence[Result]) -> list[Result]:
        return [replace(row, caveats=[*row.caveats, NO_GLOVE]) if row.name in without_glove else row for row in results]

    return replace(comparison, results=marked(comparison.results), lowercased=marked(comparison.lowercased))


def _training(place: Location) -> list[str]:
    """Describes the first seed. The hours are its steps', without dev passes."""
    run = RunFolder(place.runs[0].path)
    logs = filter(storage.exists, (stage / "metrics.jsonl" for stage in (run.endings, run.joint)))
    steps = [line.fields for file in logs for line in read_records(file) if "loss" in line]
    stories, seconds = (sum(line[key] for line in steps) for key in ("stories", "seconds"))
    beams, samples = (storage.read_json(run.record)["settings"][f"decode.{key}"] for key in ("beams", "samples"))
    decoding = f"{samples} samples" if samples else f"{beams} beams" if beams > 1 else "greedy"
    return [place.name, str(len(place.runs)), str(stories), str(len(steps)), f"{seconds / 3600:.2f}", decoding]
