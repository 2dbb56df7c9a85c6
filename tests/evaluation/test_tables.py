"""Each table format, and the text that each could mistake for its own syntax."""

import csv

import pytest

from ceg_jax.data.preview import printable
from ceg_jax.evaluation.tables import render_table

HEADER, ROWS = ["System", "BLEU-1"], [["ours", "9.50"], ["物語", "26.08"]]


@pytest.mark.parametrize(
    ("format", "lines"),
    [
        ("text", ["System  BLEU-1", "------  ------", "ours      9.50", "物語     26.08"]),
        ("markdown", ["| System | BLEU-1 |", "| ------ | -----: |", "| ours   |   9.50 |", "| 物語   |  26.08 |"]),
        ("csv", ["System,BLEU-1", "ours,9.50", "物語,26.08"]),
    ],
)
def test_a_table_is_laid_out_in_its_format(format, lines):
    assert render_table(HEADER, ROWS, format) == "\n".join(lines)


def test_a_terminal_is_given_no_control_characters():
    assert printable("\x1b[2J[bold]a\r\nb\x9b\u202e 🦉") == r"\x1b[2J[bold]a b\x9b\u202e 🦉"
    assert render_table(["x"], [["\x07[red]"]]).endswith(r"\x07[red]")


def test_markdown_keeps_pipes_and_markup_as_text():
    assert render_table(["x"], [["a|b <i> *c*\n[d](e)"]], "markdown").endswith(r"| a\|b \<i\> \*c\* \[d\](e) |")


def test_csv_disarms_formulas_but_not_signed_numbers():
    cells = ["=1+1", " @SUM(A1)", "-2+3", "-0.25", "+0.80", 'a, "b"']
    _, row = csv.reader(render_table(list("abcdef"), [cells], "csv").splitlines())
    assert row == ["'=1+1", "' @SUM(A1)", "'-2+3", "-0.25", "+0.80", 'a, "b"']


def test_csv_disarms_a_formula_after_a_semicolon():
    assert render_table(["x"], [['a;=1;" @b; c']], "csv") == 'x\n"a;\'=1;\'"" @b; c"'


def test_latex_sets_greek_letters_as_mathematics():
    assert r"CEG-$\beta$ $\Delta$" in render_table(["x"], [["CEG-\u03b2 \u0394"]], "latex")


def test_latex_escapes_its_specials():
    lines = render_table(["x", "y"], [[r"[a_b] & 5% \z{}", "1 ± 2"]], "latex").splitlines()
    assert lines[:2] == [r"\begin{tabular}{lr}", r"\toprule"]
    assert lines[4] == r"{[}a\_b{]} \& 5\% \textbackslash{}z\{\} & 1 $\pm$ 2 \\"
