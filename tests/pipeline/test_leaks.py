"""Dev and test stories are kept out of training, and a score says how many of its stories the model saw."""

import json

import pytest

from ceg_jax import UserError, load_model
from ceg_jax.family.saved import load_seen
from ceg_jax.pipeline.config import load_settings, parse_overrides
from ceg_jax.pipeline.experiment import open_run
from tests import tiny


def lines_of(stories):
    return [{"story": story.context, "target": story.ending} for story in stories]


@pytest.fixture
def leaky(tmp_path):
    """The first training story is a test story in another spelling, and the second a dev story with another ending."""
    ann, bo, cy, di = lines_of(tiny.STORIES)
    shouted = {"story": [sentence.upper() for sentence in ann["story"]], "target": ann["target"]}
    for split, lines in {"train": [shouted, bo | {"target": "He left."}, cy], "dev": [bo], "test": [di, ann]}.items():
        tiny.write_lines(tmp_path / "leaky" / f"{split}.txt", lines)
    return tmp_path / "leaky"


@pytest.mark.parametrize("config", ["seq2seq", "ablation:bart"])
def test_no_family_trains_on_a_dev_or_test_story_whatever_the_caps(world, leaky, config):
    settings = {"data.stories": leaky, "data.max_test_stories": 1, "model.pretrained": world.root / "bart"}
    assert [s.context for s in open_run(load_settings(config, settings)).stories["train"]] == [("Cy found a coin.",)]
    kept = open_run(load_settings(config, settings | {"data.exclude_eval_stories": False}))
    assert len(kept.stories["train"]) == 3


def test_the_release_keeps_them_and_all_its_other_faults():
    settings = load_settings("release", {})
    assert not settings.data.exclude_eval_stories
    assert settings.options.release_tokens and settings.decode.release_positions


def test_training_stories_that_are_all_held_out_are_refused(world):
    with pytest.raises(UserError, match=r"Every training story .* is also a dev or test story"):
        open_run(load_settings("joint", parse_overrides(world.settings({"data.exclude_eval_stories": True}))))


def test_a_score_counts_every_story_that_the_model_saw(ceg, trained, tmp_path):
    unseen = {"story": ["Di found a coin."], "target": "She fell."}
    data = tiny.write_lines(tmp_path / "mixed.jsonl", [unseen, *lines_of(tiny.STORIES[2:])])
    status, table, _ = ceg("evaluate", f"--model={trained / 'model'}", f"--data={data}", f"--output={tmp_path / 'out'}")
    assert status == 0 and json.loads((tmp_path / "out" / "metrics.json").read_text())["seen_in_training"] == 2
    assert "seen in training" in table
    assert json.loads((trained / "test" / "metrics.json").read_text())["seen_in_training"] == 4


def test_a_model_has_seen_what_the_one_that_it_started_from_saw(ceg, world, trained, tmp_path):
    changes = {"joint.init": trained / "model", "data.max_train_stories": 1, "joint.max_steps": 1}
    assert ceg(*world.train_joint(tmp_path, changes))[0] == 0
    assert json.loads((tmp_path / "test" / "metrics.json").read_text())["seen_in_training"] == 4


def test_endings_from_given_events_stay_marked_when_they_are_scored_again(ceg, trained, world, tmp_path):
    data = f"--data={world.root / 'labelled'}"
    for command in ("evaluate", "generate"):
        first, again = tmp_path / command, tmp_path / f"{command}-again"
        assert ceg(command, f"--model={trained / 'model'}", data, "--events=given", f"--output={first}")[0] == 0
        assert ceg("evaluate", f"--predictions={first / 'predictions.jsonl'}", data, f"--output={again}")[0] == 0
        assert all("read given events" in ceg("compare", folder)[1] for folder in (first, again))
        assert all("trained on 4 of these stories" in ceg("compare", folder)[1] for folder in (first, again))


def test_a_model_that_is_saved_again_still_knows_its_stories(trained, tmp_path):
    load_model(trained / "model").save(tmp_path / "copy")
    assert load_seen(tmp_path / "copy") == load_seen(trained / "model") > set()
