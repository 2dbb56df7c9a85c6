"""`model.keep_events`: a learnt score for each event."""

import dataclasses
import random

import jax
import numpy as np
import optax
import pytest

from ceg_jax import Model, Story
from ceg_jax.batching.packing import NOTHING
from ceg_jax.ceg.model import CEG
from ceg_jax.data.records import Relation
from tests import tiny
from tests.training.test_method import KEY, losses_of, model_of

THINGS = ("toast", "flour", "keys", "light", "luck", "shoes", "rest", "grit")
IDLE = ("proud", "sad", "careless", "cold", "tired", "rich", "fast", "sore", "brave", "long")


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
    assert "sets model.keep_events" in ceg("export", f"--model={run / 'model'}", f"--output={tmp_path / 'a.ckpt'}")[2]


def made_up(count, seed, sentences=4, relations=10):
    """One event, at any place among idle ones, names the thing that the ending names. Also says which it is."""
    draw = random.Random(seed)
    for _ in range(count):
        events = [" ".join(draw.choices(IDLE, k=2)) for _ in range(sentences * relations)]
        decisive, thing = draw.randrange(len(events)), draw.choice(THINGS)
        events[decisive] = f"good {thing}"
        context = tuple(draw.choices(["Ann.", "Bo.", "Cy."], k=sentences))
        yield Story(context, f"He bought {thing}.", tuple(events)), decisive


def trained_on(cases, relations, params):
    spec, stories = model_of(keep_events=4)._spec, [story for story, _ in cases]
    model = Model(dataclasses.replace(spec, relations=relations, label_relations=relations), params)
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adam(optax.linear_schedule(0, 1e-3, 20)))

    @jax.jit
    def step(params, state, batch, key):
        updates, state = optimiser.update(jax.grad(lambda own: model.loss(own, batch, key).total)(params), state)
        return optax.apply_updates(params, updates), state

    state = optimiser.init(params)
    for first in range(0, len(stories), 8):
        model.params, state = step(model.params, state, model.batch(stories[first : first + 8]), jax.random.key(first))
    return model


@pytest.mark.long
def test_the_one_event_of_40_that_decides_the_ending_is_ranked_first():
    words = ["before", "after", "for", "they", "to", "want", "feel", "need", "in", "at"]
    relations = tuple(Relation(word, "any", f"<sentence> {word}") for word in words)
    params = tiny.params(model_of(keep_events=4)._spec.config, scale=0.2)
    params |= dict.fromkeys(("embedding", "generation_output"), 2.5 * params["embedding"])
    params["event_scorer"] *= 0
    # In place of pretraining, it learns to copy from stories of a single event, where there is nothing to choose.
    copying = trained_on(made_up(2400, 0, sentences=1, relations=1), relations[:1], params)
    assert not copying.params["event_scorer"].any()
    model = trained_on(made_up(2000, 1), relations, copying.params)

    stories, decisive = zip(*made_up(200, 2), strict=True)
    predictions = model.generate(stories, events="given", max_new_tokens=12)
    first = np.mean([np.argmax(p.event_scores) == place for p, place in zip(predictions, decisive, strict=True)])
    right = np.mean([prediction.ending == prediction.target for prediction in predictions])
    print(f"Ranked first in {first:.1%} of unseen stories, and the ending is right in {right:.1%}.")
    assert first >= 0.9
    assert right > 0.5  # by chance, one in eight
