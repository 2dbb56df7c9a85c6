"""`model.keep_events`: a learnt score for each event."""

import dataclasses
import itertools
import random

import jax
import numpy as np
import pytest

from ceg_jax import Story, load_model
from ceg_jax.batching.packing import NOTHING
from ceg_jax.data.records import Relation
from ceg_jax.data.story_files import release_line
from ceg_jax.families.ceg.model import CEG
from tests import tiny
from tests.training.test_method import KEY, losses_of, model_of

THINGS = ("toast", "flour", "keys", "light", "luck", "shoes", "rest", "grit")


def test_with_even_scores_and_all_kept_it_is_the_papers_model():
    plain, choosing = model_of(), model_of(keep_events=99)
    choosing.params = plain.params | {"event_scorer": np.zeros(tiny.BART.d_model, np.float32)}
    assert float(losses_of(choosing, None).total) == pytest.approx(float(losses_of(plain, None).total), abs=1e-5)


def test_the_endings_loss_trains_the_scores_and_the_events_loss_does_not():
    model = model_of(keep_events=2)
    batch = model.batch(tiny.STORIES)

    def means(scorer):
        return {
            name: term.mean
            for name, term in model.loss(model.params | {"event_scorer": scorer}, batch, KEY).terms.items()
        }

    gradients = jax.jit(jax.jacrev(means))(model.params["event_scorer"])
    assert np.abs(gradients["ending"]).max() > 1e-4 and not gradients["event"].any()


def test_predictions_show_the_scores_that_the_loss_reads_and_keep_the_best():
    model = model_of("text", keep_events=2)  # under `states`, only training reads an event's last state
    batch = model.batch(tiny.STORIES[1:2])

    def read(ceg):
        return ceg.memory(ceg.embed(batch.context), ceg.embed(batch.event_texts)).layout

    layout = jax.jit(lambda params: CEG(model._spec.config).apply({"params": params}, method=read))(model.params)
    in_training = np.unique(layout.bias[(layout.stories != NOTHING) & (layout.bias != 0)])
    predictions = model.generate(tiny.STORIES, events="given", max_new_tokens=12)
    for prediction in predictions:
        assert len(prediction.event_scores) == len(prediction.events)
        assert set(prediction.kept_events) == set(np.argsort(prediction.event_scores)[-2:])
    np.testing.assert_allclose(np.sort(predictions[1].event_scores)[-2:], in_training, atol=1e-3)


def test_a_run_shows_its_scores_and_is_not_taken_for_the_releases_model(ceg, world, tmp_path):
    run, page = tmp_path / "run", tmp_path / "report.html"
    assert ceg(*world.train_joint(run, {"model.keep_events": 2}))[0] == 0
    [line, *_] = tiny.read_lines(run / "test" / "predictions.jsonl")
    assert (len(line["event_scores"]), len(line["kept_events"])) == (6, 2) and any(line["event_scores"])
    assert ceg("report", run, f"--output={page}")[0] == 0
    assert str([round(score, 2) for score in line["event_scores"]]).replace(" ", "") in page.read_text().replace(
        " ", ""
    )
    output = ceg("generate", f"--model={run / 'model'}", "--story=Cy found a coin.", "--explain")[1]
    assert "score" in output and output.count(" yes ") == 2
    assert "cannot choose events" in ceg("export", f"--model={run / 'model'}", f"--output={tmp_path / 'a.ckpt'}")[2]


def made_up(count, seed):
    """Each of the 40 events names a thing, and the ending is the one thing that is good. Also says which that is."""
    draw = random.Random(seed)
    for _ in range(count):
        decisive, things = draw.randrange(40), draw.choices(THINGS, k=40)
        kinds = ["good" if place == decisive else draw.choice(["cold", "sad", "sore"]) for place in range(40)]
        context = tuple(draw.choices(["It burned.", "Night fell.", "She fell."], k=4))
        yield Story(context, f"He bought {things[decisive]}.", tuple(map("{} {}".format, kinds, things))), decisive


@pytest.mark.long
def test_the_one_event_of_40_that_decides_the_ending_is_ranked_first(ceg, world, tmp_path):
    words = itertools.product(["before", "after", "for", "they", "to"], ["want", "feel"])
    relations = [Relation(f"{first} {last}", "any", f"{first} <sentence> {last}") for first, last in words]
    tiny.write_lines(tmp_path / "relations.jsonl", map(dataclasses.asdict, relations))
    for seed, (split, count) in enumerate({"train": 3200, "dev": 1, "test": 1}.items()):
        (tmp_path / f"{split}.txt").write_text("".join(release_line(s) + "\n" for s, _ in made_up(count, seed)))
    changes = {"model.relations": tmp_path / "relations.jsonl", "data.stories": tmp_path, "model.keep_events": 4}
    changes |= {"joint.epochs": 1, "joint.max_steps": 0, "joint.checkpoint_every": 0, "joint.batch_size": 8}
    changes |= {"joint.learning_rate": 0.005, "joint.warmup_ratio": 0.05, "model.dropout": 0}
    assert ceg(*world.train_joint(tmp_path / "run", changes))[0] == 0

    stories, decisive = zip(*made_up(200, seed=3), strict=True)
    predictions = load_model(tmp_path / "run" / "model").generate(stories, events="given", max_new_tokens=12)
    first = np.mean([np.argmax(p.event_scores) == place for p, place in zip(predictions, decisive, strict=True)])
    right = np.mean([prediction.ending == prediction.target for prediction in predictions])
    print(f"Ranked first in {first:.1%} of unseen stories, and the ending is right in {right:.1%}.")
    assert first >= 0.9 and right >= 0.9
