"""A pretrained model's files, from a folder or the hub."""

import fnmatch
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from flax import serialization
from flax.traverse_util import flatten_dict

from ceg_jax import storage
from ceg_jax.errors import UserError
from ceg_jax.nn.tensors import read_tensors
from ceg_jax.storage import Place

_SHARD_INDEX = "model.safetensors.index.json"
_FLAX_WEIGHTS = "flax_model.msgpack"


def pretrained_config(name: str, model_type: str, title: str) -> dict[str, Any]:
    path = _folder_with(name, ["config.json"]) / "config.json"
    if not path.exists():
        raise UserError(f"{name} has no config.json, so it is not a pretrained {title}.")
    stored = storage.read_json(path)
    if stored.get("model_type") != model_type:
        raise UserError(f"{name} is not a {title}: its model_type is {stored.get('model_type')!r}.")
    return stored


def tokenizer_folder(name: str) -> Place:
    older = ["vocab.json", "merges.txt"]
    return _folder_with(name, ["tokenizer.json"], [*older, "added_tokens.json"], older)


def pretrained_tensors(name: str) -> dict[str, np.ndarray]:
    """Under PyTorch's names, and in its orientation."""
    folder = _folder_with(name, ["model.safetensors"], [_SHARD_INDEX], [_FLAX_WEIGHTS])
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
    return [_folder_with(name, [shard]) / shard for shard in shards]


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


def _folder_with(name: str, *choices: list[str]) -> Place:
    """The user's own folder, or the hub cache's once it holds one of these sets of files."""
    if (folder := storage.locate(name)).is_dir():
        return folder
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists():
        raise UserError(f"{name}: no such folder. A pretrained model is a folder or a hub name.")

    import huggingface_hub

    # Files are asked for by name, since a mirror may serve no listing. The hub is asked only for what the cache lacks.
    failures = []
    for offline, files in itertools.product((True, False), choices):
        try:
            paths = [huggingface_hub.hf_hub_download(name, file, local_files_only=offline) for file in files]
            return Path(paths[-1]).parent
        except Exception as error:  # the hub, its HTTP client and the disk each have their own kinds
            failures.append(error)
    failure = failures[len(choices)]
    raise UserError(
        f"{name} is not a folder, is not in the cache, and could not be downloaded. {choices[0][0]}: "
        f"{_cause(failure)}. Check the name and the network, or name a folder that holds the model."
    ) from failure


def _cause(error: BaseException) -> str:
    """The hub reports every failed connection in the same words, with the real error beneath."""
    if isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())}".rstrip(".: ")
