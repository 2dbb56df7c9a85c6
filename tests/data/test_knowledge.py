import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from ceg_jax.ceg.answer_key import KeyItem, read_answer_key
from ceg_jax.ceg.knowledge import KnowledgeRow, Statement, read_knowledge, without_stories
from ceg_jax.ceg.relations import PAPER_RELATIONS
from ceg_jax.data.records import Relation, Story
from ceg_jax.data.stories import read_stories
from ceg_jax.errors import UserError

STORY = ("Al woke.", "Mr. Ash knocked.", "Al didn't answer.", "Ash left.", "Al slept.")
CELLS = {2: "Ash  feel(s) lonely >Motivates> Ash knocks", 6: "Ash knocks >Causes/Enables> Al  hides"}
STATEMENTS = (Statement("cause_emotion", "Ash feel(s) lonely"), Statement("effect_event", "Al hides"))


def glucose_row(cells=CELLS, **changes):
    row = {"story": " ".join(STORY), "selected_sentence": STORY[1], "selected_sentence_index": 1, **changes}
    return row | {f"{dimension}_specificNL": cells.get(dimension, "escaped") for dimension in range(1, 11)}


def write_csv(folder, *rows):
    with (folder / "k.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return folder / "k.csv"


def read_csv(folder, *rows, relations=PAPER_RELATIONS):
    return read_knowledge(str(write_csv(folder, *rows)), relations)


def read_json_lines(folder, *changes, relations=PAPER_RELATIONS):
    line = {"story": STORY, "sentence": 1, "relation": "cause_event", "event": "Ash arrives"}
    (folder / "k.jsonl").write_text("\n".join(json.dumps(line | change) for change in changes))
    return read_knowledge(str(folder / "k.jsonl"), relations)


def test_a_cause_is_the_first_half_and_an_effect_the_second(tmp_path):
    assert read_csv(tmp_path, glucose_row()) == [KnowledgeRow(STORY, 1, STATEMENTS)]


def test_only_the_train_split_of_parquet_knowledge_is_read(tmp_path):
    for name, row in [("train", glucose_row()), ("test", glucose_row(selected_sentence=STORY[0]))]:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / f"{name}.parquet")
    assert read_knowledge(str(tmp_path), PAPER_RELATIONS) == [KnowledgeRow(STORY, 1, STATEMENTS)]


def test_the_selected_sentence_mends_a_missing_full_stop(tmp_path):
    story = ("Al woke", *STORY[1:])
    assert read_csv(tmp_path, glucose_row(story=" ".join(story))) == [KnowledgeRow(story, 1, STATEMENTS)]


def test_the_index_picks_between_two_equal_sentences(tmp_path):
    story = "Al woke. Ash knocked. Al hid. Ash knocked. Al slept."
    (row,) = read_csv(tmp_path, glucose_row(story=story, selected_sentence="Ash knocked.", selected_sentence_index=3))
    assert row.sentence == 3


@pytest.mark.parametrize(
    ("odd_row", "kept", "report"),
    [
        (glucose_row(CELLS | {1: "Ash arrives"}), 2, "lack an event or a single >Connective>: 1"),
        (glucose_row(CELLS | {1: ">Causes> Ash knocks"}), 2, "lack an event or a single >Connective>: 1"),
        (glucose_row(story=" ".join(STORY[:4])), 2, "does not split into five sentences: 1"),
        (glucose_row(selected_sentence="Bo sang."), 1, "the selected sentence is not in the story: 1"),
        (glucose_row({}), 1, "no usable statement: 1"),
    ],
)
def test_oddities_are_counted_and_reported(tmp_path, caplog, odd_row, kept, report):
    caplog.set_level("INFO", "ceg_jax")
    assert [row.statements for row in read_csv(tmp_path, glucose_row(), odd_row)] == [STATEMENTS] * kept
    assert f"{report} (first at {tmp_path / 'k.csv'}, row 3)" in caplog.text


def test_relations_out_of_use_and_relations_never_taught_are_reported(tmp_path, caplog):
    relations = [PAPER_RELATIONS[1], Relation("why", "goal", "why <sentence>")]
    assert read_csv(tmp_path, glucose_row(), relations=relations)[0].statements == STATEMENTS[:1]
    assert "not in model.relations: 1" in caplog.text
    assert "no statements for why" in caplog.text


def test_knowledge_with_nothing_to_teach_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no statements for why"):
        read_csv(tmp_path, glucose_row(), relations=[Relation("why", "goal", "why <sentence>")])


def test_json_lines_are_grouped_by_story_and_sentence(tmp_path):
    rows = read_json_lines(tmp_path, {}, {"sentence": 4}, {"relation": "effect_event", "event": "Al hides"})
    arrives = Statement("cause_event", "Ash arrives")
    assert rows == [KnowledgeRow(STORY, 1, (arrives, STATEMENTS[1])), KnowledgeRow(STORY, 4, (arrives,))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"relation": "cause"}, "unknown relation 'cause'"),
        ({"sentence": 5}, "sentence is 5, .* from 0 to 4"),
        ({"sentence": -1}, "sentence is -1"),
        ({"sentence": True}, '"sentence" must be a whole number'),
        ({"event": " "}, "the event is empty"),
        ({"story": ["Al woke.", ""]}, "sentence 2 is empty"),
    ],
)
def test_a_faulty_statement_is_refused_with_its_row(tmp_path, change, message):
    with pytest.raises(UserError, match=f"k.jsonl, row 2: {message}"):
        read_json_lines(tmp_path, {}, change)


@pytest.mark.parametrize(
    "held_out",
    [
        Story(STORY[:4], STORY[4]),
        Story(("al woke .", "mr. ash  knocked .", "al did n't answer .", "ash left ."), "al slept ."),
        Story(STORY[:4], "Al went back to sleep."),
        Story(STORY[:3], "Ash left. Al slept."),
    ],
)
def test_the_leak_filter_knows_a_story_in_any_spelling(held_out):
    other = KnowledgeRow(("Al woke.", "Al ate."), 0, STATEMENTS)
    rows = [KnowledgeRow(STORY, 0, STATEMENTS), other, KnowledgeRow(STORY, 1, STATEMENTS)]
    assert without_stories(rows, [held_out]) == ([other], 1)


def test_the_sample_teaches_every_relation_and_leaks_two_test_stories(caplog):
    stories = read_stories("sample")
    kept, left_out = without_stories(read_knowledge("sample", PAPER_RELATIONS), stories.split("test"))
    assert left_out == 2
    assert {row.story for row in kept} == {(*story.context, story.ending) for story in stories.split("train")[:216]}
    assert len({statement.relation for row in kept for statement in row.statements}) == 10
    assert not caplog.text


def test_the_answer_key_has_an_item_for_each_filled_dimension(tmp_path):
    cells = {3: "Ash is outside >Enables> x****Ash is  here >Enables> y", 7: "x >Causes> Al feel(s) shy****escaped"}
    assert read_answer_key(write_csv(tmp_path, glucose_row(cells, story="****".join(STORY)))) == [
        KeyItem(STORY, 1, "cause_location", 3, ("Ash is outside", "Ash is here")),
        KeyItem(STORY, 1, "effect_emotion", 7, ("Al feel(s) shy",)),
    ]


def test_a_malformed_reference_is_refused(tmp_path):
    with pytest.raises(UserError, match="row 2: a reference in 3_specificNL"):
        read_answer_key(write_csv(tmp_path, glucose_row({3: "Ash is outside"}, story="****".join(STORY))))


def test_the_key_and_the_training_data_cannot_be_swapped(tmp_path, warnings):
    with pytest.raises(UserError, match="test key"):
        read_answer_key(write_csv(tmp_path, glucose_row()))
    read_answer_key(write_csv(tmp_path, glucose_row(story="****".join(STORY))))
    assert "Is it the training data?" in warnings()
    with pytest.raises(UserError, match="test key"):
        read_csv(tmp_path, glucose_row({1: "a >Causes> b****c >Causes> d"}, story="****".join(STORY)))


def test_training_data_may_have_stars_between_its_sentences(tmp_path):
    assert read_csv(tmp_path, glucose_row(story="****".join(STORY))) == [KnowledgeRow(STORY, 1, STATEMENTS)]


def test_real_glucose_gives_its_known_counts(shared, warnings):
    rows = read_knowledge(str(shared / "data/glucose/train.csv"), PAPER_RELATIONS)
    assert not warnings()
    assert (len(rows), sum(len(row.statements) for row in rows)) == (1_193, 5_068)
    held_out = [read_stories(str(shared / f"data/rocstories/{name}")).split("all") for name in ("dev", "test")]
    assert without_stories(rows, [*held_out[0], *held_out[1]])[1] == 67
    assert len(read_knowledge(str(shared / "data/glucose/official_layout_10.csv"), PAPER_RELATIONS)) == 10


def test_the_real_key_gives_its_known_counts(shared):
    items = read_answer_key(shared / "data/glucose/test_set_answer_key.csv")
    assert [len(item.references) for item in items] == [3] * 1_002
    assert sum(item.sentence == 4 for item in items) == 130
