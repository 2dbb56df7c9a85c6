import json

import pytest

from ceg_jax.data.cloze import ClozeItem, read_cloze
from ceg_jax.data.endings import prediction_line, read_prediction_lines, read_predictions
from ceg_jax.data.records import Prediction, Story
from ceg_jax.errors import UserError

STORIES = [Story(("Al woke.",), "Al ate."), Story(("Bo ran.",), "Bo fell."), Story(("Cy sang.",), "Cy bowed.")]
PREDICTIONS = [
    Prediction(("Al woke.",), "Al ate.", "Al  sat\n🙂", ("why",), (" a\n",), ("Al sat.", "")),
    Prediction(("Bo ran.",), "Bo fell.", ""),
    Prediction(("Cy sang.",), "Cy bowed.", "Cy left."),
]
CLOZE_HEADER = (
    "InputSentence1,InputSentence2,InputSentence3,InputSentence4,"
    "RandomFifthSentenceQuiz1,RandomFifthSentenceQuiz2,AnswerRightEnding\n"
)


def write(folder, content, name="endings.txt"):
    (folder / name).write_bytes(content.encode())
    return folder / name


def write_predictions(folder, predictions):
    return write(folder, "".join(prediction_line(each) + "\n" for each in predictions), "predictions.jsonl")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a  b\nNA\nc\n", ["a  b", "NA", "c"]),
        ("\ufeffa\r\n b \r\nc", ["a", "b", "c"]),
        ("\nb\n\n", ["", "b", ""]),
        ("a\nb\nc\n\n\n", ["a", "b", "c"]),
        ("a\u2028b\n{c}\nd\x0ce\n", ["a\u2028b", "{c}", "d\x0ce"]),
    ],
)
def test_each_line_is_one_ending_even_when_empty(tmp_path, content, expected):
    predictions = read_predictions(write(tmp_path, content), STORIES)
    assert [each.ending for each in predictions] == expected
    assert [each.target for each in predictions] == ["Al ate.", "Bo fell.", "Cy bowed."]


@pytest.mark.parametrize(("content", "found"), [("a\nb\n", 2), ("a\nb\nc\nd\n", 4), ("a\n\nb\nc\n", 4), ("", 0)])
def test_another_count_of_endings_is_refused(tmp_path, content, found):
    with pytest.raises(UserError, match=f"endings.txt has {found} endings for 3 stories"):
        read_predictions(write(tmp_path, content), STORIES)


def test_a_limit_cuts_a_full_file_or_one_that_names_its_stories(tmp_path):
    for content in ("a\n", "a\nb\nc\n"):
        assert [each.ending for each in read_predictions(write(tmp_path, content), STORIES[:1], available=3)] == ["a"]
    for lines in (PREDICTIONS, PREDICTIONS[:2]):
        assert read_predictions(write_predictions(tmp_path, lines), STORIES[:1], available=3) == PREDICTIONS[:1]
    with pytest.raises(UserError, match=r"2 endings for 1 stories \(3 before --limit\)"):
        read_predictions(write(tmp_path, "a\nb\n"), STORIES[:1], available=3)


def test_a_table_is_not_scored_as_endings(tmp_path):
    with pytest.raises(UserError, match="is named as a table"):
        read_predictions(write(tmp_path, "0,a\n1,b\n2,c\n", "target.csv"), STORIES)


def test_written_predictions_read_back_identical(tmp_path):
    path = write_predictions(tmp_path, PREDICTIONS)
    assert read_prediction_lines(path) == read_predictions(path, STORIES) == PREDICTIONS


def test_predictions_are_written_readably_and_each_on_one_line():
    line = prediction_line(Prediction(("Zoë woke.",), None, "Al\u2028sat\x85🙂"))
    assert "Zoë" in line and "🙂" in line and len(line.splitlines()) == 1
    assert json.loads(line)["ending"] == "Al\u2028sat\x85🙂"


@pytest.mark.parametrize("key", ["ending", "target"])
def test_the_limit_on_an_endings_length_holds_in_json_lines(tmp_path, key):
    line = {"story": ["Al woke."], "target": "Al ate.", "ending": "Al sat."} | {key: "a" * 5001}
    with pytest.raises(UserError, match=f"row 1: the {key} has 5,001 characters"):
        read_prediction_lines(write(tmp_path, json.dumps(line), "theirs.jsonl"))


def test_samples_are_written_only_when_there_are_some():
    keys = ["story", "target", "ending", "relations", "events"]
    assert [list(json.loads(prediction_line(each))) for each in PREDICTIONS[:2]] == [[*keys, "samples"], keys]


def test_predictions_for_other_stories_are_refused(tmp_path):
    with pytest.raises(UserError, match="row 1: its story is not the one"):
        read_predictions(write_predictions(tmp_path, PREDICTIONS[::-1]), STORIES)
    with pytest.raises(UserError, match="row 1: its target is not the one"):
        read_predictions(write_predictions(tmp_path, PREDICTIONS[:1]), [Story(("Al woke.",), "Al slept.")])


def test_predictions_made_without_targets_take_the_stories_own(tmp_path):
    path = write_predictions(tmp_path, [Prediction(("Al woke.",), None, "Al sat.")])
    assert read_predictions(path, STORIES[:1]) == [Prediction(("Al woke.",), "Al ate.", "Al sat.")]


def test_a_prediction_with_the_wrong_number_of_events_is_refused(tmp_path):
    with pytest.raises(UserError, match="row 1: found 2 events"):
        read_prediction_lines(write_predictions(tmp_path, [Prediction(("A.",), None, "B.", ("why",), ("a", "b"))]))


def test_a_cloze_answer_counts_from_zero(tmp_path):
    items = read_cloze(write(tmp_path, CLOZE_HEADER + "A.,B.,C.,D.,No.,Yes.,2\nA.,B.,C.,D.,Yes.,No.,1.0\n"))
    story = Story(("A.", "B.", "C.", "D."), "Yes.")
    assert items == [ClozeItem(story, ("No.", "Yes."), 1), ClozeItem(story, ("Yes.", "No."), 0)]


@pytest.mark.parametrize(
    ("cells", "message"),
    [("No.,Yes.,0", "must be 1 or 2"), ("No.,Yes.,", "must be a whole number"), (",Yes.,2", "the ending is empty")],
)
def test_a_faulty_cloze_item_is_refused(tmp_path, cells, message):
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        read_cloze(write(tmp_path, f"{CLOZE_HEADER}A.,B.,C.,D.,{cells}\n"))


def test_the_real_cloze_items_are_all_read(shared):
    assert len(read_cloze(shared / "data/story_cloze/val_2016.csv")) == 1_871
