"""The settings that vary the method."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

from ceg_jax import Model, UserError, load_model
from ceg_jax.batching.packing import NOTHING
from ceg_jax.ceg.config import Method
from ceg_jax.ceg.model import CEG
from ceg_jax.nn.loss import smoothed_loss
from ceg_jax.pipeline.config import load_settings
from tests import tiny

KEY = jax.random.key(0)


def model_of(memory="states", **method):
    spec = tiny.spec(memory, dropout=0, attention_dropout=0, activation_dropout=0)
    spec = dataclasses.replace(spec, config=dataclasses.replace(spec.config, method=Method(**method)))
    return Model(spec, tiny.params(spec.config))


def losses_of(model, key):
    return jax.jit(model.loss)(model.params, model.batch(tiny.STORIES), key)


def test_the_settings_reach_a_run_and_its_saved_model(ceg, world, tmp_path):
    method = {"event_weight": 0.25, "ending_weight": 2.0, "event_dropout": 0.5, "label_smoothing": 0.1}
    changes = {f"model.{name}": value for name, value in method.items()}
    assert ceg(*world.train_joint(tmp_path, changes | {"joint.schedule": "cosine", "joint.weight_decay": 1}))[0] == 0
    lines = tiny.read_lines(tmp_path / "joint" / "metrics.jsonl")
    for done, line in enumerate(lines):
        assert line["loss"] == pytest.approx(0.25 * line["event_loss"] + 2 * line["ending_loss"], rel=1e-5)
        assert line["learning_rate"] == pytest.approx(0.005 * (1 + np.cos(np.pi * done / 6)), rel=1e-4)
    model = load_model(tmp_path / "model")
    assert model._spec.config.method == Method(**method)
    # No story reaches the last position, so only the decay moves it.
    start = tiny.params(tiny.spec(teacher=True).config, scale=0.05)["encoder"]["entry"]["positions"][-1]
    shrunk = start * np.prod([1 - line["learning_rate"] for line in lines])
    np.testing.assert_allclose(model.params["encoder"]["entry"]["positions"][-1], shrunk, rtol=1e-4)


def test_with_every_event_dropped_the_ending_trains_as_without_events():
    model, plain = model_of(event_dropout=1.0), model_of("none")
    plain.params = {part: model.params[part] for part in plain.params}
    without = float(losses_of(plain, None).ending.mean)
    assert float(losses_of(model, KEY).ending.mean) == pytest.approx(without, abs=1e-5)
    assert abs(float(losses_of(model, None).ending.mean) - without) > 1e-3


def test_event_dropout_hides_whole_events_at_its_rate():
    model = model_of(event_dropout=0.25)
    batch = model.batch(tiny.STORIES)

    def hidden(key):
        def memory(ceg):
            return ceg.memory(ceg.embed(batch.context), ceg.embed(batch.events), train=True).layout.stories

        stories = CEG(model._spec.config).apply({"params": model.params}, method=memory, rngs={"dropout": key})
        return stories[0, 0, batch.context.ids.shape[-1] :] == NOTHING

    draws, sequences = (
        np.asarray(jax.jit(jax.vmap(hidden))(jax.random.split(KEY, 100))),
        batch.events.layout.segment_ids,
    )
    shares = np.array([draws[:, sequences.ravel() == event].mean(axis=1) for event in range(sequences.max() + 1)])
    assert set(shares.ravel()) == {0, 1} and shares.mean() == pytest.approx(0.25, abs=0.04)


def test_label_smoothing_is_the_cross_entropy_with_smoothed_targets():
    logits, targets = np.random.default_rng(0).normal(size=(4, 7)).astype(np.float32), np.array([3, NOTHING, 0, 6])
    expected = optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(targets, 7), 0.2))
    assert float(smoothed_loss(logits, targets, 0.2).mean) == pytest.approx(
        float(expected[targets >= 0].mean()), rel=1e-5
    )


def test_label_smoothing_applies_only_in_training():
    smoothed, plain = model_of(label_smoothing=0.5), float(losses_of(model_of(), None).total)
    assert float(losses_of(smoothed, None).total) == pytest.approx(plain, abs=1e-5)
    assert abs(float(losses_of(smoothed, KEY).total) - plain) > 1e-3


def test_weight_decay_is_adamws_on_the_matrices():
    params = {"kernel": np.full((2, 2), 3.0, np.float32), "bias": np.ones(2, np.float32)}
    stage = tiny.stage(tiny.Toy(None, params), 0.1, steps=4, weight_decay=0.5)
    found = []
    for optimiser in (
        stage.optimiser,
        optax.adamw(stage.rate, weight_decay=0.5, mask={"kernel": True, "bias": False}),
    ):
        own, state = params, optimiser.init(params)
        for _ in range(3):
            updates, state = optimiser.update(params, state, own)
            own = optax.apply_updates(own, updates)
        found.append(own)
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-6), *found)


def test_a_run_needs_a_loss_with_some_weight():
    with pytest.raises(UserError, match="Every loss has a weight of 0"):
        load_settings("joint", {"model.event_weight": 0, "model.ending_weight": 0})
