"""`ceg sheet` and `ceg ratings`. The ratings here are made up for the arithmetic."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from ceg_jax.evaluation.agreement import ordinal_alpha
from ceg_jax.evaluation.significance import TEST_COLUMNS, paired_bootstrap

FILES = ("--output=sheet.csv", "--key=key.json")


def read_sheet(name="sheet.csv"):
    """Returns the header and the rows under it."""
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    start = next(number for number, row in enumerate(rows) if row[0] == "item")
    return rows[start], rows[start + 1 :]


def fill(name, ratings, *, edit=lambda rows: rows, delimiter=","):
    """Saves a rater's copy. `ratings` has two characters for each ending, or a pair of cells."""
    header, rows = read_sheet()
    rows = [[*row[:3], *ratings.get(row[2], ("", ""))] for row in rows]
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(edit([header, *rows]))
    return name


def signed(name):
    return lambda rows: [[*rows[0], "Rater"], [*rows[1], name], *([*row, ""] for row in rows[2:])]


def table(result):
    return {name: cells[:2] for name, *cells in csv.reader(result.out.splitlines())}


@pytest.fixture
def small_sheet(ceg, write_output):
    write_output("a", ["Ant", "Ape"])
    write_output("b", ["Bat", "Bee"])
    ceg("sheet", "a", "b", *FILES)


ANN = {"Ant": "33", "Ape": "23", "Bat": "12", "Bee": "12"}
BOB = {"Ant": "33", "Ape": "33", "Bat": "22", "Bee": "12"}


def test_a_sheet_has_200_shuffled_stories_and_no_hint_of_the_system(ceg, write_output):
    write_output("first_system", ["  The  sun rose."] * 250)
    write_output("second_system", ["The moon set."] * 250)
    ceg("sheet", "first_system", "second_system", *FILES)
    header, rows = read_sheet()
    numbers = [int(row[1].split()[1]) for row in rows]
    assert header == ["item", "context", "ending", "reasonableness", "fluency"]
    assert (len(rows), len(set(numbers))) == (400, 200)
    assert numbers[::2] == numbers[1::2] != sorted(numbers[::2])
    assert max(numbers) >= 200
    assert 70 < [row[2] for row in rows[::2]].count("The sun rose.") < 130
    assert "_system" not in Path("sheet.csv").read_text(encoding="utf-8")


def test_the_seed_decides_the_sheet(ceg, write_output):
    write_output("a", ["Ant"] * 20)
    for name, seed in (("x", 1), ("y", 1), ("z", 2)):
        ceg("sheet", "a", f"--output={name}.csv", f"--key={name}.json", f"--seed={seed}", "--stories=5")
    assert read_sheet("x.csv") == read_sheet("y.csv") != read_sheet("z.csv")


@pytest.mark.parametrize("existing", ["sheet.csv", "key.json"])
def test_neither_a_sheet_nor_a_key_is_overwritten(ceg, write_output, existing):
    Path(existing).write_text("precious")
    assert "already exists" in ceg("sheet", write_output("a", ["Ant"]), *FILES, status=2).err
    assert [path.read_text() for path in Path().glob("*.*")] == ["precious"]


def test_no_key_is_left_without_its_sheet(ceg, write_output):
    Path("file").touch()
    ceg("sheet", write_output("a", ["Ant"]), "--output=file/sheet.csv", "--key=key.json", status=2)
    assert not Path("key.json").exists()


def test_story_text_stays_text_in_a_spreadsheet_and_reads_back(ceg, write_output):
    cells = {"=1+1": "'=1+1", "@Al left": "'@Al left", "3.50": "'3.50", "true": "'true", 'Zoë; "🦉"': 'Zoë; "🦉"'}
    ceg("sheet", write_output("a", [*cells, ""]), *FILES)
    assert {row[2] for row in read_sheet()[1]} == {*cells.values(), "(no ending)"}
    fill("ann.csv", dict.fromkeys(cells.values(), "21"), edit=lambda rows: [[c.lstrip("'") for c in r] for r in rows])
    assert table(ceg("ratings", "ann.csv", "--key=key.json", "--format=csv"))["a"] == ["2.000", "1.000"]


def test_means_and_agreement_equal_a_worked_example(ceg, small_sheet):
    # Reasonableness: 1, 2 and 3 are given 3, 2 and 3 times, so their middle ranks are 1.5, 4 and 6.5. The raters
    # differ on 1-2 and on 2-3, and alpha = 1 - 7 * (2 * 2.5**2) / (6 * 2.5**2 + 6 * 2.5**2 + 9 * 5**2) = 17 / 24.
    result = ceg("ratings", fill("ann.csv", ANN), fill("bob.csv", BOB), "--key=key.json", "--format=csv")
    assert table(result) == {
        "System": ["Reasonableness", "Fluency"],
        "a": ["2.750", "3.000"],
        "b": ["1.250", "2.000"],
        "Stories": ["2", "2"],
        "Krippendorff's alpha": ["0.708", "1.000"],
        "Exact agreement": ["0.500", "1.000"],
    }
    assert "warning" not in result.err


def test_alpha_equals_krippendorffs_published_example():
    # "Computing Krippendorff's Alpha-Reliability" (2011): four observers, twelve units, seven values missing.
    observers = ["123321412...", "1233224125.3", ".3332342251.", "12332441251."]
    units = [[int(value) for value in unit if value != "."] for unit in zip(*observers, strict=True)]
    assert round(ordinal_alpha(units), 3) == 0.815


def test_a_sheet_reads_the_same_after_a_spreadsheet_has_had_it(ceg, small_sheet):
    def rearranged(rows):
        header, *rows = ([*reversed(row), "a comment"] for row in rows)
        return [["Ann's ratings"], [], [title.upper() for title in header], *reversed(rows), [""] * 6]

    decimals = {ending: [f"{rating},00" for rating in pair] for ending, pair in ANN.items()}
    fill("saved.csv", decimals, edit=rearranged, delimiter=";")
    assert ceg("ratings", "saved.csv", "--key=key.json") == ceg("ratings", fill("ann.csv", ANN), "--key=key.json")


def test_retyped_quotes_and_accents_are_the_same_text(ceg, write_output):
    ceg("sheet", write_output("a", ["Zoë's out."]), *FILES)
    sheet = Path(fill("ann.csv", {"Zoë's out.": "32"}))
    sheet.write_text(sheet.read_text("utf-8").replace("ë'", "e\u0308\u2019"), "utf-8")
    assert table(ceg("ratings", sheet, "--key=key.json", "--format=csv"))["a"] == ["3.000", "2.000"]


def test_an_ending_that_two_systems_share_is_rated_once_for_both(ceg, write_output):
    ceg("sheet", write_output("a", ["Same", "Ant"]), write_output("b", ["Same", "Bat"]), *FILES)
    assert len(read_sheet()[1]) == 3
    fill("ann.csv", {"Same": "33", "Ant": "22", "Bat": "11"})
    result = table(ceg("ratings", "ann.csv", "--key=key.json", "--format=csv"))
    assert (result["a"][0], result["b"][0], result["Krippendorff's alpha"][0]) == ("2.500", "2.000", "")


def test_a_story_counts_only_when_all_its_endings_are_rated(ceg, small_sheet):
    result = ceg("ratings", fill("ann.csv", ANN | {"Bee": ("", "2")}), "--key=key.json", "--format=csv")
    assert (table(result)["a"], table(result)["Stories"]) == (["3.000", "3.000"], ["1", "2"])
    assert "ann.csv lacks a rating for 1 of 4 items" in result.err


@pytest.mark.parametrize("rating", ["0", "4", "2.5", "2-3", "good", "12"])
def test_a_rating_off_the_scale_is_refused(ceg, small_sheet, rating):
    fill("ann.csv", dict.fromkeys(ANN, ("1", rating)))
    assert f"ann.csv, row 2: fluency is '{rating}'" in ceg("ratings", "ann.csv", "--key=key.json", status=2).err


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: [*rows, rows[1]], "row 6: item0001 is also at ann.csv, row 2"),
        (lambda rows: [*rows, ["Mean", "", "", "2", "2"]], "row 6: the key has no item 'Mean'"),
        (lambda rows: [rows[0], [rows[1][0], *rows[2][1:]]], "row 2: the ending of item0001 should be"),
        (lambda rows: [row[:4] for row in rows], "lacks fluency"),
    ],
)
def test_a_damaged_sheet_is_refused(ceg, small_sheet, edit, message):
    assert message in ceg("ratings", fill("ann.csv", ANN, edit=edit), "--key=key.json", status=2).err


def test_the_wrong_files_are_refused(ceg, small_sheet):
    fill("ann.csv", ANN)
    ceg("sheet", "b", "a", "--output=other.csv", "--key=other.json")
    assert "another sheet's" in ceg("ratings", "ann.csv", "--key=other.json", status=2).err
    assert "has no ratings" in ceg("ratings", "sheet.csv", "--key=key.json", status=2).err
    assert "given twice" in ceg("ratings", "ann.csv", "./ann.csv", "--key=key.json", status=2).err
    Path("config.json").write_text('{"format_version": 1}')
    assert "not a key" in ceg("ratings", "ann.csv", "--key=config.json", status=2).err


@pytest.mark.parametrize(
    ("ratings", "options"),
    [(ANN, {}), (ANN, {"delimiter": ";", "edit": lambda rows: [rows[0], *rows[:0:-1]]}), ({"Ant": "33"}, {})],
)
def test_a_copy_or_an_earlier_save_of_a_sheet_is_no_second_rater(ceg, small_sheet, ratings, options):
    sheets = fill("ann.csv", ANN), fill("bob.csv", BOB), fill("copy.csv", ratings, **options)
    assert "ann.csv and copy.csv hold the same" in ceg("ratings", *sheets, "--key=key.json", status=2).err


def test_a_copy_with_a_correction_is_no_second_rater(ceg, write_output):
    ratings = {f"Z{'z' * number}": f"{1 + number % 3}2" for number in range(30)}
    ceg("sheet", write_output("a", list(ratings)), *FILES)
    sheets = fill("ann.csv", ratings), fill("final.csv", ratings | {"Z": "32"})
    assert "hold the same" in ceg("ratings", *sheets, "--key=key.json", status=2).err


def test_raters_who_sign_their_sheets_may_agree_on_everything(ceg, small_sheet):
    ann, bob = (fill(f"{name}.csv", ANN, edit=signed(name)) for name in ("Ann", "Bob"))
    assert table(ceg("ratings", ann, bob, "--key=key.json", "--format=csv"))["Exact agreement"] == ["1.000", "1.000"]
    again = fill("again.csv", BOB, edit=signed("ann"))
    assert "name the same rater" in ceg("ratings", ann, again, "--key=key.json", status=2).err


def test_raters_who_divide_a_sheet_may_agree_where_they_overlap(ceg, small_sheet):
    halves = fill("ann.csv", {"Ant": "33", "Bat": "12"}), fill("bob.csv", {"Ant": "33", "Ape": "23", "Bee": "11"})
    assert table(ceg("ratings", *halves, "--key=key.json", "--format=csv"))["Stories"] == ["2", "2"]


@pytest.mark.parametrize(
    "change",
    [
        lambda key: key.update(systems=[]),
        lambda key: key.update(systems=[["a"], "b"]),
        lambda key: key["items"][0].update(context=7),
        lambda key: key["items"][0].update(systems=["c"]),
        lambda key: key["items"].append(key["items"][0]),
    ],
)
def test_a_key_of_the_wrong_shape_is_refused(ceg, small_sheet, change):
    change(key := json.loads(Path("key.json").read_text()))
    Path("key.json").write_text(json.dumps(key))
    assert "not a key" in ceg("ratings", fill("ann.csv", ANN), "--key=key.json", status=2).err


def test_the_ratings_of_a_system_that_read_given_events_say_so(ceg, write_output):
    ceg("sheet", write_output("a", ["Ant"], settings={"events": "given"}), *FILES)
    assert "read given events" in ceg("ratings", fill("ann.csv", ANN), "--key=key.json").out


def test_ratings_are_tested_by_story_in_pairs(ceg, write_output):
    """Stories vary far more than the systems do, so only a paired test finds the margin of a fifth."""
    endings = {name: [f"Owl {name} slept: z{'z' * number}" for number in range(60)] for name in ("a", "b")}
    for name, own in endings.items():
        write_output(name, own)
    ceg("sheet", "a", "b", *FILES)
    scores = {"a": np.tile([1, 3, 2], 20), "b": np.tile([1, 3, 2], 20) + np.isin(np.arange(60) % 15, [0, 2, 3])}
    ratings = {text: f"{score}3" for name in scores for text, score in zip(endings[name], scores[name], strict=True)}
    sheets = [fill(f"{name}.csv", ratings, edit=signed(name)) for name in ("ann", "bob")]
    result = ceg("ratings", *sheets, "--key=key.json", "--format=csv")
    _, row, *_ = csv.DictReader(result.out.splitlines())
    low, high, gap, gap_low, gap_high, p = (float(row[f"reasonableness_{column}"]) for column in TEST_COLUMNS)
    assert (high - low) / 2 == pytest.approx(1.96 * scores["b"].std() / 60**0.5, rel=0.1)
    assert (gap, gap_high - gap_low) == pytest.approx((0.2, 2 * 1.96 * 0.4 / 60**0.5), rel=0.1) and p < 0.001
    assert float(row["fluency_p"]) == 1
    assert "Against b" in ceg("ratings", "ann.csv", "--key=key.json", "--baseline=b").out


def test_means_of_three_raters_tie_as_their_sums_do():
    sums = np.random.default_rng(0).integers(3, 10, (2, 1, 50, 1))
    whole, thirds = (paired_bootstrap(list(sums / raters), lambda total: total, 0, 0)[1][0].p for raters in (1, 3))
    assert whole == thirds
