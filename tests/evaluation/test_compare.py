"""`ceg compare`, and the flags that choose stories and systems."""

import csv
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from scipy.stats import binom

from ceg_jax.data.records import Prediction
from ceg_jax.data.stories import read_stories
from ceg_jax.evaluation.published import difference_from_test_set

RIGHT, WRONG = "It came back home", "Nobody saw the moon"  # all of the gold ending's four tokens, and none


def rows(result):
    return {row["system"]: row for row in csv.DictReader(result.out.splitlines())}


def write_stories(count):
    Path("stories.txt").write_text("".join(f"Owl {n} woke. It flew off. It came back.\n" for n in range(count)))


def test_runs_and_outputs_share_a_table_without_their_losses(ceg, write_run, write_output):
    out = ceg("compare", write_run("runs/joint", [RIGHT] * 40), write_output("beams", [WRONG] * 40)).out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "joint" + " 100.00 ± 0.00" * 4 + " 2.50" * 4 in lines
    assert "beams BLEU-1 -100.00 (-100.00, -100.00) <0.001 <0.001" in lines
    assert "loss" not in out


def test_the_interval_is_the_binomials_when_each_ending_is_right_or_wrong(ceg, write_output):
    row = rows(ceg("compare", write_output("a", [RIGHT] * 120 + [WRONG] * 280), "--format=csv"))["a"]
    assert float(row["bleu_1"]) == 30
    expected = [count / 4 for count in binom.interval(0.95, 400, 0.3)]
    assert [float(row["bleu_1_low"]), float(row["bleu_1_high"])] == pytest.approx(expected, abs=0.26)


def test_the_test_is_paired_and_two_sided(ceg, write_output):
    # b wins 3 stories and loses none, so a resample shows no gain only if it misses all 3.
    write_output("a", [RIGHT] * 50 + [WRONG] * 50)
    write_output("b", [RIGHT] * 53 + [WRONG] * 47)
    gain = rows(ceg("compare", "a", "b", "--format=csv"))["b"]
    loss = rows(ceg("compare", "a", "b", "--format=csv", "--baseline=b"))["a"]
    assert (float(gain["bleu_2_difference"]), float(loss["bleu_2_difference"])) == (3, -3)
    assert float(gain["bleu_2_p"]) == float(loss["bleu_2_p"]) == pytest.approx(2 * 0.97**100, abs=0.015)
    assert not [column for column in gain if column.startswith("distinct_1_")]


def test_a_system_against_itself_has_p_of_one(ceg, write_output):
    write_output("a", [RIGHT, WRONG, "It came late"] * 10)
    row = rows(ceg("compare", "a", "a", "--format=csv"))["a (2)"]
    assert [float(row[f"bleu_{n}_p"]) for n in (1, 2, 3, 4)] == [1, 1, 1, 1]


def test_the_seed_alone_decides_the_resamples(ceg, write_output):
    write_output("a", [" ".join(["It came"] + ["far"] * n) for n in range(30)])
    write_output("b", [WRONG] * 30)
    first = rows(ceg("compare", "a", "--format=csv"))["a"]
    assert rows(ceg("compare", "a", "b", "--format=csv"))["a"] == first
    assert rows(ceg("compare", "a", "--format=csv", "--seed=1"))["a"] != first


def test_systems_are_named_by_what_tells_them_apart(ceg, write_run):
    for name in ("x/seed=1", "y/seed=1", "z", "other"):
        write_run(name, [RIGHT])
    result = ceg("compare", "x/seed=1", "y/seed=1", "z/test/predictions.jsonl", "My model=other", "--format=csv")
    assert list(rows(result)) == ["x/seed=1", "y/seed=1", "z", "My model"]


def test_a_file_of_endings_is_cut_with_its_stories(ceg):
    write_stories(3)
    Path("mine.txt").write_text("It came back.\nIt came back.\nNo\n")
    table = rows(ceg("compare", "mine.txt", "--data=stories.txt", "--limit=2", "--copy", "--format=csv"))
    assert (table["mine"]["stories"], float(table["mine"]["bleu_4"])) == ("2", 100)
    assert float(table["copy of last sentence"]["bleu_1"]) == 50  # "It" and "." of "It flew off."


def test_a_limit_cuts_outputs_to_the_stories_that_they_share(ceg, write_output):
    write_output("short", [RIGHT] * 2)
    write_output("long", [RIGHT] * 2 + [WRONG])
    assert "short has 2 stories and long has 3" in ceg("compare", "short", "long", status=2).err
    assert float(rows(ceg("compare", "short", "long", "--limit=2", "--format=csv"))["long"]["bleu_1"]) == 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "shifted"], 'Story 1 differs: a has "Owl 0 woke." where shifted has "Owl 1 woke."'),
        (["a", "retold"], "Story 2 differs"),
        (["a", "--data=stories.txt"], "row 1"),
        (["a", "unfinished"], "not a finished run"),
        (["a", "."], "neither a run nor an output"),
        (["a", "b=missing"], "no such file"),
        (["a", "b="], "no such file"),
        (["stories.txt"], "--data"),
        (["generated"], "no gold ending"),
        (["x=a", "x=a"], "Two systems are named 'x'"),
        (["a", "--baseline=b"], "one of: 'a'"),
        (["a", "--split=dev"], "--split"),
        (["a", "--limit=-1"], "whole number"),
    ],
)
def test_what_cannot_be_compared_is_refused(ceg, write_output, write_run, arguments, message):
    write_output("a", [RIGHT] * 2)
    write_output("shifted", [RIGHT] * 2, first=1)
    write_output("retold", [RIGHT] * 2, targets=[RIGHT, WRONG])
    write_output("generated", [RIGHT], targets=[None])
    write_run("unfinished")
    write_stories(2)
    result = ceg("compare", *arguments, status=2)
    assert message in result.err
    assert not result.out


@pytest.mark.parametrize("format", ["text", "markdown", "csv"])
def test_every_format_marks_sample_scores_and_published_figures(ceg, write_output, format):
    result = ceg("compare", write_output("ours", [RIGHT], sample=True), "--published", f"--format={format}")
    lines = result.out.splitlines()
    assert "sample data" in next(line for line in lines if "ours" in line)
    assert "derived, not rerun" in next(line for line in lines if "CEG" in line and "26.9" in line)
    assert "1 story, not the paper's test set" in next(line for line in lines if "ours" in line)
    assert "not comparable: a test set of 4,081" in next(line for line in lines if "CEG" in line and "26.9" in line)


@pytest.mark.parametrize("format", ["text", "markdown", "csv", "html"])
def test_every_row_of_a_system_that_may_know_the_endings_says_so(ceg, write_output, format):
    write_output("fair", [WRONG] * 20, settings={"events": "generated"}, seen=0)
    write_output("leaky", [RIGHT] * 20, settings={"events": "given"}, seen=12)
    if format == "html":
        ceg("report", "fair", "leaky", "--metrics=chrf", "--output=page.html")
        lines = [row.partition("</tr>")[0] for row in Path("page.html").read_text().split("<tr")[1:]]
    else:
        lines = ceg("compare", "fair", "leaky", "--metrics=chrf", f"--format={format}").out.splitlines()
    mark = "read given events, which may hold the ending; trained on 12 of these stories"
    assert {("leaky" in line, mark in line) for line in lines} == {(True, True), (False, False)}


def test_a_difference_from_an_unfair_baseline_says_so(ceg, write_output):
    out = ceg("compare", write_output("a", [RIGHT], settings={"events": "given"}), write_output("b", [WRONG])).out
    assert "a: read given events" in next(line for line in out.splitlines() if "-100.00" in line)


@pytest.mark.parametrize(
    ("seen", "limit", "count"), [(12, 20, "12"), (12, 15, "7 to 12"), (12, 5, "up to 5"), (20, 5, "5"), (None, 5, "")]
)
def test_a_limit_bounds_the_count_of_stories_seen_in_training(ceg, write_output, seen, limit, count):
    result = ceg("compare", write_output("a", [RIGHT] * 20, seen=seen), f"--limit={limit}", "--format=csv")
    assert rows(result)["a"]["note"] == (count and f"trained on {count} of these stories")


@pytest.mark.parametrize(
    "text", ["[]", '{"settings": 3}', '{"seen_in_training": "many"}', '{"settings": {"events": []}}']
)
def test_scores_of_the_wrong_shape_are_refused(ceg, write_output, text):
    (write_output("a", [RIGHT]) / "metrics.json").write_text(text)
    assert "metrics.json" in ceg("compare", "a", status=2).err


@pytest.mark.parametrize(("stories", "p"), [(1, "1.0000"), (4, "0.1250"), (30, "0.0002")])
def test_a_few_stories_give_no_lower_p_than_a_sign_test_could(ceg, write_output, stories, p):
    systems = write_output("a", [WRONG] * stories), write_output("b", [RIGHT] * stories)
    assert rows(ceg("compare", *systems, "--format=csv"))["b"]["bleu_1_p"] == p
    assert ("not to be trusted" in ceg("compare", *systems).out) == (stories < 30)


def test_a_source_with_splits_gives_its_test_stories(ceg):
    Path("gold.txt").write_text("".join(f"{story.ending}\n" for story in read_stories("sample").split("test")), "utf-8")
    row = rows(ceg("compare", "gold.txt", "--data=sample", "--format=csv"))["gold"]
    assert (float(row["bleu_1"]), row["note"]) == (100, "sample data")


@pytest.mark.parametrize("split", ["test", "dev"])
def test_only_the_papers_test_set_goes_with_published_figures(ceg, shared, split):
    folder, endings = shared / f"data/rocstories/{split}", f"GRF={shared / 'data/rocstories/grf_test_endings.txt'}"
    result = ceg("compare", endings, f"--data={folder}", "--published", "--format=csv")
    assert ("not the paper's full test set" in result.err) == (split == "dev")
    assert (rows(result)["GRF"]["bleu_1"] == "26.0785") == (split == "test")
    assert ("not comparable" in result.out) == (split == "dev")


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (lambda lines: lines[::-1], ""),
        (lambda lines: [replace(line, target=line.target.replace(".", " .")) for line in lines], ""),
        (lambda lines: [*lines[:-1], replace(lines[-1], target="It ended.")], "gold endings differ"),
        (lambda lines: [replace(line, target=line.story[-1]) for line in lines], "gold endings differ"),
        (lambda lines: [replace(line, story=(*line.story, line.target)) for line in lines], "contexts differ"),
        (lambda lines: lines[:1] * len(lines), "contexts differ"),
        (lambda lines: [replace(line, target=line.target.lower()) for line in lines], "lost their case"),
    ],
)
def test_the_papers_test_set_is_known_by_every_context_and_ending(shared, change, difference):
    stories = read_stories(str(shared / "data/rocstories/test")).split("all")
    found = difference_from_test_set(change([Prediction(story.context, story.ending, "") for story in stories]))
    assert difference in found and bool(found) == bool(difference)


def test_the_commands_never_import_jax():
    modules = "cli.compare, cli.report, cli.sheet, cli.ratings, evaluation.report, evaluation.ratings, evaluation.api"
    imports = ", ".join(f"ceg_jax.{name}" for name in modules.split(", "))
    subprocess.run([sys.executable, "-c", f"import sys, {imports}; assert 'jax' not in sys.modules"], check=True)


def test_lowercase_endings_are_scored_both_ways_with_a_notice(ceg, write_output):
    result = ceg("compare", write_output("a", [RIGHT.lower()] * 40), "--format=csv")
    assert [float(rows(result)["a"][key]) for key in ("bleu_1", "lowercase_bleu_1", "lowercase_bleu_1_low")] == [
        75,
        100,
        100,
    ]
    assert rows(result)["a"]["note"] == "no capitals: read the lowercased scores"
    assert "System, lowercased" in ceg("compare", "a").out


def test_grfs_endings_have_their_known_lowercased_scores(ceg, shared):
    folder = shared / "data/rocstories"
    ceg("evaluate", f"--predictions={folder / 'grf_test_endings.txt'}", f"--data={folder / 'test'}", "--output=out")
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert [metrics[f"lowercase_bleu_{n}"] for n in (1, 2)] == pytest.approx([27.26, 11.55], abs=0.006)


def test_a_folder_of_seeds_is_one_system_whose_interval_covers_the_seeds(ceg, write_run):
    write_run("ceg/seed-9", [RIGHT] * 40)
    write_run("ceg/seed-10", [WRONG] * 40)
    row = rows(ceg("compare", "ceg", "--format=csv"))["ceg"]
    # Every story scores alike, so all the spread is the seeds'.
    assert [float(row[key]) for key in ("seeds", "bleu_1", "bleu_1_low", "bleu_1_high")] == [2, 50, 0, 100]
    ceg("report", "ceg", "--output=page.html")
    assert "first seed" in (page := Path("page.html").read_text()) and RIGHT in page and WRONG not in page
    write_run("ceg/seed-11")
    assert "only its curves" in ceg("report", "ceg", "--output=page.html").err
    assert "seed-11 has no test/metrics.json" in ceg("compare", "ceg", status=2).err
