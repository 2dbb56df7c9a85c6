"""A served model labels a run's stories."""

import json
import shlex
from pathlib import Path

import pytest

from ceg_jax.pipeline.config import load_settings, parse_overrides
from tests import tiny

EVENTS = {
    relation.prompt.replace("<sentence>", f'"{sentence[:-1]}"'): story.events[3 * place + n]
    for story in tiny.STORIES
    for place, sentence in enumerate(story.context)
    for n, relation in enumerate(tiny.RELATIONS)
}


@pytest.fixture
def train(ceg, world, server):
    server.reply = lambda message: next((EVENTS[asked] for asked in EVENTS if asked in message), "something")
    served = {"data.knowledge": "", "teacher.server": server.url, "teacher.model": "org/mock-7b"}
    return lambda changes=None, stop=("--stop_after=labels",): ceg(*world.train("run", served | (changes or {})), *stop)


def labels(split="train"):
    return [line.get("origin_sentence") for line in tiny.read_lines(Path(f"run/labelled/{split}.txt"))]


@pytest.mark.parametrize("sees_ending", [True, False])
def test_each_event_is_asked_for_once_and_only_a_seeing_teacher_reads_endings(train, server, sees_ending):
    assert train({"teacher.sees_ending": sees_ending})[0] == 0
    assert labels() == labels("test") == [list(story.events) for story in tiny.STORIES]
    assert [any(story.ending in chat for story in tiny.STORIES) for chat in server.chats] == [sees_ending] * 24
    record = json.loads(Path("run/labelled/served.json").read_text())
    assert (record["model"], record["sees_ending"]) == ("org/mock-7b", sees_ending)
    assert "<question>" in record["prompt"][-1][1]


def test_only_the_drawn_events_of_atomics_relations_are_paid_for(train, server):
    changes = {"model.relations": "atomic", "data.max_events_per_story": 2, "data.max_labelled_stories": 3}
    assert train(changes)[0] == 0 and len(server.requests) == 6
    assert [events.count("something") for events in labels()] == [2, 2, 2, 0] and labels("dev") == [None] * 4
    names = {"xIntent", "xNeed", "xAttr", "xEffect", "xReact", "xWant", "oEffect", "oReact", "oWant"}
    assert set(tiny.read_lines(Path("run/labelled/train.txt"))[0]["relations"]) == names


@pytest.mark.long
def test_a_run_trains_on_the_labels_and_its_model_names_the_teacher_but_not_the_server(train, server):
    assert train({"joint.max_steps": 2, "model.inference_init": "teacher"}, stop=())[0] == 0
    description = Path("run/model/model.json").read_text()
    assert "org/mock-7b" in description and server.url not in description


def test_a_cut_off_event_is_counted_and_left_empty(train, server):
    known = server.reply
    server.reply = lambda text: {"content": "to", "finish_reason": "length"} if known(text) == "toast" else known(text)
    status, _, log = train()
    assert status == 0 and "3 of 72 answers are unusable: 3 cut off" in log and labels()[0][:2] == ["", "proud"]


def test_a_teacher_that_mostly_fails_labels_nothing_and_can_be_replaced(train, server):
    known = server.reply
    server.reply = lambda message: known(message) if "they want" in message else ""
    status, _, log = train()
    assert status == 2 and "48 of 72 answers are unusable" in log and not Path("run/labelled").exists()
    server.reply = known
    assert train({"teacher.model": "better"})[0] == 0 and labels()[2] == ["luck", "rich", "good eyes"]


def test_labelling_continues_at_another_address_but_not_with_another_prompt(train, server):
    known, prompt = server.reply, Path("mine.txt")
    prompt.write_text("<story> Complete: <question>")
    server.reply = lambda message: (401, {}) if len(server.requests) == 5 else known(message)
    assert train({"teacher.prompt": prompt, "teacher.parallel": 1})[0] == 2
    assert train({"teacher.prompt": prompt, "teacher.server": server.url + "/"})[0] == 0
    assert len(server.requests) == 24 + 1 and labels() == [list(story.events) for story in tiny.STORIES]
    prompt.write_text("<story> Finish: <question>")
    assert "the contents of teacher.prompt differ" in train({"teacher.prompt": prompt})[2]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"teacher.model": ""}, "needs teacher.model"),
        ({"teacher.server": "", "teacher.prompt": "mine.txt"}, "needs teacher.server"),
        ({"data.knowledge": "sample"}, "data.knowledge would go unused"),
    ],
)
def test_settings_that_do_not_fit_a_served_teacher_are_refused(train, server, changes, cause):
    status, _, log = train(changes)
    assert status == 2 and cause in log and not server.requests


def test_a_sweep_pays_for_one_set_of_labels_whatever_it_changes_of_bart(ceg, server):
    served = [f"--config.teacher.server={server.url}", "--config.teacher.model=mock"]
    output = ceg("sweep", "--config=joint", "--grid=model.dropout=0.1,0.2", "--dry_run", "--workdir=s", *served)[1]
    commands = [shlex.split(line) for line in output.splitlines()]
    assert ["--stop_after=labels" in command for command in commands] == [True, False, False]
    for command in commands[1:]:
        settings = load_settings("joint", parse_overrides(command[4:]))
        assert settings.data.stories.endswith("s/labels/labelled")
        assert (settings.teacher.server, settings.teacher.model) == ("", "")
