import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ceg_jax.ceg.relations import events_for
from ceg_jax.data.labels import PAPER_NAMES
from ceg_jax.data.records import Story
from ceg_jax.data.stories import read_stories, story_from_text
from ceg_jax.data.story_files import release_line
from ceg_jax.errors import UserError

CONTEXT = ("Al woke.", "Mr. Ash  knocked.", "Al hid.", "Ash left.")
TEXT = "Al woke. Mr. Ash  knocked. Al hid. Ash left."
CELLS = "Al woke., Mr. Ash  knocked. ,Al hid.,Ash left."
FOUR = "sentence1,sentence2,sentence3,sentence4"


def read(folder, name, content, **options):
    (folder / name).write_bytes(content.encode())
    return read_stories(str(folder / name), **options).split("all")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("official.csv", f"storyid,storytitle,{FOUR},sentence5\n7,,{CELLS},Al slept.\n"),
        ("named.csv", f"Ending,{FOUR}\nAl slept.,{CELLS}\n"),
        ("spreadsheet.txt", f"{FOUR},Sentence 5\n{CELLS},Al slept.\n".replace(",", "\t")),
        ("text.csv", f'id,text\n7,"{TEXT}\nAl slept."\n'),
        ("text.txt", f"id\ttext\n7\t{TEXT} Al slept.\n"),
        ("context.csv", f"text,ending\n{TEXT},Al slept.\n"),
        ("whole.csv", f"text,ending\n{TEXT} Al slept.,Al slept.\n"),
        ("plain.txt", f"\ufeff\r\n{TEXT} Al slept.\r\n\r\n"),
        ("release.txt", json.dumps({"story": CONTEXT, "target": " Al slept."})),
    ],
)
def test_every_format_gives_the_same_story(tmp_path, name, content):
    assert read(tmp_path, name, content) == (Story(CONTEXT, "Al slept."),)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("four.csv", f"{FOUR}\n{CELLS}\n"),
        ("blank.csv", f"{FOUR},sentence5\n{CELLS},\n"),
        ("text.csv", f"text\n{TEXT}\n"),
        ("plain.txt", TEXT),
        ("release.jsonl", json.dumps({"story": CONTEXT})),
    ],
)
def test_generating_needs_no_ending(tmp_path, name, content):
    assert read(tmp_path, name, content, with_endings=False) == (Story(CONTEXT),)


def test_generating_never_takes_a_tables_ending_for_context(tmp_path):
    (story,) = read(tmp_path, "five.csv", f"{FOUR},sentence5\n{CELLS},Al slept.\n", with_endings=False)
    assert story.context == CONTEXT


def test_a_story_that_mentions_text_is_not_a_header(tmp_path):
    stories = read(tmp_path, "plain.txt", "They call, text, and write. We wait.\nI sat, sang, and ate. I slept.\n")
    assert [story.ending for story in stories] == ["We wait.", "I slept."]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.csv", f"{FOUR},sentence5\nA.,,C.,D.,E.\n", "row 2: sentence 2 is empty"),
        ("s.csv", f"{FOUR},sentence5\nA.,B.,C.,D.,\n", "row 2: the ending is empty"),
        ("s.csv", f"{FOUR},sentense5\nA.,B.,C.,D.,E.\n", "no column for the ending"),
        ("s.csv", "sentence1,sentence3,ending\nA.,B.,C.\n", "no column sentence2"),
        ("s.csv", "id,story\n1,Al woke. Al slept.\n", "has no header with the columns"),
        ("s.csv", f"{FOUR},sentence5\n", "holds no stories"),
        ("s.txt", "", "holds no stories"),
        ("s.txt", "Al woke. Al slept.\n\nAl woke.\n", "row 3: found one sentence"),
        ("s.txt", "Al woke. " * 34, "row 1: the context has 33 sentences, and the limit is 32"),
        ("s.txt", "x" * 2000 + ". Al slept.", "row 1: a sentence has 2,001 characters"),
        ("s.txt", "Al woke. " * 10_000, "row 1: the story has 89,999 characters"),
        ("s.txt", '{"story": ["A."], "target": "B."}\n{"story": ["A', "row 2: not valid JSON"),
        ("s.jsonl", "[" * 100_000, "row 1: not valid JSON"),
        ("s.jsonl", '["A.", "B."]', "row 1: each line must be one JSON object"),
        ("s.jsonl", '{"story": ["A."]}', 'row 1: the key "target" is missing'),
        ("s.jsonl", '{"story": "A. B.", "target": "C."}', '"story" must be a list of texts'),
        ("s.jsonl", '{"story": [], "target": "C."}', "the story is empty"),
        ("s.jsonl", '{"story": ["A."], "target": "B.", "target": "C."}', "a key appears twice"),
        ("s.jsonl", '{"story": ["A \\ud83d"], "target": "B."}', "half of a character"),
        ("s.jsonl", json.dumps({"story": ["A."], "target": "B.", "origin_sentence": ["x" * 5001]}), "an event has"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_story_is_refused_with_its_file_row_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_grfs_two_files_are_joined_row_by_row(tmp_path, delimiter):
    (tmp_path / "source.csv").write_text(f"\n0,{CELLS}\n,,,,\n".replace(",", delimiter))
    (tmp_path / "target.csv").write_text(f'0{delimiter}"Then, Al\nslept."\n')
    assert read_stories(str(tmp_path)).split("all") == (Story(CONTEXT, "Then, Al slept."),)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("0,A.,B.\n1,C.,D.\n", "0,E.\n", "source.csv, row 2: this story has no ending"),
        ("0,A.,B.\n", "0,E.\n1,F.\n", "target.csv, row 2: this ending has no story"),
        ("0,A.,B.\n1,C.,D.\n", "1,F.\n0,E.\n", "target.csv, row 1: the index is 1, but its story's is 0"),
        ("0,A.,B.\n1,C.\n", "0,E.\n1,F.\n", "source.csv, row 2: found 1 sentences and expected 2"),
        ("0,A.,B.\n", "0,Well, no.\n", "target.csv, row 1: .* may lack quotes"),
        ("A.,B.\n", "E.\n", "source.csv, row 1: .* an index and then sentences"),
    ],
)
def test_grfs_files_must_line_up(tmp_path, source, target, message):
    (tmp_path / "source.csv").write_text(source)
    (tmp_path / "target.csv").write_text(target)
    with pytest.raises(UserError, match=message):
        read_stories(str(tmp_path))


def test_a_typed_story_is_all_context():
    assert story_from_text(f" {TEXT}\n") == Story(CONTEXT)


@pytest.mark.parametrize(("text", "message"), [(" ", "the story is empty"), ("Zo\udceb ran.", "not UTF-8")])
def test_an_unusable_typed_story_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        story_from_text(text)


def test_each_sentence_needs_one_event_for_each_relation(tmp_path):
    lines = [json.dumps({"story": ["A.", "B."], "target": "C.", "origin_sentence": [""] * n}) for n in (20, 19)]
    stories = read(tmp_path, "s.txt", "\n".join(lines))
    assert events_for(stories[0], PAPER_NAMES, PAPER_NAMES) == ("",) * 20
    with pytest.raises(UserError, match=r"s\.txt, row 2: found 19 events, but 2 sentences and 10 relations need 20"):
        events_for(stories[1], PAPER_NAMES, PAPER_NAMES)


SENTENCE = st.text('a ."\\{\t\u2028\x85é🙂', min_size=1, max_size=10).map(str.strip).filter(bool)
EVENTS = st.lists(st.text('a \n\r\0"\xa0\ufffd🙂', max_size=6), max_size=4).map(tuple)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.builds(Story, st.lists(SENTENCE, min_size=1, max_size=5).map(tuple), SENTENCE.map("The end {}".format), EVENTS)
)
def test_a_labelled_story_reads_back_identical(tmp_path_factory, story):
    assert read(tmp_path_factory.mktemp("release"), "train.txt", release_line(story) + "\n") == (story,)


def test_reading_json_lines_loads_no_heavy_library():
    script = (
        "import sys; from ceg_jax.data.stories import read_stories; read_stories('sample');"
        "assert not {'jax', 'spacy', 'datasets', 'pyarrow'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_tsv_of_one_column_may_hold_commas(tmp_path):
    assert read(tmp_path, "one.tsv", "text\nAl, a boy, woke. He ate.\n") == (Story(("Al, a boy, woke.",), "He ate."),)


def test_a_target_column_beside_a_text_is_not_ignored(tmp_path):
    with pytest.raises(UserError, match="name it ending"):
        read(tmp_path, "target.csv", f"text,target\n{TEXT},Al slept.\n")


@pytest.mark.parametrize("arguments", [("Al woke.",), ((),), (("Al woke.",), "He ate.", "hunger")])
def test_a_story_is_not_built_from_a_strings_characters(arguments):
    with pytest.raises(UserError, match="takes a tuple"):
        Story(*arguments)
