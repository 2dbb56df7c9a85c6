import math
import os
import pickle
import re
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

from ceg_jax.batching.packing import Segments
from ceg_jax.ceg import decode
from ceg_jax.ceg.writer import pack_contexts, pack_prompts
from ceg_jax.decoding.search import Strategy
from ceg_jax.nn import cpu, loss, ops
from ceg_jax.nn.loss import Term
from tests import tiny
from tests.processes import ROOT
from tests.training.meshes import MESHES, setup, train


@pytest.fixture(scope="module")
def on_meshes(tmp_path_factory):
    path = tmp_path_factory.mktemp("meshes") / "results"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    subprocess.run([sys.executable, "-m", "tests.training.meshes", path], cwd=ROOT, env=environment, check=True)
    return pickle.loads(path.read_bytes())


@pytest.fixture(scope="module")
def plain():
    return train()


@pytest.mark.parametrize("mesh", MESHES)
def test_losses_and_weights_agree_across_meshes_micro_batches_and_rematerialisation(on_meshes, plain, mesh):
    np.testing.assert_allclose(on_meshes[mesh]["losses"], plain["losses"], rtol=1e-5)
    for found, expected in zip(*(jax.tree.leaves(run["moments"]) for run in (on_meshes[mesh], plain)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    # Adam divides by the gradient's size, so it magnifies the rounding of a gradient near zero, at any step.
    trees = on_meshes[mesh]["params"], plain["params"], plain["squares_by_step"]
    for found, expected, squares in zip(*map(jax.tree.leaves, trees), strict=True):
        sound = np.all([(own == 0) | (own > 1e-9 * own.max()) for own in squares], axis=0)
        assert sound.mean() > 0.9
        np.testing.assert_allclose(found[sound], expected[sound], rtol=0, atol=2e-5)


@pytest.mark.parametrize("mesh", MESHES)
def test_each_device_holds_its_share_of_every_matrix_and_reuses_its_buffers(on_meshes, mesh):
    assert on_meshes[mesh]["share"] == pytest.approx(1 / mesh[1], rel=0.001)
    assert on_meshes[mesh]["donated"]


def test_only_gradients_and_scalars_cross_devices_in_data_parallel(on_meshes, plain):
    program = on_meshes[8, 1, 0, False]["program"]
    assert not re.search(r" (all-gather|all-to-all|collective-permute|reduce-scatter)(-start)?\(", program)
    reduced = " ".join(re.findall(r" = (.*?) all-reduce(?:-start)?\(", program))
    sent = sum(math.prod(map(int, filter(None, shape.split(",")))) for shape in re.findall(r"\[([\d,]*)\]", reduced))
    assert 0 < sent - sum(array.size for array in jax.tree.leaves(plain["moments"][1]) if array.any()) <= 8


@pytest.mark.parametrize("mesh", [(2, 2, 1, False), (8, 8, 0, True)])
def test_fsdp_gathers_weights_and_scatters_their_gradients(on_meshes, mesh):
    program = on_meshes[mesh]["program"]
    assert " all-gather(" in program and " reduce-scatter(" in program
    assert not re.search(r"\[\d+,\d+\]", " ".join(re.findall(r" = (.*?) all-reduce\(", program)))


def test_a_bfloat16_runs_loss_follows_float32s():
    full, half = (np.array(train(steps=30, dtype=dtype)["losses"])[:, 0] for dtype in ("float32", "bfloat16"))
    np.testing.assert_allclose(half, full, rtol=0.005)
    assert full[-1] < full[0] - 1 and not np.array_equal(half, full)


def test_dropout_differs_from_step_to_step():
    spec = tiny.spec("none")
    stage = tiny.stage(spec, 0.0, 3)
    state, found = stage.initial_state(tiny.params(spec.config)), set()
    for _ in range(3):
        state, outcome = stage.update(state, tiny.batch(spec))
        found.add(float(outcome.loss))
    assert len(found) == 3


def test_clipping_scales_the_gradient_to_the_norm_and_the_log_has_the_norm_before_it():
    def linear(params, batch, _):
        return {"only": Term(params["weight"] @ np.array([30.0, 40.0]), 1)}

    for clip_norm, expected in ((5.0, [3, 4]), (100.0, [30, 40]), (0.0, [30, 40])):
        params = {"weight": np.ones(2, np.float32)}
        stage = tiny.stage(tiny.Toy(linear, params), 0.1, 2, clip_norm=clip_norm)
        state, outcome = stage.update(stage.initial_state(params), np.zeros(1, np.float32))
        np.testing.assert_allclose(optax.tree.get(state.optimiser, "mu")["weight"] * 10, expected, rtol=1e-5)
        assert outcome.gradient_norm == pytest.approx(50)


def test_the_logged_loss_is_the_differentiated_one_with_counts_over_all_micro_batches():
    def loss(params, batch, _):
        weight = params["weight"].sum()
        return {"a": Term(weight * batch.sum(), (batch > 0).sum()), "b": Term(weight**2, 1)}

    params = {"weight": np.full(1, 2, np.float32)}
    stage = tiny.stage(tiny.Toy(loss, params, lambda step: {"b": 10.0 * step}), 0.0, 2, micro_batches=2)
    state = stage.initial_state(params)
    for number in (1, 2):
        state, outcome = stage.update(state, np.array([[1, 2, 3], [10, 0, 0]], np.float32))
        assert outcome.terms == pytest.approx({"a": 2 * 4, "b": 4})
        assert (outcome.loss, outcome.gradient_norm) == pytest.approx((8 + 40 * number, 4 + 40 * number))


def test_each_device_and_micro_batch_has_a_dropout_key_of_its_own(on_meshes):
    assert len(set(on_meshes["draws"].tolist())) == 8 * 2


def test_a_constant_rate_stays_after_its_warm_up():
    assert tiny.stage(None, 0.1, 10, warmup_ratio=0.2, schedule="constant").rate(
        np.arange(10)
    ).tolist() == pytest.approx([0, 0.05, *[0.1] * 8])


def test_the_rate_warms_up_and_falls_as_in_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    schedule = transformers.get_linear_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)], 1), 6, 100)
    expected = [1e-4 * schedule.lr_lambdas[0](done) for done in range(100)]
    np.testing.assert_allclose(
        tiny.stage(None, 1e-4, 100, warmup_ratio=0.06).rate(np.arange(100)), expected, rtol=1e-6, atol=1e-11
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_and_the_search_lower_for_accelerators(platform, monkeypatch, traced_anew):
    stage, state, step_inputs = setup(micro_batch_size=2, remat=True, dtype="bfloat16")
    spec, stories = tiny.spec(), Segments.of_stories(np.array([[0]]))
    examples = spec.preprocessor.tokenise([spec.preprocessor.for_generation(tiny.STORIES[0])])
    members = stories.expand(np.array([0]), examples.event_counts)
    prompts = pack_prompts(members, examples.events, np.full(6, 9), np.zeros((6, 2)), (1, 24))

    def search(params):
        context = decode.encode_context(params, pack_contexts(stories, examples.contexts, 1, 1), config=spec.config)
        primed, _ = decode.read_prompts(params, context, prompts, config=spec.config)
        return [
            decode.write_events(params, primed, prompts.items, config=spec.config, strategy=strategy, release=False)[1]
            for strategy in (Strategy(9, beams=4, no_repeat_ngram=2, end=2), Strategy(9, top_p=0.9, end=2))
        ]

    for module in (cpu, loss, ops):
        monkeypatch.setattr(module, "on_cpu", lambda: False)  # so that the accelerator's own branches are traced
    for function, arguments in ((jax.jit(stage.step), (state, *step_inputs)), (jax.jit(search), (state.params,))):
        exported = jax.export.export(function, platforms=[platform])(*arguments)
        assert exported.platforms == (platform,)
        assert "stablehlo.while" in exported.mlir_module()
