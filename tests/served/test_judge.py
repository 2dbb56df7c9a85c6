"""`ceg judge`, and `ceg ratings` on what it writes."""

import csv
import json
from pathlib import Path

import pytest

from tests import tiny

ENDINGS = {"first": ["Ant ran.", "=Ape sat."], "runs/second": ["Bat flew.", "Bee hid."]}
RATINGS = {"Ant ran.": (3, 3), "=Ape sat.": (2, 3), "Bat flew.": (1, 2), "Bee hid.": (1, 1)}


@pytest.fixture
def judge(ceg, server):
    def run(endings=ENDINGS):
        for number, own in enumerate(endings.values()):
            lines = [{"story": [f"Tale {n} began."], "target": "It ended.", "ending": e} for n, e in enumerate(own)]
            tiny.write_lines(Path(f"{number}.jsonl"), lines)
        ceg("sheet", *(f"{name}={n}.jsonl" for n, name in enumerate(endings)), "--output=sheet.csv", "--key=key.json")
        return ceg("judge", "sheet.csv", *server.flags, "--output=rated.csv")

    server.reply = lambda message: "Reasonableness: {}, Fluency: {}".format(*RATINGS[ending_in(message)])
    return run


def ending_in(message):
    return message.splitlines()[1].removeprefix("Ending: ")


def rows_of(name):
    return list(csv.reader(Path(name).read_text(encoding="utf-8-sig").splitlines()))


def save(name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def test_a_blind_judges_means_are_called_model_rated_in_every_format(ceg, judge, server):
    assert judge()[0] == 0 and not any("second" in chat or "It ended." in chat for chat in server.chats)
    header, first, second, *_ = csv.reader(ceg("ratings", "rated.csv", "--key=key.json", "--format=csv")[1].split("\n"))
    assert (first[:3], second[:3]) == (["first", "2.500", "3.000"], ["runs/second", "1.000", "1.500"])
    assert all(title.lower().startswith("model-rated") for title in header[1:])
    for format in ("text", "markdown", "latex"):
        _, output, log = ceg("ratings", "rated.csv", "--key=key.json", f"--format={format}")
        assert output.lower().count("fluency") == output.count("Model-rated fluency") == 3 and "by org/mock-7b" in log
    assert "<ending>" in json.loads(Path("rated-answers/served.json").read_text())["prompt"][-1][1]


def test_a_models_ratings_are_not_pooled_with_a_persons_in_two_sheets_or_in_one(ceg, judge):
    judge()
    rows = rows_of("rated.csv")
    save("ann.csv", [rows[1][:5], *([*row[:3], 2, 2] for row in rows[2:])])
    status, _, log = ceg("ratings", "ann.csv", "rated.csv", "--key=key.json")
    assert status == 2 and "rated.csv is model-rated, and ann.csv is not" in log
    save("mixed.csv", [*rows[:-1], [*rows[-1][:5], "", ""]])
    assert "row 6: rated_by_model differs" in ceg("ratings", "mixed.csv", "--key=key.json")[2]


def test_only_one_whole_rating_on_each_scale_is_read(judge, server):
    replies = {
        "**Fluency**: 1\n**Reasonableness:** 2/3 (fair).": ["2", "1", ""],
        '{"reasonableness": 3, "fluency": 2}': ["3", "2", ""],
        **{f"Reasonableness: {n}, Fluency: 3": ["", "", "unreadable"] for n in ("4", "2.5", "1-3", "3/5", "2 or 3")},
        "Reasonableness: 1, Fluency: 1. No, Fluency: 3.": ["", "", "unreadable"],
        "Reasonableness: 3": ["", "", "unreadable"],
        "I cannot assist with that.": ["", "", "refused"],
    }
    server.reply = lambda message: list(replies)[int(ending_in(message).split()[1])]
    status, _, log = judge({"first": [f"Ending {n} came." for n in range(len(replies))]})
    assert status == 0 and "8 of 10 answers are unusable" in log
    rows = sorted(rows_of("rated.csv")[2:], key=lambda row: row[1])
    assert [[*row[3:5], row[6]] for row in rows] == list(replies.values())


def test_the_wholly_rated_stories_are_written_with_scores_and_a_missing_ending_is_poor(ceg, judge, server):
    known = server.reply
    server.reply = lambda message: "" if "Bee" in message else known(message)
    judge({"first": ["Ant ran.", "=Ape sat.", ""], "../second": ["Bat flew.", "Bee hid.", "Bat flew."]})
    assert len(server.requests) == 5 and ceg("ratings", "rated.csv", "--key=key.json", "--output=rated")[0] == 0
    second, first = (tiny.read_lines(folder / "predictions.jsonl") for folder in sorted(Path("rated").iterdir()))
    assert [(line["story"], line["ending"]) for line in first] == [
        (["Tale 0 began."], "Ant ran."),
        (["Tale 2 began."], ""),
    ]
    assert [list(line["scores"].values()) for line in (*first, *second)] == [[3, 3], [1, 1], [1, 2], [1, 2]]
    assert list(first[0]["scores"]) == ["model-rated_reasonableness", "model-rated_fluency"]
    table = ceg("compare", *Path("rated").iterdir(), "--format=latex")[1]
    assert "model-rated by org/mock-7b from 1 to 3, on 2 of the sheet's 3 stories" in table


def test_a_judge_writes_over_no_sheet(ceg, judge, server):
    judge()
    status, _, log = ceg("judge", "sheet.csv", *server.flags, "--output=sheet.csv")
    assert status == 2 and "already exists" in log and len(server.requests) == 4
