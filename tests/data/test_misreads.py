"""Files that could be misread give the clean stories, or a message with the row and the cause."""

import json
from pathlib import Path

import pytest

from ceg_jax.data.cloze import read_cloze
from ceg_jax.data.records import Story
from ceg_jax.data.stories import read_stories
from ceg_jax.errors import UserError

FAULTS = Path(__file__).parents[1] / "faults"
HAT = Story(
    ("Tom lost his hat.", "The wind, he said, was strong.", "He ran after it.", "It fell in a pond."),
    "He bought a new one.",
)
KITE = Story(
    ("Ivo built a kite.", "The wind was weak all morning.", "He waited on the hill.", "At noon a gust arrived."),
    "Ivo flew the kite until dark.",
)
SENTENCES = (*KITE.context, KITE.ending)
CONTEXT, WHOLE, CELLS = " ".join(KITE.context), " ".join(SENTENCES), ",".join(SENTENCES)
FIVE = "sentence1,sentence2,sentence3,sentence4,sentence5"


def stories(path, **options):
    return read_stories(str(path), **options).split("all")


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return stories(tmp_path / name, **options)

    return read


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("tables/text_ending_nostop.csv", 1, Story(HAT.context, "He bought a new one")),
        ("tables/five_and_ending_dup.csv", 1, HAT),
        ("tables/joined_hdr_case.csv", 2, HAT),
        ("tables/raw_tsv_quote.tsv", 1, Story(('"Hi," said Tom.', *HAT.context[1:]), HAT.ending)),
        ("tables/onecol_semicolon_locale.csv", 1, HAT),
        ("context_only/test.post", 3, KITE),
        ("plain_text/tab_without_stop.txt", 1, Story((*KITE.context[:3], "At noon a gust arrived"), KITE.ending)),
        ("cloze_as_stories/cloze.csv", 3, KITE),
        ("leftovers/stories.txt", 3, KITE),
    ],
)
def test_a_file_in_a_known_layout_gives_its_stories_and_no_warning(warnings, name, count, first):
    found = stories(FAULTS / name)
    assert (len(found), found[0], warnings()) == (count, first, "")


@pytest.mark.parametrize("with_endings", [True, False])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tables/excel_name_error.csv", "row 2: '#NAME.' is a spreadsheet's error"),
        ("plain_text/numbered.txt", r"row 1: '1\.' .* a number or an id"),
        ("plain_text/nohdr_tab.txt", "row 1: '8bbe6d11-141e' .* a number or an id"),
        ("plain_text/bars.txt", "row 1: .* bars"),
        ("plain_text/headerless.txt", "row 1: .* Give the table a header"),
        ("plain_text/wrapped.txt", "row 1: the line stops at 'He ran'"),
        ("plain_text/sentence_a_line.txt", "row 5: '------' is a dividing line"),
    ],
)
def test_a_file_with_more_or_less_than_stories_is_refused(name, message, with_endings):
    with pytest.raises(UserError, match=f"{name}, {message}"):
        stories(FAULTS / name, with_endings=with_endings)


def test_a_column_that_may_hold_the_endings_is_named():
    with pytest.raises(UserError, match="row 2: the column 'endings' holds text"):
        stories(FAULTS / "tables/text_endings.csv")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("case.csv", f"text,ending\n{CONTEXT} {KITE.ending.upper()},{KITE.ending}\n"),
        ("spacing.csv", f"text,ending\n{CONTEXT} Ivo flew  the kite until dark !,{KITE.ending}\n"),
        ("whole.jsonl", json.dumps({"story": SENTENCES, "target": KITE.ending})),
        ("prompt.csv", f"prompt,text,title\n{SENTENCES[0]},{WHOLE},The kite that flew for a day\n"),
        ("semicolons.csv", f"text\n{WHOLE};\n"),
        ("tab.txt", f"{CONTEXT}\t{KITE.ending}\n"),
        ("header.csv", f"{FIVE}\n{CELLS}\n{FIVE.upper().replace('E1', 'E 1')},\n"),
    ],
)
def test_other_files_of_these_kinds_give_the_clean_story(read, warnings, name, content):
    assert (read(name, content), warnings()) == ((KITE,), "")


def test_an_ending_is_taken_out_of_a_context_that_lacks_the_full_stop_before_it(read):
    [story] = read("s.csv", f"text,ending\n{CONTEXT[:-1]} {KITE.ending},{KITE.ending}\n")
    assert story.context == (*KITE.context[:3], "At noon a gust arrived")


def labelled_lines(*contexts, **more):
    lines = ({"story": c, "target": KITE.ending, "origin_sentence": [*"abcdefghij"][: 2 * len(c)]} for c in contexts)
    return "\n".join(json.dumps(line | more) for line in lines)


@pytest.mark.parametrize("others", [0, 3])
def test_a_labelled_story_loses_its_ending_and_the_events_of_it(read, others):
    found = read("s.jsonl", labelled_lines(SENTENCES, *[KITE.context] * others))
    assert set(found) == {Story(KITE.context, KITE.ending, tuple("abcdefgh"))}


def test_an_ending_that_may_be_a_sentence_of_the_context_is_refused_if_labelled_or_common(read):
    with pytest.raises(UserError, match="row 4: the context ends with the gold ending"):
        read("s.jsonl", labelled_lines(*[KITE.context] * 3, SENTENCES[1:]))
    lines = [{"story": story, "target": KITE.ending} for story in [*[KITE.context] * 3, *[SENTENCES[1:]] * 2]]
    with pytest.raises(UserError, match=r"row 4: the context ends with the gold ending \(likewise in 2 of 5"):
        read("s.jsonl", "\n".join(map(json.dumps, lines)))


@pytest.mark.parametrize("key", ["relation", "Relations", "realtions", "relation_names", "order"])
def test_a_misspelt_key_of_relations_is_refused(read, key):
    with pytest.raises(UserError, match=f"row 1: the key '{key}' is not read. Name it \"relations\""):
        read("s.jsonl", labelled_lines(KITE.context, **{key: ["effect_event", "cause_event"]}))


@pytest.mark.parametrize("key", ["locations", "translations", "original_sentences"])
def test_a_list_under_another_key_is_passed_over(read, key):
    assert read("s.jsonl", json.dumps({"story": KITE.context, "target": KITE.ending, key: KITE.context})) == (KITE,)


def test_one_whole_story_among_contexts_loses_its_ending_but_one_that_repeats_itself_does_not(read, warnings):
    lines = [*[(KITE.context, KITE.ending)] * 3, (SENTENCES, KITE.ending), (KITE.context, KITE.context[-1])]
    found = read("s.jsonl", "\n".join(json.dumps({"story": story, "target": target}) for story, target in lines))
    assert [story.context for story in found] == [KITE.context] * 5
    assert "row 5: the context ends with the gold ending" in warnings()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *(
            ("s.txt", f"{start}{WHOLE}\n" * 2, "row 1: .* a number or an id")
            for start in ("1) ", "(12) ", "[3] ", "Story 4: ", "7\t", "0 ", "5 - ", "0,", "s0;", "8bbe6d11-141e ")
        ),
        *(("s.txt", f"{WHOLE}{end}\n" * 2, "row 1: .* label or a rating") for end in ("\tpositive", " 4.5", " (4/5)")),
        ("s.txt", f"The Kite\t{WHOLE}\n" * 2, "row 1: 'The Kite' .* title"),
        ("s.txt", f"- {WHOLE}\n" * 2, "row 1: .* a bullet or a label"),
        ("s.txt", f"{CONTEXT} Ending: {KITE.ending}\n" * 2, "row 1: 'Ending: Ivo .* a bullet or a label"),
        ("s.txt", " | ".join(SENTENCES), "row 1: .* bars"),
        ("s.txt", "****".join(SENTENCES), "row 1: .* stars"),
        ("s.txt", str(list(SENTENCES)), "row 1: .* cells of a table"),
        ("s.txt", "; ".join(SENTENCES), "row 1: .* cells of a table"),
        ("s.txt", "Al woke. He ate. He met\nBo at noon. They ran. Al won.\n", "row 1: the line stops at 'He met'"),
        ("s.txt", "Al woke. He ate. He met Bo.\nThey ran. Al won.\n\n" * 2, "row 1: each group of lines"),
        ("s.csv", f"text\n1. {WHOLE}\n", "row 2: .* a number or an id"),
        ("s.csv", f"text\n{WHOLE},3\n", "row 2: .* cells of a table"),
        ("s.csv", f"text,continuation\n{CONTEXT},{KITE.ending}\n", "row 2: the column 'continuation'"),
        ("s.csv", f"text,Gold_Ending\n{WHOLE},Yes\n", "row 2: the column 'goldending'"),
        ("s.csv", f"{FIVE}\n{CELLS}\nsentence5,sentence4,sentence3,sentence2,sentence1\n", "row 3: .* another header"),
        ("s.csv", f"{CELLS}\n{FIVE}\n{CELLS}\n", "row 1: this is data, but the header is in row 2"),
        ("s.csv", f"{FIVE}\n{CELLS}\nA.,B.,C.,D.,#VALUE!\n", "row 3: '#VALUE!' is a spreadsheet's error"),
        ("s.csv", f"id,story\n1,{WHOLE}\n", "row 1 is 'id,story'"),
        ("s.post", "\t".join(KITE.context), r"there is no .*s\.response"),
    ],
    ids=lambda value: value[:24],
)
def test_other_files_of_these_kinds_are_refused(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content", "with_endings", "warning"),
    [
        ("s.txt", f"{CONTEXT}\n" * 2, True, "sentence 4 is being taken for the gold ending"),
        ("s.txt", f"{WHOLE}\n" * 2, False, "If sentence 5 is the ending"),
        ("s.csv", f"{FIVE},ending\n{CELLS},It flew.\n", True, "If sentence 5 is the ending"),
        ("s.txt", "\n".join(KITE.context), False, "row 1: the story is one sentence"),
        ("s.txt", f"{WHOLE}\n{WHOLE}\n{WHOLE.replace('hill.', 'hill')}", True, "row 3: the context has 3 sentences"),
        ("s.txt", f"story\n{CONTEXT}\n{CONTEXT}\n", False, "row 1: 'story' is a column's name"),
        ("s.txt", f"{WHOLE}\n{WHOLE}\n3) {WHOLE}\n", True, "row 3: '3) Ivo built a kite.' starts the story with a"),
        ("s.csv", f"{FIVE},reply\n{CELLS},It flew far.\n", True, "row 2: the column 'reply' holds text"),
        ("s.csv", f"{FIVE}\nA.,B.,17,D.,E.\n", True, "row 2: '17' is a number"),
        ("s.csv", f"{FIVE}\nA.,B.,nan,D.,E.\n", True, "row 2: 'nan' often stands for a missing value"),
        ("s.csv", f"{FIVE}\nA.,Bâ€™s.,C.,D.,E.\n", True, "a wrong encoding"),
        ("s.txt", f"\x1b[32m{WHOLE}\n", True, "a control character"),
        ("s.csv", "text,ending\n" + f"{CONTEXT},{WHOLE}\n" * 2, True, "starts as its context does"),
        ("s.txt", f"<bos> {WHOLE}\n" * 2, True, "another program's marker"),
        ("s.txt", ('"' + '"\t"'.join(SENTENCES) + '"\n') * 2, True, "quoted as a table's cell"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_may_be_meant_is_read_with_a_warning(read, warnings, name, content, with_endings, warning):
    assert read(name, content, with_endings=with_endings)
    assert warning in warnings()


def test_a_story_a_sentence_a_line_is_not_many_stories(read):
    with pytest.raises(UserError, match="row 1: each group of lines"):
        read("s.txt", ("\n".join(KITE.context) + "\n\n") * 3, with_endings=False)


@pytest.mark.parametrize(
    "start", ["3 dogs sat.", "1974 was hot.", "At 5 p.m., Al met Ann Jr., Bo and Cy.", "It said </s>.", "2.5 kg fell."]
)
def test_an_unusual_story_is_not_taken_for_a_fault(read, warnings, start):
    [story] = read("s.txt", " ".join([start, *SENTENCES[1:]]))
    assert (story.context[0], warnings()) == (start, "")


@pytest.mark.parametrize(
    ("row", "first"),
    [
        ('"Hi."\tHe said "no".', ('"Hi."', 'He said "no".')),
        ('"Hi.\tBye."', ('"Hi.', 'Bye."')),
        ('"""Hi."""\t"He said ""no""."', ('"Hi."', 'He said "no".')),
        ('"Hi,\nAl."\tBye.', ("Hi, Al.", "Bye.")),
    ],
)
def test_a_tsv_keeps_its_quotes_unless_they_are_csvs(read, row, first):
    assert read("s.tsv", f"sentence1\tsentence2\tending\n{row}\tThe end.\n")[0].context == first


@pytest.mark.parametrize(("contexts", "endings"), [("post", "response"), ("source", "target"), ("src", "tgt")])
def test_a_folder_of_contexts_and_endings_keeps_its_splits(tmp_path, contexts, endings):
    for split in ("train", "val", "test"):
        (tmp_path / f"{split}.{contexts}").write_text(f"{CONTEXT}\n\n")
        (tmp_path / f"{split}.{endings}").write_text(f"It is {split}.\n")
    assert read_stories(str(tmp_path)).split("dev") == (Story(KITE.context, "It is val."),)
    assert stories(tmp_path / f"test.{contexts}") == (Story(KITE.context, "It is test."),)


@pytest.mark.parametrize(
    ("endings", "message"),
    [("A.\n", "s.post, row 2: .* no ending"), ("A.\nB.\nC.\n", "row 3: .* no story"), ("0\tA.\n1\tB.\n", "a tab")],
)
def test_contexts_and_endings_must_line_up(read, tmp_path, endings, message):
    (tmp_path / "s.response").write_text(endings)
    with pytest.raises(UserError, match=message):
        read("s.post", f"{CONTEXT}\n" * 2)


def test_blank_lines_are_skipped_only_where_they_cannot_have_shifted_an_ending(read, tmp_path):
    (tmp_path / "s.response").write_text("A.\nB.\nC.\n")
    assert [story.ending for story in read("s.post", f"{CONTEXT}\n\n" * 3)] == ["A.", "B.", "C."]
    (tmp_path / "s.response").write_text("A.\nB.\n\nC.\n")
    with pytest.raises(UserError, match=r"s.response, row 2: this ending has no story"):
        read("s.post", f"{CONTEXT}\n\n{CONTEXT}\n{CONTEXT}\n")


def test_story_cloze_without_its_answers_has_only_contexts(read):
    lines = (FAULTS / "cloze_as_stories/cloze.csv").read_text().splitlines()
    content = "".join(line.rpartition(",")[0] + "\n" for line in lines)
    assert read("s.csv", content, with_endings=False)[0] == Story(KITE.context)
    with pytest.raises(UserError, match="no column AnswerRightEnding"):
        read("s.csv", content)


def test_story_cloze_items_are_checked_too(tmp_path):
    text = (FAULTS / "cloze_as_stories/cloze.csv").read_text()
    (tmp_path / "s.csv").write_text(text.replace("Nothing was ever tried.", "#NAME?"))
    with pytest.raises(UserError, match="row 2: '#NAME"):
        read_cloze(tmp_path / "s.csv")


def test_the_labelled_stories_of_an_earlier_run_are_never_refused_or_changed(read):
    story = Story(("1.", "#NAME?", "sentence3", "0 ||| The end."), "The end.", ("",) * 4)
    line = json.dumps({"story": story.context, "target": story.ending, "origin_sentence": story.events})
    assert read("train.txt", f"{line}\n" * 3, as_in_version_2=True) == (story,) * 3
    with pytest.raises(UserError, match="is a spreadsheet's error"):
        read("train.txt", f"{line}\n" * 3)


@pytest.mark.parametrize(
    "name", ["rocstories/official_layout_300.csv", "labelled_32.jsonl", "story_cloze/val_2016.csv"]
)
def test_real_stories_draw_no_warning(shared, warnings, name):
    assert stories(shared / f"data/{name}") and not warnings()


def test_a_whole_story_without_its_last_stop_may_come_before_one_in_lower_case(read):
    found = read("stories.txt", f"{WHOLE[:-1]}\n{WHOLE.replace('Ivo', 'ivo', 1)}\n")
    assert [len(story.context) for story in found] == [4, 4]


def test_each_rows_text_loses_the_ending_that_it_repeats(read):
    rows = [f"{CONTEXT},{KITE.ending}"] * 3 + [f"{' '.join(SENTENCES[1:])},{KITE.ending}", f"{CONTEXT[:-1]} Yes.,Yes."]
    found = read("stories.csv", "\n".join(["text,ending", *rows]))
    assert found[3].context == KITE.context[1:]
    assert found[4].context[-1] == "At noon a gust arrived"


def test_one_short_story_does_not_make_an_extra_column_the_endings(read):
    rows = [f"Write about the wind today.,{text}" for text in (CONTEXT, WHOLE, WHOLE)]
    assert read("stories.csv", "\n".join(["prompt,text", *rows]))[1].ending == KITE.ending


def test_an_isolated_repeat_inside_a_sentence_is_left_alone(read):
    odd = {"story": [*KITE.context, "He asked if Bo was home."], "target": "Bo was home."}
    lines = [{"story": KITE.context, "target": KITE.ending}] * 3 + [odd]
    assert read("stories.jsonl", "\n".join(map(json.dumps, lines)))[3].context == tuple(odd["story"])
