import collections
import itertools

import jax
import numpy as np
import pytest

from ceg_jax.nn import dropout
from tests import tiny

RATES = {"dropout": 0.1, "attention_dropout": 0.2, "activation_dropout": 0.3}


def test_dropout_has_barts_places_and_rates(monkeypatch, traced_anew):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    spec, ours, theirs = tiny.spec("none", **RATES), [], []

    def kind(shape):
        return {32: "residual", 48: "encoder activation", 64: "decoder activation"}.get(shape[-1], "attention")

    params, batch = tiny.params(spec.config), tiny.batch(spec, tiny.STORIES[:1])
    monkeypatch.setattr(dropout, "_drop", lambda dropout, x: ours.append((kind(x.shape), dropout.rate)) or x)
    jax.eval_shape(lambda params: tiny.losses(spec.config, params, batch, jax.random.key(0)), params)
    config = transformers.BartConfig(**vars(spec.config.bart), attn_implementation="eager")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "dropout", lambda x, p, training: theirs.append((kind(x.shape), p)) or x)
        transformers.BartModel(config).train()(torch.tensor([[5, 6, 2]]))
    assert ours == theirs
    assert collections.Counter(rate for _, rate in ours) == {0.1: 7, 0.2: 3, 0.3: 2}


def test_masks_keep_the_right_share_and_are_independent_along_every_axis_and_between_keys():
    keys = [jax.random.key_data(jax.random.fold_in(jax.random.key(44), step)) for step in range(3)]
    masks = np.stack([dropout.Dropout(key, 0.1).drop(np.ones((4, 4, 128, 128))) > 0 for key in keys])
    assert masks.mean() == pytest.approx(0.9, abs=0.002)
    for axis, shift in itertools.product(range(masks.ndim), (1, 2)):
        assert abs(np.corrcoef(masks.ravel(), np.roll(masks, shift, axis).ravel())[0, 1]) < 0.005


def test_kept_values_are_scaled_and_the_gradient_has_the_same_mask():
    def apply(x):
        return dropout.Dropout(jax.random.bits(jax.random.key(0), (2,)), 0.25).drop(x)

    ones = np.ones(1000, np.float32)
    assert set(np.round(apply(ones).tolist(), 4)) == {0, 1.3333}
    np.testing.assert_array_equal(jax.grad(lambda x: apply(x).sum())(ones), apply(ones))


def test_every_use_of_dropout_has_a_key_of_its_own_even_in_the_encoders_second_pass(monkeypatch, traced_anew):
    spec, keys = tiny.spec(encoder_layers=2), []
    monkeypatch.setattr(
        dropout, "_drop", lambda own, x: jax.debug.callback(keys.append, own.seed ^ np.uint32(own.salt)) or x
    )
    batch = tiny.batch(spec)
    jax.jit(lambda params: tiny.losses(spec.config, params, batch, jax.random.key(0)))(tiny.params(spec.config))
    jax.effects_barrier()
    assert len({tuple(key.tolist()) for key in keys}) == 2 * (1 + 2 * 4) + 2 * 7
