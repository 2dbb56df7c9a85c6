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
    ],
)
def test_every_command_refuses_leftovers_unless_they_are_meant(ceg, name, seen):
    path, clean = FAULTS / f"leftovers/{name}.txt", FAULTS / "leftovers/clean.txt"
    for command in [
        ("evaluate", f"--predictions={clean}", f"--references={path}", "--output=references"),
        ("compare", clean, f"--references={path}"),
        ("compare", clean, path),
        ("sheet", path, "--output=sheet.csv", "--key=key.json"),
        ("report", clean, f"theirs={path}", "--output=r.html"),
        ("evaluate", f"--predictions={path}", "--output=out"),
    ]:
        log = ceg(*command, STORIES, status=2).err
        assert f"3 of 3 endings have {seen}" in log and path.name in log and "--as_written" in log
        ceg(*command, STORIES, "--as_written")
    assert 45 < json.loads(Path("out/metrics.json").read_text())["bleu_1"] < 80
    assert "theirs: 3 of 3 endings have" in Path("r.html").read_text(encoding="utf-8")
    ceg("compare", "out")  # its record says that they are meant


def write_in_form(form):
    lines = ((FAULTS / f"leftovers/{name}.txt").read_text().splitlines() for name in ("stories", "clean"))
    pairs = zip(*lines, strict=True)
    text = "".join(form.format(story=story, ending=ending, lower=ending.lower()) + "\n" for story, ending in pairs)
    Path("theirs.txt").write_text(text, encoding="utf-8")
    return "theirs.txt"


@pytest.mark.parametrize(
    ("form", "seen"),
    [
        ("1. {ending}", "a leading number or label"),
        ("0,{ending}", "a leading number or label"),
        ("0,{lower}", "a leading number or label"),
        ("0|{ending}", "a leading number or label"),
        ("7 {ending} It\u2019s so.", "a leading number or label"),
        ("314 1820 13", "a leading number or label"),
        ("Ending: {ending}", "a leading number or label"),
        ("{ending} 17", "a trailing number"),
        ("['{ending}']", "quotes or brackets"),
        ("{ending} [SEP]", "a special token ('[SEP]')"),
        ("[/INST] {ending}", "a special token"),
        ("{ending} < / s >", "a special token"),
        ("{ending}<0x0A>", "a special token"),
        ("{ending} EOS", "a special token"),
        ("▁{ending}", "a mark of subword pieces"),
        ("Sl##owly {ending}", "a mark of subword pieces"),
        ("{ending}\\n", "an escape"),
        ("\x1b[32m{ending}", "a control character"),
        ("{story}", "their whole context"),
    ],
)
def test_other_leftovers_are_refused(ceg, form, seen):
    assert seen in ceg("evaluate", f"--predictions={write_in_form(form)}", STORIES, status=2).err


@pytest.mark.parametrize(
    ("form", "seen"),
    [
        ("{ending} It\u2019s so.", "a curly quote"),
        ("{ending:.20}", "no full stop"),
        ("{lower}", "no capital letters"),
        ("", "are empty"),
    ],
)
def test_a_systems_way_of_writing_is_scored_and_named(ceg, form, seen):
    assert seen in evaluate(ceg, write_in_form(form))[1]


@pytest.mark.parametrize("record", ["run", "metrics.json", "generation.json"])
def test_what_our_own_models_wrote_is_scored_however_bad(ceg, write_run, write_output, record):
    endings = ["<unk> <unk> @@ \ufffd", "a" * 6000]
    if record == "run":
        folder = write_run("ours", endings) / "test"
    else:
        folder = write_output("ours", endings)
        ceg("compare", "ours", status=2)
        (folder / "metrics.json").unlink()
        (folder / record).write_text('{"settings": {"model": "runs/a/model"}}')
    file = folder / "predictions.jsonl"
    ceg("report", "ours", "--output=r.html")
    ceg("evaluate", f"--predictions={file}", f"--data={file}", "--output=out")
    ceg("compare", "ours", "out")


def test_a_skipped_story_is_not_scored_as_an_empty_ending_unasked(ceg):
    line = {"story": ["Al woke."], "target": "Al ate.", "ending": "", "skipped": "too long"}
    Path("lines.jsonl").write_text(json.dumps(line))
    assert "row 1: this story was skipped" in ceg("compare", "lines.jsonl", status=2).err
    ceg("compare", "lines.jsonl", "--as_written")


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
