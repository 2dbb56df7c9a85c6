"""The fused kernels, which a CPU interprets."""

import dataclasses
import logging
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from ceg_jax.devices import sharding
from ceg_jax.nn import fusion, layers
from ceg_jax.nn.kernels import tiles
from ceg_jax.settings import Compute
from tests import tiny

pytestmark = pytest.mark.skipif(not tiles.HAS_TRITON, reason="this JAX has no Triton backend")


@pytest.fixture
def short_trial(monkeypatch):
    monkeypatch.setattr(fusion, "BACKWARD_PROGRAMS", 1)


def config_with(*compute, **bart):
    config = tiny.spec(d_model=48, encoder_attention_heads=3, decoder_attention_heads=3, **bart).config
    return dataclasses.replace(config, compute=Compute(*compute))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), pytest.param("bfloat16", fusion.TOLERANCE / 2, marks=pytest.mark.long)]
)
def test_a_fused_layer_has_the_plain_ones_result_gradients_and_dropout_masks(dtype, tolerance):
    assert 0 < fusion.fused_difference(config_with(dtype)) < tolerance


def test_the_fused_model_has_the_plain_ones_gradients_on_a_padded_batch():
    plain, batch = config_with(attention_dropout=0.0), tiny.batch(tiny.spec())
    fused = dataclasses.replace(plain, compute=Compute(fused=True))
    ours, right = (
        jax.jit(jax.value_and_grad(lambda params, c=config: tiny.losses(c, params, batch, jax.random.key(0)).total))(
            tiny.params(plain, scale=0.1)
        )
        for config in (fused, plain)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), ours, right)


@pytest.mark.parametrize(
    ("precision", "heads", "platform", "fused"),
    [
        ("default", 3, "gpu", True),
        ("high", 3, "gpu", False),
        ("default", 2, "gpu", False),
        ("default", 3, "tpu", False),
    ],
)
def test_only_a_gpu_at_the_default_precision_plans_for_them(precision, heads, platform, fused, monkeypatch):
    monkeypatch.setattr(sharding, "platform_of", lambda _: platform)
    config = config_with("float32", precision)
    config = dataclasses.replace(config, bart=dataclasses.replace(config.bart, encoder_attention_heads=heads))
    assert fusion.planned_fusion(config, sharding.make_mesh()).compute.fused == fused


def refusing(*_):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("kernel", "notice"),
    [(layers.fused_attention, ""), (lambda queries, *_: queries, "differ from"), (refusing, "out of shared memory")],
)
def test_a_kernel_that_is_wrong_or_refused_falls_back_with_a_notice(kernel, notice, monkeypatch, caplog, short_trial):
    monkeypatch.setattr(sharding, "platform_of", lambda _: "gpu")
    monkeypatch.setattr(layers, "fused_attention", kernel)
    monkeypatch.setattr(logging.getLogger("ceg_jax"), "propagate", True)
    fusion._fault.cache_clear()
    assert fusion.checked_fusion(config_with(), sharding.make_mesh()).compute.fused == (not notice)
    assert notice in caplog.text and bool(caplog.text) == bool(notice)


def test_a_jax_without_triton_takes_the_plain_path_with_a_notice(monkeypatch, caplog):
    monkeypatch.setattr(sharding, "platform_of", lambda _: "gpu")
    monkeypatch.setattr(tiles, "HAS_TRITON", False)
    monkeypatch.setattr(logging.getLogger("ceg_jax"), "propagate", True)
    fusion._say_that_triton_is_missing.cache_clear()
    assert not fusion.checked_fusion(config_with(), sharding.make_mesh()).compute.fused
    assert "cannot build the fused kernels" in caplog.text


@pytest.mark.parametrize(
    ("capability", "fused"), [("7.0", False), ("7.5", False), ("8.0", True), ("12.0", True), ("gfx942", True)]
)
def test_a_gpu_before_ampere_takes_the_plain_path(capability, fused):
    mesh = SimpleNamespace(devices=np.array([SimpleNamespace(platform="gpu", compute_capability=capability)]))
    assert fusion.planned_fusion(config_with(), mesh).compute.fused == fused


def test_the_trial_notices_a_kernel_that_gives_nan_where_a_row_sees_nothing(monkeypatch, short_trial):
    def careless(queries, keys, values, mask, dropout, fused=layers.fused_attention):
        return fused(queries, keys, values, mask, dropout) / mask.any(axis=-1)[..., None, None]

    monkeypatch.setattr(layers, "fused_attention", careless)
    assert not fusion.fused_difference(config_with()) <= fusion.TOLERANCE
