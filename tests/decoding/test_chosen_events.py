import dataclasses
import json

import jax
import numpy as np
import pytest

from ceg_jax import Model, Story, UserError, load_model
from ceg_jax.batching.ragged import Ragged
from ceg_jax.ceg.family import with_events
from ceg_jax.ceg.model import CEG
from ceg_jax.family.generation import Generator
from ceg_jax.settings import DecodeOptions
from tests import tiny

OPTIONS = DecodeOptions(max_new_tokens=12)
BARE = [Story(story.context, story.ending) for story in tiny.STORIES]


@pytest.fixture(scope="module")
def model(trained):
    return load_model(trained / "model")


def generate(model, stories, events, **options):
    return model.generate(stories, events=events, max_new_tokens=12, **options)


def likelihoods(spec, params, stories, choice):
    given = with_events(spec, stories, choice, OPTIONS)
    found = Generator(spec, params, OPTIONS, len(given)).likelihoods([(story, [story.ending]) for story in given])
    return [-only.nats for [only] in found]


@pytest.mark.parametrize("memory", ["states", "text", "none"])
def test_the_ending_reads_given_events_as_it_does_in_training(memory):
    spec = tiny.spec(memory)
    params, story = tiny.params(spec.config), tiny.STORIES[1]
    examples = spec.examples([story])
    if memory == "states":  # an event's closing token is written, but never fed back
        fed = Ragged.of([examples.events[n][:-1].tolist() for n in range(len(examples.events))])
        examples = dataclasses.replace(examples, events=fed)
    batch = spec.packer(examples, 1).batch(np.arange(1))
    logits = jax.jit(lambda: CEG(spec.config).apply({"params": params}, batch, method=CEG.logits))()[1][0]
    scored = np.arange(1, len(examples.endings[0]) - 1)
    expected = np.asarray(jax.nn.log_softmax(logits))[scored, batch.ending_labels.targets[0, scored]].sum()
    if memory == "none":  # the same weights, in a model that could read events
        spec, whole = tiny.spec(), tiny.params(tiny.spec().config)
        params = whole | params
    choice = "none" if memory == "none" else "given"
    assert likelihoods(spec, params, tiny.STORIES, choice)[1] == pytest.approx(expected, abs=1e-3)


def test_its_own_events_given_back_whole_or_in_part_change_nothing(model):
    own = generate(model, BARE, "generated")
    whole = [dataclasses.replace(story, events=found.events) for story, found in zip(BARE, own, strict=True)]
    part = [dataclasses.replace(story, events=(None, *story.events[1:-1], None)) for story in whole]
    expected = likelihoods(model._spec, model.params, BARE, "generated")
    for stories in (whole, part):
        assert generate(model, stories, "given") == own
        assert likelihoods(model._spec, model.params, stories, "given") == pytest.approx(expected, abs=1e-5)


def test_events_that_were_cut_off_are_read_as_they_were_written(model):
    options = {"max_new_tokens": 1, "events": "generated"}
    own = model.generate(BARE, **options)
    stories = [dataclasses.replace(story, events=found.events) for story, found in zip(BARE, own, strict=True)]
    scores = []
    for choice in ("generated", "given"):
        given = with_events(model._spec, stories, choice, short := DecodeOptions(max_new_tokens=1))
        found = Generator(model._spec, model.params, short, 4).likelihoods([(s, [s.ending]) for s in given])
        scores.append([-only.nats for [only] in found])
    assert scores[1] == pytest.approx(scores[0], abs=1e-6)


@pytest.mark.parametrize("stories", [tiny.STORIES, BARE], ids=["the data's", "inferred"])
def test_shuffled_events_are_another_storys(model, stories):
    found = generate(model, stories, "shuffled")
    firsts = [story.events[0] for story in tiny.STORIES]
    donors = [firsts.index(prediction.events[0]) for prediction in found]
    assert sorted(donors) == [0, 1, 2, 3] and all(donor != own for own, donor in enumerate(donors))
    for prediction, donor in zip(found, donors, strict=True):
        assert prediction.events == (tiny.STORIES[donor].events * 3)[: 3 * len(prediction.story)]
    assert generate(model, stories, "shuffled", seed=3) != found


@pytest.mark.parametrize("seed", range(4))
def test_a_repeated_story_never_gets_its_own_events(model, seed):
    ann, bo = tiny.STORIES[:2]
    respelt = dataclasses.replace(ann, context=("ann baked bread .", "it burned ."))
    found = generate(model, [ann, bo, ann, respelt], "shuffled", seed=seed)
    assert [prediction.events for prediction in found] == [bo.events, ann.events, bo.events, bo.events]


def test_python_reads_a_storys_events_unasked_and_infers_the_others(model):
    edited = dataclasses.replace(tiny.STORIES[0], events=("gum",) * 6)
    found = model.generate([edited, *BARE[1:]])
    assert [prediction.events for prediction in found] == [story.events for story in (edited, *tiny.STORIES[1:])]


def test_only_generate_reads_events_unasked_and_never_labels(ceg, trained, tmp_path):
    story = tiny.STORIES[2]
    for command, key, expected in [
        ("generate", "events", ("gum",) * 3),
        ("generate", "origin_sentence", story.events),
        ("evaluate", "events", story.events),
        ("evaluate", "origin_sentence", story.events),
    ]:
        line = {"story": story.context, "target": story.ending, key: ["gum"] * 3}
        data, output = tiny.write_lines(tmp_path / "stories.jsonl", [line]), tmp_path / command / key
        status, _, log = ceg(command, f"--model={trained}/model", f"--data={data}", f"--output={output}")
        assert status == 0 and tuple(tiny.read_lines(output / "predictions.jsonl")[0]["events"]) == expected
        assert command == "evaluate" or "warning" not in log


def test_edited_predictions_are_input_to_both_commands(ceg, trained, tmp_path):
    lines = tiny.read_lines(trained / "test" / "predictions.jsonl")
    expected = [list(line["events"]) for line in lines]
    lines[0]["events"][1], lines[1]["events"][0] = "cold  and sad", None
    expected[0][1] = "cold  and sad"
    lines[2] |= {"relations": lines[2]["relations"][::-1], "events": lines[2]["events"][::-1]}
    flags = (
        f"--model={trained}/model",
        f"--data={tiny.write_lines(tmp_path / 'edited.jsonl', lines)}",
        "--max_new_tokens=12",
    )
    for command in ("generate", "evaluate"):
        assert ceg(command, *flags, "--events=given", f"--output={tmp_path / command}")[0] == 0
        assert [line["events"] for line in tiny.read_lines(tmp_path / command / "predictions.jsonl")] == expected
    assert json.loads((tmp_path / "evaluate" / "metrics.json").read_text())["settings"]["events"] == "given"
    status, printed, log = ceg("generate", *flags, "--events=none")
    assert status == 0 and "relation" not in printed and '"events" is read only with' in log


@pytest.mark.parametrize(
    ("stories", "keywords", "message"),
    [
        (BARE, {"events": "given"}, "no events to give"),
        (BARE[0], {"events": "shuffled"}, "at least two stories"),
        (BARE, {"events": "teacher"}, "must be one of generated, given"),
        (Story(("A.",), events=("a", "b")), {"events": "given"}, "found 2 events, but 1 sentences and 3 relations"),
        (Story(("A.",), events=("a",), relations=["wants"]), {"events": "given"}, "reads 'feels', which is nowhere"),
        (Story(("A.",), events=("a " * 99, "", "")), {"events": "given"}, "an event with its prompt has"),
        ([BARE[0], BARE[0]], {"events": "shuffled"}, "at least two stories that differ"),
        (BARE, {"temperature": 0.5}, "would change nothing"),
        (BARE, {"beam": 2}, "Did you mean decode.beams"),
        (BARE, {"beams": [2]}, "must be a valid integer"),
        (None, {}, "must be a text or a Story, not NoneType"),
        (Story(("A.",), events=("a",), relations=tiny.RELATIONS[:1]), {"events": "given"}, "must be texts"),
        (Story(("A.", 2)), {}, "must be texts"),
    ],
)
def test_a_mistake_is_a_user_error(model, stories, keywords, message):
    with pytest.raises(UserError, match=message):
        model.generate(stories, **keywords)


def test_a_model_without_events_cannot_be_given_any():
    with pytest.raises(UserError, match="reads no events"):
        Model(tiny.spec("none"), {}).generate(tiny.STORIES, events="given")
