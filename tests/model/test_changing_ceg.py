"""A researcher's change to CEG itself: that of docs/changing-ceg.md, made in a copy of the package."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from ceg_jax import UserError, load_model
from ceg_jax.ceg.model import param_shapes
from ceg_jax.ceg.pretrained import Pretrained, completed_params, is_barts, to_torch
from ceg_jax.storage.tensors import read_weights
from tests import tiny
from tests.pages import blocks
from tests.processes import ROOT, finish, start


@pytest.fixture(scope="module")
def changed_code(tmp_path_factory):
    root = tmp_path_factory.mktemp("changed")
    for folder in ("ceg_jax", "configs"):
        shutil.copytree(ROOT / folder, root / folder)
    (root / "ceg_jax/ceg/pooling.py").write_text(blocks("changing-ceg.md", "python")[0])
    for diff in blocks("changing-ceg.md", "diff"):
        name, *lines = diff.splitlines(keepends=True)
        file = root / name.strip("# \n")
        before, after = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        assert file.read_text().count(before) == 1, before
        file.write_text(file.read_text().replace(before, after))
    return root


def test_the_pages_pooling_trains_and_is_not_taken_for_the_papers_model(ceg, world, changed_code, tmp_path):
    run, model = tmp_path / "run", f"--model={tmp_path / 'run' / 'model'}"
    flags = world.train_joint(run, {"model.pool_events": True, "joint.max_steps": 0})
    [log] = finish(start(flags, cwd=changed_code))
    assert "start from their initialisers: pooling/scorer/kernel." in log
    endings = [line["ending"] for line in tiny.read_lines(run / "test" / "predictions.jsonl")]
    assert endings == [story.ending for story in tiny.STORIES]
    assert read_weights(run / "model" / "weights.safetensors")["pooling"]["scorer"]["kernel"].std() > 0

    [refusal] = finish(start(["export", model, f"--output={tmp_path / 'a.ckpt'}"], cwd=changed_code), status=2)
    assert "sets model.pool_events" in refusal
    status, _, refusal = ceg("generate", model, "--story=Cy found a coin.")
    assert status == 2 and "has model.pool_events, which this code does not know" in refusal


@pytest.mark.long
def test_pooling_joins_a_trained_model_on_a_mesh_in_bfloat16(world, trained, changed_code, tmp_path):
    changes = {"model.pool_events": True, "joint.init": trained / "model", "mesh.fsdp": 2, "model.dtype": "bfloat16"}
    [log] = finish(start(world.train_joint(tmp_path / "run", changes), devices=2, cwd=changed_code))
    assert "start from their initialisers: pooling/scorer/kernel." in log


def test_a_weight_within_a_stack_starts_from_its_initialiser_by_the_seed():
    config = tiny.spec().config
    start = tiny.params(config)
    del start["encoder"]["layers_0"]["feed_forward"]["up"]["kernel"], start["encoder"]["entry"]["norm"]["scale"]
    first, again, other = (flatten_dict(completed_params(config, start, seed), sep="/") for seed in (1, 1, 2))
    name = "encoder/layers_0/feed_forward/up/kernel"
    assert first[name].std() == pytest.approx(0.02, rel=0.1) and (first["encoder/entry/norm/scale"] == 1).all()
    assert np.array_equal(first[name], again[name]) and not np.array_equal(first[name], other[name])
    assert all(first[name] is value for name, value in flatten_dict(start, sep="/").items())


def test_a_start_of_another_shape_is_refused():
    config = tiny.spec().config
    with pytest.raises(UserError, match=r"embedding have shape \(512, 32\), but \(3, 32\)"):
        completed_params(config, tiny.params(config) | {"embedding": np.zeros((3, 32))}, 0)


def test_a_layer_of_bart_that_the_model_no_longer_names_draws_a_warning(world, warnings, monkeypatch):
    config, pretrained = tiny.spec().config, Pretrained.open(str(world.root / "bart"))
    pretrained.params(config)
    assert not warnings()
    shapes = param_shapes(config)
    shapes["encoder"]["layers_0"]["experts"] = shapes["encoder"]["layers_0"].pop("feed_forward")
    monkeypatch.setattr("ceg_jax.ceg.pretrained.param_shapes", lambda _: shapes)
    pretrained.params(config)
    assert "no place for 4 tensors" in warnings() and "encoder.layers.0.fc1.bias" in warnings()


def test_only_barts_own_weights_go_to_pytorch():
    shapes = param_shapes(tiny.spec().config)
    assert all(map(is_barts, flatten_dict(shapes)))
    params = jax.tree.map(lambda shape: np.zeros(shape.shape), shapes)
    params["encoder"]["layers_0"]["adapter"] = {"kernel": np.zeros((2, 2))}
    with pytest.raises(UserError, match="no place: encoder/layers_0/adapter/kernel"):
        to_torch(params, {})


@pytest.mark.parametrize("family", ["gpt2", "seq2seq"])
def test_a_baselines_unknown_option_is_named(family, tmp_path):
    description = {"format_version": 3, "family": family, "options": {"experts": 2}}
    (tmp_path / "model.json").write_text(json.dumps(description))
    with pytest.raises(UserError, match=r"has model\.experts, which this code does not know"):
        load_model(tmp_path)
