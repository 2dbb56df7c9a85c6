"""What the commands say of the stories and endings that they read."""

import csv
import json
from pathlib import Path

import pytest

FAULTS = Path(__file__).parents[1] / "faults"
STORIES = f"--data={FAULTS / 'leftovers/stories.txt'}"


def evaluate(ceg, endings, data=STORIES):
    log = ceg("evaluate", f"--predictions={endings}", data, "--output=out").err
    return json.loads(Path("out/metrics.json").read_text()), log


@pytest.mark.parametrize(
    ("data", "endings"),
    [
        ("context_only/test.post", "context_only/test.response"),
        ("cloze_as_stories/cloze.csv", "cloze_as_stories/endings.txt"),
        ("leftovers/stories.txt", "leftovers/clean.txt"),
    ],
)
def test_the_gold_endings_score_100_without_a_warning(ceg, data, endings):
    metrics, log = evaluate(ceg, FAULTS / endings, f"--data={FAULTS / data}")
    assert metrics["bleu_4"] == pytest.approx(100) and "warning" not in log


@pytest.mark.parametrize(
    ("name", "seen"),
    [
        ("bpe", "a mark of subword pieces ('@@')"),
        ("eot", "a special token ('<|endoftext|>')"),
        ("special", "a special token ('</s>')"),
        ("index_tab", "a tab or a bar between fields"),
        ("lower", "no capital letters"),
    ],
)
def test_leftovers_are_scored_as_written_and_named_with_their_system(ceg, name, seen):
    path = FAULTS / f"leftovers/{name}.txt"
    metrics, log = evaluate(ceg, path)
    assert 45 < metrics["bleu_1"] < 80 and f"warning: {path}: 3 of 3 endings have {seen}" in log
    log = ceg("report", f"good={FAULTS / 'leftovers/clean.txt'}", f"theirs={path}", STORIES, "--output=r.html").err
    assert log.count("of 3 endings") == 1 and f"warning: theirs ({path}): 3 of 3 endings have {seen}" in log
    assert "theirs: 3 of 3 endings have" in Path("r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("form", "seen"),
    [
        ("1. {ending}", "a leading number or label"),
        ("0,{ending}", "a leading number or label"),
        ("Ending: {ending}", "a leading number or label"),
        ("['{ending}']", "quotes or brackets"),
        ("{ending} [SEP]", "a special token ('[SEP]')"),
        ("▁{ending}", "a mark of subword pieces"),
        ("{ending}\\n", "an escape"),
        ("{ending} It\u2019s so.", "a curly quote"),
        ("\x1b[32m{ending}", "a control character"),
        ("{ending:.20}", "no full stop"),
        ("{story}", "their whole context"),
        ("", "are empty"),
    ],
)
def test_other_leftovers_are_named(ceg, form, seen):
    lines = ((FAULTS / f"leftovers/{name}.txt").read_text().splitlines() for name in ("stories", "clean"))
    text = "".join(form.format(story=story, ending=ending) + "\n" for story, ending in zip(*lines, strict=True))
    Path("theirs.txt").write_text(text, encoding="utf-8")
    assert seen in evaluate(ceg, "theirs.txt")[1]


def test_what_the_stories_have_too_is_no_leftover(ceg):
    Path("stories.txt").write_text("[MALE] woke. he ate\n")
    Path("mine.txt").write_text("[MALE] slept\n")
    assert "special token" not in evaluate(ceg, "mine.txt", "--data=stories.txt")[1]


def test_grfs_endings_draw_no_warning(ceg, shared):
    endings, data = shared / "data/rocstories/grf_test_endings.txt", shared / "data/rocstories/test"
    assert "warning" not in evaluate(ceg, endings, f"--data={data}")[1]


FIRST = """\
  1. Ivo built a kite.
  2. The wind was weak all morning.
  3. He waited on the hill.
  4. At noon a gust arrived.
  Gold ending: Ivo flew the kite until dark.
"""


def test_each_command_counts_its_stories_and_shows_the_first_before_it_needs_a_model(ceg):
    clean, cloze = FAULTS / "leftovers/clean.txt", f"--data={FAULTS / 'cloze_as_stories/cloze.csv'}"
    for status, *command in [
        (0, "evaluate", f"--predictions={clean}", STORIES, "--output=out"),
        (0, "compare", clean, STORIES, "--limit=2"),
        (0, "compare", "out"),
        (0, "sheet", "out", "--output=sheet.csv", "--key=key.json"),
        (2, "generate", "--model=missing", cloze),
        (2, "cloze", "--model=missing", cloze),
    ]:
        result = ceg(*command, status=status)
        assert result.err.startswith("Read 3 stories from") and FIRST in result.err and "Read 3" not in result.out


def test_training_shows_its_first_story_after_the_platform(ceg):
    log = ceg("train", "--config=quickstart", "--config.model.pretrained=./missing", status=2).err.splitlines()
    assert "cpu" in log[0].lower() and log[1].startswith("Read 516 stories from sample")
    assert log[2] == "  1. Priya planted basil on her kitchen windowsill."


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_no_cell_of_a_sheet_is_a_formula_whichever_delimiter_splits_it(ceg, delimiter):
    ceg("sheet", FAULTS / "semicolon_formula.jsonl", "--output=sheet.csv", "--key=key.json")
    text = Path("sheet.csv").read_text(encoding="utf-8-sig")
    cells = [cell for row in csv.reader(text.splitlines(), delimiter=delimiter) for cell in row]
    assert any("=1+1" in cell for cell in cells) and not any(cell.startswith("=") for cell in cells)
    Path("filled.csv").write_text(text.replace("x,,", "x,3,2"), encoding="utf-8")
    assert "3.000" in ceg("ratings", "filled.csv", "--key=key.json").out
