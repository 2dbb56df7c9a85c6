"""Tables as text, Markdown, CSV or LaTeX, in each of which a user's text stays text."""

import csv
import html.entities
import io
import re
from collections.abc import Callable, Sequence

from rich.cells import cell_len

from ceg_jax.data.preview import printable
from ceg_jax.errors import UserError

FORMATS = ("text", "markdown", "csv", "latex")

Grid = Sequence[Sequence[str]]  # the header, then the rows

_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?(e[+-]?\d+)?")
_FIGURE = re.compile(r"[\d\s.,+\-±()<%/]*")  # a number, perhaps with its spread or interval
_FORMULA_AFTER_SEMICOLON = re.compile(r';(?=[\s"]*+[=+\-@])')
_MARKDOWN_SPECIALS = re.compile(r"[\\`*_\[\]<>|&~$]")
# Runs are often named after a hyperparameter, and pdfLaTeX stops at a Greek letter in text.
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_LATEX_ESCAPES = str.maketrans(
    {html.entities.html5[f"{name};"]: f"$\\{name}$" for name in _GREEK.split()}
    | {special: "\\" + special for special in "&%$#_{}"}
    | {special: f"{{{special}}}" for special in "[]*"}  # at the start of a row, \\ would take them as its options
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def render_table(header: Sequence[str], rows: Sequence[Sequence[str]], format: str = "text") -> str:
    """Returns the table with no final line break, for `print`. Columns of figures are aligned to the right."""
    if any(len(row) != len(header) for row in rows):
        raise ValueError(f"Every row needs {len(header)} cells, as the header has.")
    grid = [header, *rows]
    right = [all(_FIGURE.fullmatch(row[column]) for row in rows) for column in range(len(header))]
    match format:
        case "text":
            return _text(grid, right)
        case "markdown":
            return _markdown(grid, right)
        case "csv":
            return _csv(grid)
        case "latex":
            return _latex(grid, right)
    raise UserError(f"There is no table format {format!r}. Choose from {', '.join(FORMATS)}.")


def with_notes(header: Sequence[str], rows: Sequence[Sequence[str]]) -> tuple[list[str], list[list[str]]]:
    """Each row ends with a note that the header lacks. The column is kept only if some row has one."""
    end = None if any(row[-1] for row in rows) else -1
    return [*header, "Note"][:end], [list(row[:end]) for row in rows]


def render_note(note: str, format: str = "text") -> str:
    """Returns a line to print under a table. CSV has no place for one."""
    return {"text": printable(note), "markdown": f"- {_markdown_text(note)}", "latex": f"% {printable(note)}"}[format]


def latex_text(text: str) -> str:
    return printable(text).translate(_LATEX_ESCAPES)


def booktabs(columns: str, *groups: Grid) -> str:
    """Returns a tabular of cells that are LaTeX already, with a rule between the groups of rows that have any."""
    body = "\\midrule\n".join("".join(" & ".join(row) + " \\\\\n" for row in rows) for rows in groups if rows)
    return f"\\begin{{tabular}}{{{columns}}}\n\\toprule\n{body}\\bottomrule\n\\end{{tabular}}"


def spreadsheet_text(text: str) -> str:
    """Puts an apostrophe before what a spreadsheet would run as a formula."""
    # Where a comma is the decimal mark, a spreadsheet starts a cell at each semicolon, even between quotes.
    text = _FORMULA_AFTER_SEMICOLON.sub(";'", printable(text))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _text(grid: Grid, right: Sequence[bool]) -> str:
    header, *rows = _aligned(grid, right, printable)
    rule = ["-" * cell_len(title) for title in header]
    return "\n".join("  ".join(row).rstrip() for row in [header, rule, *rows])


def _markdown(grid: Grid, right: Sequence[bool]) -> str:
    header, *rows = _aligned(grid, right, _markdown_text)
    rule = [
        "-" * max(cell_len(title) - 1, 1) + (":" if flush else "-") for title, flush in zip(header, right, strict=True)
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def _markdown_text(text: str) -> str:
    return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", printable(text))


def _csv(grid: Grid) -> str:
    output = io.StringIO()
    rows = ([cell if _NUMBER.fullmatch(cell) else spreadsheet_text(cell) for cell in row] for row in grid)
    csv.writer(output, lineterminator="\n").writerows(rows)
    return output.getvalue().removesuffix("\n")


def _latex(grid: Grid, right: Sequence[bool]) -> str:
    header, *rows = _aligned(grid, right, latex_text)
    return booktabs("".join("r" if flush else "l" for flush in right), [header], rows)


def _aligned(grid: Grid, right: Sequence[bool], escape: Callable[[str], str]) -> list[list[str]]:
    cells = [[escape(cell) for cell in row] for row in grid]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def pad(cell: str, width: int, flush: bool) -> str:
        gap = " " * (width - cell_len(cell))
        return gap + cell if flush else cell + gap

    return [list(map(pad, row, widths, right)) for row in cells]
