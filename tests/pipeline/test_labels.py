"""Labels are found by their relations' names, whatever the model's order."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from ceg_jax import Story, UserError
from ceg_jax.ceg.relations import PAPER_RELATIONS, events_for, names_of
from ceg_jax.data.labels import PAPER_NAMES
from ceg_jax.data.stories import read_stories
from ceg_jax.pipeline.config import load_settings, parse_overrides
from ceg_jax.pipeline.experiment import open_run
from tests import tiny

FORMATS = Path(__file__).parents[1] / "formats"


def first_labels(world, folder, stories, relations):
    """What a run would train on: the first story's events, with each one's relation."""
    file = tiny.write_lines(folder / "relations.jsonl", map(dataclasses.asdict, relations))
    changes = {"data.stories": stories, "data.knowledge": "", "model.relations": file}
    plan = open_run(load_settings("joint", parse_overrides(world.settings(changes))))
    text = plan.spec.preprocessor.for_training(plan.stories["train"][0])
    return [(question.relation.name, question.event) for question in text.questions]


@pytest.mark.parametrize("order", [(2, 1, 0), (2, 0), (1,)])
def test_a_runs_labels_serve_any_subset_or_order_even_when_moved(world, trained, tmp_path, order):
    moved, relations = shutil.copytree(trained / "labelled", tmp_path / "moved"), [tiny.RELATIONS[n] for n in order]
    expected = [(tiny.RELATIONS[n].name, tiny.STORIES[0].events[first + n]) for first in (0, 3) for n in order]
    assert first_labels(world, tmp_path, moved, relations) == expected


@pytest.mark.parametrize("labelled", ["v1/run/labelled", "v1/run/labelled/dev.txt", "v2/labelled.txt"])
def test_stored_labels_know_their_relations(labelled):
    stories = read_stories(str(FORMATS / labelled)).split("all")
    assert {story.relations for story in stories} == {names_of(tiny.RELATIONS)}


def test_unnamed_labels_are_refused_for_the_papers_ten_in_another_order(ceg, world, tmp_path):
    for split in ("train", "dev", "test"):
        line = {"story": ["Cy ran."], "target": "He fell.", "origin_sentence": list("0123456789")}
        tiny.write_lines(tmp_path / "release" / f"{split}.txt", [line])
    relations = tiny.write_lines(tmp_path / "reversed.jsonl", map(dataclasses.asdict, PAPER_RELATIONS[::-1]))
    changes = {"data.stories": tmp_path / "release", "model.relations": relations}
    status, _, log = ceg(*world.train_joint(tmp_path / "run", changes))
    assert status == 2 and "not clear which order" in log


@pytest.mark.parametrize("content", ["[1]", '{"settings": [1]}', "// not JSON"])
def test_a_folder_named_labelled_need_not_be_a_runs(world, tmp_path, content):
    (tmp_path / "config.json").write_text(content)
    folder = shutil.copytree(world.root / "labelled", tmp_path / "labelled")
    assert read_stories(str(folder)).split("train") == tiny.STORIES


def test_a_run_knows_its_labels_relations_again(world, tmp_path):
    def fingerprints(names):
        for split in ("train", "dev", "test"):
            lines = tiny.read_lines(world.root / "labelled" / f"{split}.txt")
            tiny.write_lines(tmp_path / f"{split}.txt", [line | {"relations": names} for line in lines])
        changes = {"data.stories": tmp_path, "data.knowledge": ""}
        return open_run(load_settings("joint", parse_overrides(world.settings(changes)))).fingerprints()

    names = names_of(tiny.RELATIONS)
    assert fingerprints(None) == fingerprints(names) != fingerprints(names[::-1])


def test_a_relation_that_is_named_twice_is_refused():
    with pytest.raises(UserError, match="'a', which is twice"):
        events_for(Story(("A.",), events=("1", "2"), relations=("a", "a")), ("a",), PAPER_NAMES)


def test_the_training_splits_events_are_enough_but_none_may_be_null(ceg, world, tmp_path):
    stories = shutil.copytree(world.root / "stories", tmp_path / "stories")
    lines = tiny.read_lines(world.root / "labelled" / "train.txt")
    tiny.write_lines(stories / "train.txt", lines)
    assert ceg(*world.train_joint(tmp_path / "run", {"data.stories": stories}))[0] == 0
    assert not (tmp_path / "run" / "teacher").exists()

    lines[1]["origin_sentence"][0] = None
    tiny.write_lines(stories / "train.txt", lines)
    status, _, log = ceg(*world.train_joint(tmp_path / "other", {"data.stories": stories}))
    assert status == 2 and "row 2 has an event that is null" in log
