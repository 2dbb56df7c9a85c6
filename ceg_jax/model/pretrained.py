"""A pretrained BART, from a folder or the hub. Its sizes and tokenizer are read first, and its weights on request."""

import dataclasses
import fnmatch
import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from ceg_jax import storage
from ceg_jax.data.tokens import Tokenizer
from ceg_jax.errors import UserError
from ceg_jax.model.bart_names import from_torch
from ceg_jax.model.ceg import Params
from ceg_jax.model.config import BartConfig, ModelConfig
from ceg_jax.storage import Place

log = logging.getLogger(__name__)

_SHARD_INDEX = "model.safetensors.index.json"
_EMBEDDING_NAMES = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
_PARTS = {
    "embedding": "shared.weight",
    "encoder": "encoder",
    "inference_decoder": "decoder",
    "generation_decoder": "decoder",
    "generation_output": "shared.weight",
}


@dataclass(frozen=True)
class Pretrained:
    name: str
    bart: BartConfig
    tokenizer: Tokenizer

    @classmethod
    def open(cls, name: str) -> "Pretrained":
        bart = _read_config(_folder_with(name, ["config.json"]) / "config.json", name)
        older = ["vocab.json", "merges.txt"]
        folder = _folder_with(name, ["tokenizer.json"], [*older, "added_tokens.json"], older)
        return cls(name, bart, Tokenizer.load(folder))

    def params(self, config: ModelConfig) -> Params:
        """BART's weights, copied into every stack of the model."""
        files = _weight_files(self.name)
        if not files:
            raise UserError(f"{self.name} has no model.safetensors. transformers' save_pretrained writes one.")
        tensors = {name.removeprefix("model."): value for file in files for name, value in read_tensors(file).items()}
        embeddings = [tensors[name] for name in _EMBEDDING_NAMES if name in tensors]
        if embeddings:
            tensors["shared.weight"] = embeddings[0]
        if np.any(tensors.get("final_logits_bias", 0)) or not all(np.array_equal(e, embeddings[0]) for e in embeddings):
            log.warning("%s has a logit bias or untied embeddings. CEG has neither, so they are not used.", self.name)
        return from_torch(tensors, _PARTS, config, self.name)


def read_tensors(path: Place) -> dict[str, np.ndarray]:
    try:
        with storage.on_disk(path) as file:
            return safetensors.numpy.load_file(file)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged or incomplete: {error}.") from error


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    arrays = {name: np.ascontiguousarray(value) for name, value in tensors.items()}
    try:
        safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})  # older transformers asks for this
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} could not be written: {error}.") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library makes it private, whatever the umask


def _read_config(path: Place, name: str) -> BartConfig:
    if not path.exists():
        raise UserError(f"{name} has no config.json, so it is not a pretrained BART.")
    stored = storage.read_json(path)
    if stored.get("model_type") != "bart":
        raise UserError(f"{name} is not a BART: its model_type is {stored.get('model_type')!r}.")
    if stored.get("activation_function", "gelu") not in ("gelu", "relu"):
        raise UserError(f"{name} uses the activation {stored['activation_function']!r}; only gelu and relu are built.")
    # Where a config is silent, transformers leaves these two dropouts off.
    stored = {"attention_dropout": 0.0, "activation_dropout": 0.0} | stored
    return BartConfig(
        **{field.name: stored[field.name] for field in dataclasses.fields(BartConfig) if field.name in stored}
    )


def _weight_files(name: str) -> list[Place]:
    folder = _folder_with(name, ["model.safetensors"], [_SHARD_INDEX])
    if (folder / "model.safetensors").exists() or not (folder / _SHARD_INDEX).exists():
        return [folder / file for file in fnmatch.filter(storage.names(folder), "model*.safetensors")]
    try:
        shards = sorted(set(storage.read_json(folder / _SHARD_INDEX)["weight_map"].values()))
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{folder / _SHARD_INDEX} is damaged: it needs a weight_map of tensors to files.") from error
    return [_folder_with(name, [shard]) / shard for shard in shards]


def _folder_with(name: str, *choices: list[str]) -> Place:
    """The user's own folder, or the hub cache's once it holds one of these sets of files."""
    if (folder := storage.locate(name)).is_dir():
        return folder
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists():
        raise UserError(f"{name}: no such folder. A pretrained BART is a folder or a hub name.")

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
        f"{_cause(failure)}. Check the name and the network, or name a folder that holds a BART."
    ) from failure


def _cause(error: BaseException) -> str:
    """The hub reports every failed connection in the same words, with the real error beneath."""
    if isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())}".rstrip(".: ")
