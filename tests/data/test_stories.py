import json
import sys
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from ceg_jax.data.records import Story
from ceg_jax.data.stories import SAMPLE_FOLDER, read_stories
from ceg_jax.errors import UserError

SPLITS = ("train", "dev", "test")


def sizes(source):
    return [len(source.split(name)) for name in SPLITS]


def endings(source):
    return [[story.ending for story in source.split(name)] for name in SPLITS]


def write_official(path, mark, count):
    rows = "".join(f"A.,B.,C.,D.,{mark}{number}\n" for number in range(count))
    path.write_text("sentence1,sentence2,sentence3,sentence4,sentence5\n" + rows)


def write_parquet(path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


class HubSplit(list):
    column_names = ("text",)


def serve_hub(monkeypatch, load_dataset):
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))


@pytest.mark.parametrize("name", ["sample", str(SAMPLE_FOLDER)])
def test_the_sample_is_known_by_name_and_by_path(name):
    source = read_stories(name)
    assert (source.is_sample, source.has_splits, source.labelled) == (True, True, False)
    assert sizes(source) == [504, 4, 8]
    assert {len(story.context) for story in source.split("all")} == {4}


def test_the_releases_folder_keeps_its_splits_even_when_empty(tmp_path):
    line = json.dumps({"story": ["A."], "target": "B.", "origin_sentence": [""]})
    for name, content in [("train", line), ("dev", ""), ("test", line)]:
        (tmp_path / f"{name}.txt").write_text(content)
    source = read_stories(str(tmp_path))
    assert (source.is_sample, source.has_splits, source.labelled) == (False, True, True)
    assert sizes(source) == [1, 0, 1]


def test_events_on_only_some_stories_are_refused(tmp_path):
    lines = [{"story": ["A."], "target": "B.", "origin_sentence": ["x"]}, {"story": ["A."], "target": "C."}]
    (tmp_path / "s.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(UserError, match="row 2: this story has no events"):
        read_stories(str(tmp_path / "s.jsonl"))


def test_grfs_folder_keeps_its_splits(tmp_path):
    for name in SPLITS:
        (tmp_path / name).mkdir()
        (tmp_path / name / "source.csv").write_text("0,A.,B.\n")
        (tmp_path / name / "target.csv").write_text(f"0,{name}\n")
    assert endings(read_stories(str(tmp_path))) == [["train"], ["dev"], ["test"]]


def test_the_two_official_files_get_the_papers_split(tmp_path):
    write_official(tmp_path / "ROCStories__spring2016 - ROCStories_spring2016.csv", "s", 45_496)
    write_official(tmp_path / "ROCStories_winter2017.csv", "w", 52_665)
    (tmp_path / "cloze_test_val__spring2016.csv").touch()
    found = [(len(split), split[0], split[-1]) for split in endings(read_stories(str(tmp_path)))]
    assert found == [(89_999, "s0", "w44502"), (4_081, "w48584", "w52664"), (4_081, "w44503", "w48583")]


def test_an_edited_official_file_cannot_pass_for_the_papers_split(tmp_path):
    write_official(tmp_path / "spring2016.csv", "s", 3)
    write_official(tmp_path / "winter2017.csv", "w", 3)
    with pytest.raises(UserError, match="has 3 stories, and the official file has 52,665"):
        read_stories(str(tmp_path))


def test_drawn_splits_depend_on_the_text_alone(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"Al woke. He saw {n} cats.\n" for n in range(2000)))
    rows = "".join(f"AL WOKE .,He saw {n} cats.\n" for n in reversed(range(2000)))
    (tmp_path / "b.csv").write_text("sentence1,ending\n" + rows)
    plain, table = read_stories(str(tmp_path / "a.txt")), read_stories(str(tmp_path / "b.csv"))
    assert not plain.has_splits
    assert sum(sizes(plain)) == 2000
    assert sizes(plain) == pytest.approx([1800, 100, 100], abs=35)
    assert endings(plain) == [split[::-1] for split in endings(table)]
    for_generating = read_stories(str(tmp_path / "a.txt"), with_endings=False)
    assert [story.context[-1] for story in for_generating.split("test")] == endings(plain)[2]


def test_an_unknown_split_is_refused():
    with pytest.raises(UserError, match="train, dev, test or all"):
        read_stories("sample").split("valid")


def test_parquet_is_read_like_a_table(tmp_path):
    write_parquet(tmp_path / "s.parquet", Sentence1=["NA"], ending=[1984], tags=[["unused"]])
    assert read_stories(str(tmp_path / "s.parquet")).split("all") == (Story(("NA",), "1984"),)


def test_a_folder_of_parquet_files_is_split_by_their_names(tmp_path):
    for name in ("train-00000", "train-00001", "validation-00000", "test-00000"):
        write_parquet(tmp_path / f"{name}.parquet", text=[f"Al woke. {name}"])
    expected = [["train-00000", "train-00001"], ["validation-00000"], ["test-00000"]]
    assert endings(read_stories(str(tmp_path))) == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"story": ["Al woke. Al slept."]}, "needs the columns .* It has: 'story'"),
        ({"text": [["Al woke.", "Al slept."]]}, "row 1: the column text must hold plain text"),
        ({"sentence1": ["A.", None], "ending": ["B.", "C."]}, "row 2: sentence 1 is empty"),
    ],
)
def test_faulty_parquet_is_refused(tmp_path, columns, message):
    write_parquet(tmp_path / "s.parquet", **columns)
    with pytest.raises(UserError, match=message):
        read_stories(str(tmp_path / "s.parquet"))


def test_a_file_that_only_claims_to_be_parquet_is_refused(tmp_path):
    (tmp_path / "s.parquet").write_text("text\n")
    with pytest.raises(UserError, match="cannot be read as Parquet"):
        read_stories(str(tmp_path / "s.parquet"))


def numbered(split):
    return [f"Al woke. He was {split} number {n}." for n in range(100)]


def texts_of(source, split):
    return [f"Al woke. {story.ending}" for story in source.split(split)]


@pytest.mark.parametrize("kind", ["hub", "parquet", "column", "parquet column", "key"])
@pytest.mark.parametrize("names", [("train", "validation", "test"), ("train", "test"), ("Train", "validation")])
def test_a_source_keeps_its_own_splits_and_draws_a_missing_one_from_train(tmp_path, monkeypatch, kind, names):
    rows = [(text, name) for name in names for text in numbered(name)]
    texts, splits = zip(*rows, strict=True)
    if kind == "hub":
        serve_hub(monkeypatch, lambda _: {name: HubSplit([{"text": t} for t in numbered(name)]) for name in names})
    for name in names:
        write_parquet(tmp_path / f"{name}.parquet", text=numbered(name))
    (other := tmp_path / "other").mkdir()
    write_parquet(other / "s.parquet", text=texts, partition=splits)
    (other / "s.csv").write_text("text,Split\n" + "".join(f"{text},{name}\n" for text, name in rows))
    lines = (json.dumps({"story": [text[:8]], "target": text[9:], "set": name}) for text, name in rows)
    (other / "s.jsonl").write_text("\n".join(lines))
    files = {"parquet": tmp_path, "column": other / "s.csv", "parquet column": other / "s.parquet"}
    source = read_stories(str((files | {"hub": "someone/stories", "key": other / "s.jsonl"})[kind]))

    drawn = texts_of(source, "train")
    for split, name in (("dev", "validation"), ("test", "test")):
        if name in names:
            assert texts_of(source, split) == numbered(name)
        else:
            assert 0 < len(source.split(split)) < 15
            drawn += texts_of(source, split)
    assert source.has_splits and sorted(drawn) == sorted(numbered(names[0]))


def test_a_run_of_version_2_keeps_its_pooled_splits(tmp_path):
    for name in ("train", "test"):
        write_parquet(tmp_path / f"{name}.parquet", text=numbered(name))
    assert set(texts_of(read_stories(str(tmp_path), as_in_version_2=True), "train")) & set(numbered("test"))


def test_a_part_that_may_be_the_missing_split_is_refused(tmp_path):
    for name in ("train", "holdout"):
        write_parquet(tmp_path / f"{name}.parquet", text=numbered(name))
    with pytest.raises(UserError, match=r"holdout\.parquet may be the dev or test split"):
        read_stories(str(tmp_path))


def test_a_split_of_another_name_is_refused(tmp_path):
    (tmp_path / "s.csv").write_text("text,split\nAl woke. He ate.,train\nBo woke. He ran.,holdout\n")
    with pytest.raises(UserError, match="row 3: the split is 'holdout'"):
        read_stories(str(tmp_path / "s.csv"))


def test_hub_stories_without_full_stops_are_left_out_and_reported(monkeypatch, warnings):
    serve_hub(monkeypatch, lambda _: {"train": HubSplit([{"text": "Al woke. Al ate."}, {"text": "Bo ran Bo fell"}])})
    assert read_stories("someone/stories").split("all") == (Story(("Al woke.",), "Al ate."),)
    assert "one sentence: 1 (first at someone/stories (train), row 2)" in warnings()


def test_a_hub_failure_is_one_message(monkeypatch):
    def load_dataset(name):
        raise ConnectionError("offline")

    serve_hub(monkeypatch, load_dataset)
    with pytest.raises(UserError, match=r"someone/stories: no such file, .* hub data set \(offline\)"):
        read_stories("someone/stories")


@pytest.mark.parametrize("name", ["storys", "data/storys", "elsewhere/s.csv", "./a/b", "a/b/c", "~nobody-here/s"])
def test_a_mistyped_path_never_waits_for_the_hub(tmp_path, monkeypatch, name):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    serve_hub(monkeypatch, lambda _: pytest.fail("asked the hub"))
    with pytest.raises(UserError, match=r"no such file\.$"):
        read_stories(name)


def test_a_folder_in_no_known_layout_is_refused_with_the_layouts(tmp_path):
    with pytest.raises(UserError, match=r"not a folder of stories.*train\.txt"):
        read_stories(str(tmp_path))


def test_the_real_stories_are_all_read_without_a_warning(shared, warnings):
    folder = shared / "data/rocstories"
    lines = len((folder / "train" / "target.csv").read_bytes().splitlines())
    assert sizes(read_stories(str(folder))) == [lines, 4_081, 4_081]
    assert not warnings()


def test_the_official_and_the_labelled_layouts_are_all_read(shared):
    assert sum(sizes(read_stories(str(shared / "data/rocstories/official_layout_300.csv")))) == 300
    labelled = read_stories(str(shared / "data/labelled_32.jsonl")).split("all")
    assert [len(story.events) for story in labelled] == [40] * 32
