"""`ceg compare --format=latex`, and the correction behind its marks."""

import re
from pathlib import Path

import pytest

from ceg_jax.evaluation.significance import holm
from tests import tiny
from tests.evaluation.test_outside import RIGHT, WRONG, context, rows, write_scored


def latex(ceg, *arguments):
    return ceg("compare", *arguments, "--format=latex").out


def row(table, name):
    return next(line for line in table.splitlines() if re.match(rf"{name}( &|\\textsuperscript)", line))


def bold(table):
    return re.findall(r"\\textbf\{(.*?)\}", table)


def test_holm_multiplies_by_the_tests_that_are_left_and_keeps_the_order():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.6, 0.7]) == [1, 1]


def test_one_table_has_the_chosen_columns_and_its_caption_the_stories_seeds_and_test(ceg):
    write_scored("a", [1] * 40, ending=WRONG)
    write_scored("b/seed-1", [2] * 40)
    write_scored("b/seed-2", [3] * 40)
    table = latex(ceg, "a", "b", "--metrics=judge,bleu_2")
    assert table.count(r"\begin{tabular}") == 1
    assert re.findall(r"\\multicolumn\{2\}\{c\}\{(.*?)\}", table) == ["judge", "BLEU-2"]
    assert row(table, "b") == r"b & \textbf{2.500} & $^{*}_{\pm0.500}$ & \textbf{100.00} & $^{*}_{\pm0.00}$ \\"
    assert "*" not in row(table, "a")
    for fact in ("40 stories", "1 seed of a, 2 seeds of b", "paired bootstrap", "Holm's correction for 2 tests"):
        assert fact in table


def test_a_mark_needs_the_corrected_p(ceg):
    # b gains on 4 of 100 stories, so p is 2 x 0.96^100 = 0.034: under 0.05 alone, and over it as one of two tests.
    for name, gains in (("a", 0), ("b", 4), ("c", 0)):
        write_scored(name, [1] * gains + [0] * (100 - gains))
    assert "*" in row(latex(ceg, "a", "b", "--metrics=judge"), "b")
    assert "*" not in row(latex(ceg, "a", "b", "c", "--metrics=judge"), "b")
    found = rows(ceg("compare", "a", "b", "c", "--metrics=judge", "--format=csv"))["b"]
    assert float(found["judge_p_holm"]) == pytest.approx(4 * 0.96**100, abs=0.015)


def test_bold_follows_the_direction_and_ties_in_print(ceg):
    for name, value in (("a", 1), ("b", 2), ("c", 2.0001)):
        write_scored(name, [value])
    assert bold(latex(ceg, "a", "b", "c", "--metrics=judge")) == ["2.000", "2.000"]
    assert bold(latex(ceg, "a", "b", "--metrics=judge", "--lower_is_better=judge")) == ["1.000"]


@pytest.mark.parametrize(("vocabulary", "best"), [(1, ["2.72"]), (2, [])])
def test_the_lowest_perplexity_is_best_only_under_one_tokenizer(ceg, vocabulary, best):
    for name, nats, own in (("a", 2, 1), ("b", 1, vocabulary)):
        line = {"story": context(0), "nats": nats, "tokens": 1, "vocabulary": own}
        tiny.write_lines(Path(write_scored(name, [0])) / "likelihoods.jsonl", [line])
    table = latex(ceg, "a", "b", "--metrics=perplexity")
    assert bold(table) == best and ("not tested for b" in table) == (not best)


def test_the_fixed_sentence_is_scored_and_named_but_is_never_the_best(ceg, write_output):
    targets = ["She was happy to have the best of a day."]
    endings = {"a": WRONG, "b": "She was happy to have the rest of a day."}
    systems = (write_output(name, [ending], targets=targets) for name, ending in endings.items())
    table = latex(ceg, *systems, "--fixed", "--metrics=bleu_4")
    assert row(table, "fixed sentence").startswith("fixed sentence & 100.00") and targets[0] in table
    assert len(bold(table)) == 1 and bold(row(table, "b"))
    assert "another name" in ceg("compare", "fixed sentence=a", "--fixed", status=2).err


def test_each_unfair_or_published_row_points_to_its_note(ceg, write_output):
    write_output("fair", [WRONG], sample=True)
    write_output("leaky", [RIGHT], settings={"events": "given"})
    table = latex(ceg, "fair", "leaky", "--published", "--metrics=bleu_2")

    def note(name):
        letter = re.search(r"\\textsuperscript\{\w+\}", row(table, name))[0]
        return table.rpartition(letter)[2].splitlines()[0]

    assert "sample data" in note("fair") and "given events" not in note("fair")
    assert "given events" in note("leaky")
    assert "& 11.6 &" in row(table, r"CEG \(Zhang et al. 2023\)") and "T-CVAE" not in table  # whose row is lowercased
    assert "not rerun; not comparable" in note(r"CEG \(Zhang et al. 2023\)")
