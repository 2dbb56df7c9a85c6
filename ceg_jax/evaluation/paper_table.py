"""A comparison as one LaTeX table, with a caption that says all that a reviewer needs in order to read it."""

from dataclasses import replace
from string import ascii_lowercase

from ceg_jax.data.preview import counted
from ceg_jax.evaluation.compared import Comparison, Result
from ceg_jax.evaluation.metrics import LOWERCASE, SCORE_KEYS, USUAL_KEYS, score_title
from ceg_jax.evaluation.published import Published
from ceg_jax.evaluation.significance import FEW_STORIES, FEW_STORIES_NOTE, LEVEL, RESAMPLES, Tested
from ceg_jax.evaluation.tables import booktabs, latex_text, render_note

_FLOAT = r"""%% Needs \usepackage{booktabs,graphicx}.
\begin{table}[htbp]
\centering
\caption{%s}
\medskip
\small\setlength{\tabcolsep}{4pt}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
%s}
\par\smallskip\parbox{\linewidth}{\footnotesize %s}
\end{table}"""


def paper_table(comparison: Comparison) -> str:
    """Each metric takes two columns, so that the figures line up whatever follows them."""
    letters: dict[str, str] = {}  # by the note that each stands for

    def noted(name: str, note: str) -> str:
        if note and note not in letters:
            rounds, place = divmod(len(letters), len(ascii_lowercase))
            letters[note] = rf"\textsuperscript{{{ascii_lowercase[place] * (rounds + 1)}}}"
        return latex_text(name) + letters.get(note, "")

    def row(result: Result) -> list[str]:
        note = comparison.mark(replace(result, seeds=1), *comparison.further_caveats(result))  # the caption has seeds
        return [noted(result.name, note), *(_cell(comparison, result, key) for key in comparison.chosen)]

    systems, floors = ([row(r) for r in comparison.results if r.is_floor == is_floor] for is_floor in (False, True))
    shown = [each for each in comparison.published if any(_published(each, key) for key in comparison.chosen)]
    published = [
        [
            noted(each.name, comparison.published_mark(each)),
            *(f"{_published(each, k) or '--'} &" for k in comparison.chosen),
        ]
        for each in shown
    ]
    header = ["System", *(rf"\multicolumn{{2}}{{c}}{{{_title(comparison, key)}}}" for key in comparison.chosen)]
    tabular = booktabs("l" + "r@{}l" * len(comparison.chosen), [header], systems, floors, published)
    notes = [f"{letter}{latex_text(note)}." for note, letter in letters.items()]
    notes += map(latex_text, comparison.floor_notes)
    sources = [*(column.note for column in comparison.further), *(f"{p.name}: {p.provenance}." for p in shown)]
    table = _FLOAT % (_caption(comparison), tabular, "\n".join(notes))
    return "\n".join([table, *(render_note(source, "latex") for source in sources if source)])


def _title(comparison: Comparison, key: str) -> str:
    if column := comparison.column(key):
        return latex_text(column.title.replace("_", " ")) + r"\,$\downarrow$" * (key in comparison.lower_is_better)
    title = score_title(key.removeprefix(LOWERCASE)).replace("DISTINCT", "Dist")
    return title + " (lc)" * key.startswith(LOWERCASE)


def _cell(comparison: Comparison, result: Result, key: str) -> str:
    score, column = comparison.score(result.name, key), comparison.column(key)
    if score is None:
        return "-- &"
    digits = column.digits if column else 2
    rivals = [comparison.score(each.name, key) for each in comparison.results if not each.is_floor]
    values = [round(_value(rival), digits) for rival in rivals if rival is not None]  # a tie in print is a tie
    has_best = len(set(values)) > 1 and not result.is_floor and not (column and column.is_of_mixed_tokens)
    is_best = has_best and round(_value(score), digits) == (min if key in comparison.lower_is_better else max)(values)
    figure = f"{_value(score):.{digits}f}".replace("-", "$-$")
    star = "^{*}" * (comparison.corrected.get((result.name, key), 1) < LEVEL)
    after = rf" ${star}_{{\pm{score.score.margin:.{digits}f}}}$" if isinstance(score, Tested) else ""
    return (rf"\textbf{{{figure}}}" if is_best else figure) + f" &{after}"


def _value(score: Tested | float) -> float:
    return score.score.value if isinstance(score, Tested) else score


def _published(row: Published, key: str) -> float | None:
    is_known = key in USUAL_KEYS and row.is_lowercased == key.startswith(LOWERCASE)
    return row.scores[SCORE_KEYS.index(key.removeprefix(LOWERCASE))] if is_known else None


def _caption(comparison: Comparison) -> str:
    systems, tests = [result for result in comparison.results if not result.is_floor], len(comparison.corrected)
    seeds = [counted(result.seeds, "seed", "seeds") for result in systems]
    each = ", ".join(f"{count} of {latex_text(result.name)}" for count, result in zip(seeds, systems, strict=True))
    each = f"{seeds[0]} of each system" if len(set(seeds)) == 1 < len(seeds) else each
    references = f" and up to {comparison.references} references" * (comparison.references > 1)
    drawn = "stories and seeds" if any(result.seeds > 1 for result in systems) else "stories"
    among = " of the first block" * (len(systems) < len(comparison.results) or bool(comparison.published))
    correction = f" after Holm's correction for {tests} tests" * (tests > 1)
    usual = [key for key in comparison.chosen if key in USUAL_KEYS]
    sentences = {
        f"Scores on {counted(comparison.stories)}, with {each}{references}.": True,
        f"The best{among} is in bold.": len(systems) > 1,
        rf"$\pm$ is half a 95\% interval, from {RESAMPLES:,} bootstrap resamples of the {drawn}.": any(
            isinstance(comparison.score(result.name, key), Tested) for result in systems for key in comparison.chosen
        ),
        f"$^{{*}}$Differs from {latex_text(comparison.baseline)} in a two-sided paired bootstrap test, with "
        f"$p<{LEVEL}${correction}.": tests,
        "Dist is DISTINCT, which is not tested.": any("distinct" in key for key in usual),
        "(lc) is with endings and targets lowercased.": any(key.startswith(LOWERCASE) for key in usual),
    }
    for column in comparison.further:
        if untested := [name for name in column.tests if name != comparison.baseline and name not in column.paired]:
            sentences[latex_text(f"{column.title} is not tested for {', '.join(untested)}.")] = True
    sentences[FEW_STORIES_NOTE] = comparison.stories < FEW_STORIES
    return "\n".join(filter(sentences.get, sentences))
