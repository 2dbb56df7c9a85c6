"""Another program's endings, seeds, log, likelihoods and scores, by command and from Python."""

import csv
import math
from pathlib import Path

import pytest
from scipy.stats import binom

import ceg_jax
from ceg_jax import UserError
from ceg_jax.evaluation.api import compare
from ceg_jax.evaluation.curves import read_charts
from tests import tiny
from tests.pages import blocks

RIGHT, WRONG = "It came back home.", "Nobody saw the moon"


def context(number):
    return [f"Owl {number} woke.", "It flew off."]


def write_scored(folder, values, name="judge", ending=RIGHT):
    lines = [
        {"story": context(number), "target": RIGHT, "ending": ending, "scores": {name: value}}
        for number, value in enumerate(values)
    ]
    tiny.write_lines(Path(folder) / "predictions.jsonl", lines)
    return folder


def rows(result):
    return {row["system"]: row for row in csv.DictReader(result.out.splitlines())}


@pytest.fixture
def mine(ceg):
    """Two seeds of plain endings, one all right and one all wrong, each beside a config.json of its own."""
    Path("stories.txt").write_text("".join(f"{' '.join(context(n))} {RIGHT}\n" for n in range(3)))
    tiny.write_lines(Path("mine", "config.json"), [{"model_type": "t5"}])
    for folder, ending, nats in (("seed-1", RIGHT, 2), ("seed_2", WRONG, 4)):
        lines = [{"story": context(n), "nats": nats, "tokens": 2, "vocabulary": 7} for n in range(3)]
        tiny.write_lines(Path("mine", folder, "likelihoods.jsonl"), lines)
        tiny.write_lines(Path("mine", folder, "config.json"), [{"model_type": "t5"}])
        Path("mine", folder, "endings.txt").write_text(f"{ending}\n" * 3)
    return "mine", "--data=stories.txt"


def test_seeds_of_plain_endings_are_averaged_with_their_likelihoods(ceg, mine):
    row = rows(ceg("compare", *mine, "--metrics=perplexity", "--format=csv"))["mine"]
    assert (row["seeds"], float(row["bleu_1"])) == ("2", 50)
    assert float(row["ending_perplexity"]) == pytest.approx((math.e + math.e**2) / 2, abs=1e-4)
    Path("mine/seed-1/likelihoods.jsonl").unlink()
    assert "missing, for one seed or all, from: mine" in ceg("compare", *mine, "--metrics=perplexity").out


def test_plain_seeds_are_told_apart_by_their_endings(ceg, mine):
    for file in Path("mine").glob("*/likelihoods.jsonl"):
        file.unlink()
    ceg("compare", *mine)
    Path("mine/seed_2/endings.txt").write_text(f"{RIGHT}\n" * 3)
    assert "very same results" in ceg("compare", *mine, status=2).err


@pytest.mark.parametrize("change", [{"nats": -2.5}, {"tokens": 0}])
def test_a_log_probability_is_not_taken_for_nats(ceg, mine, change):
    file = Path("mine/seed-1/likelihoods.jsonl")
    tiny.write_lines(file, [line | change for line in tiny.read_lines(file)])
    assert 'row 1: "nats" is minus the sum' in ceg("compare", *mine, "--metrics=perplexity", status=2).err


def test_their_loss_is_drawn_with_our_ending_loss(ceg, mine, write_run):
    assert "mine has no curve" in ceg("report", *mine, "--output=page.html").err
    log = [{"step": 20, "ending_loss": 2, "loss": 9}, {"step": 10, "loss": 3}, {"step": 20, "dev_bleu_1": 15}]
    tiny.write_lines(Path("mine/seed-1/metrics.jsonl"), log)
    loss, dev = read_charts({"ours": write_run("ours"), "mine": Path("mine/seed-1")})
    assert list(loss.curves) == list(dev.curves) == ["ours", "mine"]
    assert loss.curves["mine"].tolist() == [[10, 3], [20, 2]]
    assert "no curve" not in ceg("report", *mine, "--output=page.html").err
    assert "<figcaption>Ending loss" in Path("page.html").read_text()


def test_their_scores_get_the_binomials_interval_and_a_paired_test(ceg):
    write_scored("a", [True] * 30 + [False] * 70)
    write_scored("b", [1] * 33 + [0] * 67)
    table = rows(ceg("compare", "a", "b", "--copy", "--metrics=judge", "--format=csv"))
    expected = [count / 100 for count in binom.interval(0.95, 100, 0.3)]
    assert [float(table["a"][f"judge{end}"]) for end in ("", "_low", "_high")] == pytest.approx(
        [0.3, *expected], abs=0.011
    )
    assert float(table["b"]["judge_p"]) == pytest.approx(2 * 0.97**100, abs=0.015)  # it misses all 3 gains
    assert table["copy of last sentence"]["judge"] == ""


def test_scores_outlive_an_evaluation(ceg, mine):
    ceg("evaluate", f"--predictions={write_scored('a', [1, 2, 6])}/predictions.jsonl", mine[1], "--output=out")
    assert compare("out", metrics="judge").scores["out"]["judge"] == 3


@pytest.mark.parametrize(
    ("name", "second", "flags", "message"),
    [
        ("judge", None, "--metrics=judge", "a: story 2 has no number for 'judge'"),
        ("judge", math.nan, "--metrics=judge", "a: story 2 has no number for 'judge'"),
        ("judge", "4", "--metrics=judge", "a: story 2 has no number for 'judge'"),
        ("judge", 4, "--metrics=Judge", "own `scores` are: 'judge'"),
        ("judge", 4, "--metrics=judge --lower_is_better=jduge", "'jduge' is not"),
        ("ROUGE-L", 4, "--metrics=ROUGE-L", "the name of a metric here"),
        ("seeds", 4, "--metrics=seeds --format=csv", "Two columns would be named 'seeds'"),
    ],
)
def test_a_score_that_could_be_misread_is_refused(ceg, name, second, flags, message):
    assert message in ceg("compare", write_scored("a", [3, second], name), *flags.split(), status=2).err


def test_the_function_gives_what_the_command_prints(ceg, mine):
    write_scored("lr=1", [1, 2, 3])
    options = {"limit": 2, "metrics": ["BLEU-1", "judge"], "baseline": "B", "copy": True, "seed": 3}
    result = compare({"A": Path("mine"), "B": "lr=1"}, Path("stories.txt"), **options)
    flags = ["A=mine", "B=lr=1", mine[1], "--limit=2", "--metrics=BLEU-1,judge", "--baseline=B", "--copy", "--seed=3"]
    for format, shown in (("text", repr(result)), ("markdown", result._repr_markdown_())):
        assert ceg("compare", *flags, f"--format={format}").out == f"{shown}\n"
    assert [result.scores["A"][key] for key in ("stories", "bleu_1_difference", "judge")] == [2, -50, None]


def test_the_function_averages_only_seeds(write_run):
    for seed, epochs in ((1, 8), (2, 2)):
        record = {"format_version": 3, "settings": {"seed": seed, "joint.epochs": epochs, "mesh.fsdp": seed}}
        write_run(f"system/seed-{seed}", [RIGHT], record=record)
    with pytest.raises(UserError, match=r"differ in joint\.epochs, so"):
        compare(["system"])


@pytest.mark.parametrize(
    ("systems", "options", "message"),
    [
        ({}, {}, "no systems"),
        ({"A": "missing"}, {}, "no such file"),
        ("a", {"limit": -1}, "whole numbers"),
        ("a", {"split": "dev"}, "among the stories of data"),
        ("a", {"metric": "chrf"}, "It takes systems, data"),
    ],
)
def test_a_mistaken_call_is_a_user_error(ceg, systems, options, message):
    write_scored("a", [1])
    with pytest.raises(UserError, match=message):
        compare(systems, **options)


def test_the_pages_example_runs(ceg, monkeypatch):
    monkeypatch.setattr(ceg_jax, "compare", compare, raising=False)
    write_scored("runs/joint", [1, 2])
    write_scored("mine", [3, 4])
    exec(blocks("comparing.md", "python")[0], names := {})
    assert names["gain"] == 2 and r"\textbf{3.500}" in names["table"]
