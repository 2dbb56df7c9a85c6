"""A pretrained model's files, from a folder or the hub."""

import fnmatch
from typing import Any

import numpy as np
from flax import serialization
from flax.traverse_util import flatten_dict

from ceg_jax import storage
from ceg_jax.errors import UserError
from ceg_jax.hub import folder_with
from ceg_jax.nn.tensors import read_tensors
from ceg_jax.storage import Place

_SHARD_INDEX = "model.safetensors.index.json"
_FLAX_WEIGHTS = "flax_model.msgpack"


def pretrained_config(name: str, model_type: str, title: str) -> dict[str, Any]:
    path = folder_with(name, ["config.json"]) / "config.json"
    if not path.exists():
        raise UserError(f"{name} has no config.json, so it is not a pretrained {title}.")
    stored = storage.read_json(path)
    if stored.get("model_type") != model_type:
        raise UserError(f"{name} is not a {title}: its model_type is {stored.get('model_type')!r}.")
    return stored


def tokenizer_folder(name: str) -> Place:
    older = ["vocab.json", "merges.txt"]
    return folder_with(name, ["tokenizer.json"], [*older, "added_tokens.json"], older)


def pretrained_tensors(name: str) -> dict[str, np.ndarray]:
    """Under PyTorch's names, and in its orientation."""
    folder = folder_with(name, ["model.safetensors"], [_SHARD_INDEX], [_FLAX_WEIGHTS])
    if files := _safetensors_files(name, folder):
        return {key: value for file in files for key, value in read_tensors(file).items()}
    if (folder / _FLAX_WEIGHTS).exists():
        return _flax_tensors(folder / _FLAX_WEIGHTS)
    raise UserError(
        f"{name} has no model.safetensors or {_FLAX_WEIGHTS}. A pytorch_model.bin is a pickle, and is not read: "
        "transformers' save_pretrained converts it."
    )


def _safetensors_files(name: str, folder: Place) -> list[Place]:
    if (folder / "model.safetensors").exists() or not (folder / _SHARD_INDEX).exists():
        return [folder / file for file in fnmatch.filter(storage.names(folder), "model*.safetensors")]
    try:
        shards = sorted(set(storage.read_json(folder / _SHARD_INDEX)["weight_map"].values()))
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{folder / _SHARD_INDEX} is damaged: it needs a weight_map of tensors to files.") from error
    return [folder_with(name, [shard]) / shard for shard in shards]


def _flax_tensors(path: Place) -> dict[str, np.ndarray]:
    try:
        stored = flatten_dict(serialization.msgpack_restore(storage.read_bytes(path)))
    except (AssertionError, ValueError) as error:
        raise UserError(f"{path} is damaged or incomplete: {error}.") from error
    return {
        ".".join((*parents, "weight" if last in ("kernel", "scale", "embedding") else last)): (
            value.T if last == "kernel" else value
        )
        for (*parents, last), value in stored.items()
    }
