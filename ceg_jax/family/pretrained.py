"""A pretrained model's files, from a folder or the hub."""

from typing import Any

import numpy as np
from flax import serialization
from flax.traverse_util import flatten_dict

from ceg_jax import storage
from ceg_jax.batching.tokens import DECLARATIONS, ByteTokenizer
from ceg_jax.data.fingerprints import file_fingerprint, fingerprint
from ceg_jax.errors import UserError
from ceg_jax.storage import Place
from ceg_jax.storage.hub import folder_with
from ceg_jax.storage.tensors import read_tensors

_FLAX_WEIGHTS = "flax_model.msgpack"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", _FLAX_WEIGHTS)  # in transformers' order


def pretrained_config(name: str, model_type: str, title: str) -> dict[str, Any]:
    stored = _config(name)
    if stored.get("model_type") != model_type:
        raise UserError(f"{name} is not a {title}: its model_type is {stored.get('model_type')!r}.")
    if stored.get("quantization_config"):
        raise UserError(f"{name} is quantised, and only floating-point weights are read.")
    return stored


def tokenizer_folder(name: str) -> Place:
    return folder_with(
        name,
        ["tokenizer.json"],
        ["vocab.json", "merges.txt"],
        optional=["added_tokens.json", *DECLARATIONS],
        lacking="needs tokenizer.json, or vocab.json and merges.txt.",
    )


def pretrained_tensors(name: str) -> dict[str, np.ndarray]:
    """Returns the weights under PyTorch's names, and in its orientation."""
    files = _weights_files(name)
    if files[0].name == _FLAX_WEIGHTS:
        return _flax_tensors(files[0])
    return {key: value for file in files for key, value in read_tensors(file).items()}


def pretrained_fingerprint(name: str, tokenizer: ByteTokenizer) -> str:
    """Fingerprints the model's config, its tokenizer as it was read, and its weights."""
    config = sorted(item for item in _config(name).items() if item[0] not in ("transformers_version", "_name_or_path"))
    return fingerprint([config, tokenizer.rules(), *map(file_fingerprint, _weights_files(name))])


def _config(name: str) -> dict[str, Any]:
    folder = folder_with(name, ["config.json"], lacking="has no config.json, so it is not a pretrained model.")
    if storage.exists(folder / "adapter_config.json"):
        raise UserError(f"{name} holds an adapter, which would be left out. Save it after PEFT's merge_and_unload.")
    if not isinstance(stored := storage.read_json(folder / "config.json"), dict):
        raise UserError(f"{folder / 'config.json'} is damaged: it must hold an object.")
    return stored


def _weights_files(name: str) -> list[Place]:
    """Returns the files that transformers would read. A folder may hold others, such as a second model's."""
    named = _config(name).get("transformers_weights")
    choices = (str(named),) if named else _WEIGHTS
    lacking = (
        f"has no {' or '.join(choices)}. A pytorch_model.bin is a pickle, and is not read: "
        "transformers' save_pretrained converts it."
    )
    folder = folder_with(name, *([file] for file in choices), lacking=lacking)
    path = next(folder / file for file in choices if storage.exists(folder / file))
    if path.suffix != ".json":
        return [path]
    try:
        shards = sorted(set(map(str, storage.read_json(path)["weight_map"].values())))
    except (AttributeError, KeyError, TypeError):
        shards = []
    if not shards:
        raise UserError(f"{path} is damaged: it needs a weight_map of tensors to files.")
    return [folder_with(name, [shard], lacking=f"lacks {shard}, which {path.name} lists.") / shard for shard in shards]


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
