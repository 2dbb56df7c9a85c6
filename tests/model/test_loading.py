import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import serialization
from flax.traverse_util import unflatten_dict

from ceg_jax import UserError, load_model
from ceg_jax.ceg.pretrained import Pretrained
from ceg_jax.family.saved import save_model
from tests import tiny


@pytest.fixture
def bart(world, tmp_path):
    return shutil.copytree(world.root / "bart", tmp_path / "bart")


def rewrite(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(change(tensors), folder / "model.safetensors")


@pytest.mark.parametrize("prefix", ["", "model."])
@pytest.mark.parametrize("name", ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"])
def test_bart_is_copied_into_all_three_stacks_under_any_of_its_namings(bart, prefix, name):
    rewrite(bart, lambda t: {k.replace("shared.weight", name).replace("model.", prefix): v for k, v in t.items()})
    source = tiny.params(tiny.spec(teacher=True).config, scale=0.05)
    expected = source | {"generation_decoder": source["inference_decoder"], "generation_output": source["embedding"]}
    jax.tree.map(np.testing.assert_array_equal, Pretrained.open(str(bart)).params(tiny.spec().config), expected)


def as_flax(folder):
    """As transformers 4 saved its Flax BART."""
    flax = {}
    for name, value in safetensors.numpy.load_file(folder / "model.safetensors").items():
        *path, last = name.removeprefix("model.").split(".")
        if last == "weight":
            last = (
                "scale" if value.ndim == 1 else "embedding" if path[-1] in ("shared", "embed_positions") else "kernel"
            )
        flax[*path, last] = value.T if last == "kernel" else value
    (folder / "flax_model.msgpack").write_bytes(serialization.msgpack_serialize(unflatten_dict(flax)))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def test_a_bart_without_safetensors_loads_from_its_flax_weights_and_never_from_a_pickle(bart):
    config = tiny.spec(teacher=True).config
    as_flax(bart)
    jax.tree.map(np.testing.assert_array_equal, Pretrained.open(str(bart)).params(config), tiny.params(config, 0.05))
    weights = bart / "flax_model.msgpack"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"flax_model\.msgpack is damaged or incomplete"):
        Pretrained.open(str(bart)).params(config)
    weights.unlink()
    with pytest.raises(UserError, match="is a pickle, and is not read"):
        Pretrained.open(str(bart)).params(config)


def test_a_missing_tensor_is_named(bart):
    rewrite(
        bart, lambda tensors: {name: value for name, value in tensors.items() if "decoder.layers.0.fc1" not in name}
    )
    with pytest.raises(UserError, match=r"lacks the tensor decoder\.layers\.0\.fc1"):
        Pretrained.open(str(bart)).params(tiny.spec().config)


def test_a_cached_bart_opens_by_name_with_no_network(bart, tmp_path, monkeypatch):
    repository = tmp_path / "cache" / "models--someone--bart"
    shutil.copytree(bart, repository / "snapshots" / "abc")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert Pretrained.open("someone/bart").params(tiny.spec().config)["embedding"].shape == (512, 32)


def test_with_no_copy_and_no_network_it_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="is not a folder, is not in the cache, and could not be downloaded"):
        Pretrained.open("someone/bart")


@pytest.fixture
def saved(tmp_path):
    save_model(tmp_path / "model", tiny.spec(), tiny.params(tiny.spec().config))
    return tmp_path / "model"


def test_a_saved_model_can_be_moved(saved, tmp_path):
    model = load_model(saved.rename(tmp_path / "elsewhere"))
    assert model.relations == tiny.RELATIONS
    jax.tree.map(np.testing.assert_array_equal, model.params, tiny.params(tiny.spec().config))


def test_a_newer_format_is_refused(saved):
    (saved / "model.json").write_text(json.dumps({"format_version": 4}))
    with pytest.raises(UserError, match="format version 4, and this release reads up to 3"):
        load_model(saved)


def test_truncated_weights_are_named(saved):
    weights = saved / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"weights\.safetensors is damaged or incomplete"):
        load_model(saved)
