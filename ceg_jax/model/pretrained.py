"""A pretrained BART, from a folder or the hub. Its sizes and tokenizer are read first, and its weights on request."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from ceg_jax.data.tokens import Tokenizer
from ceg_jax.errors import UserError
from ceg_jax.files import read_json
from ceg_jax.model.bart_names import from_torch
from ceg_jax.model.ceg import Params
from ceg_jax.model.config import BartConfig, ModelConfig

log = logging.getLogger(__name__)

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
        folder = _fetch(name, ["config.json", "tokenizer.json", "vocab.json", "merges.txt"])
        return cls(name, _read_config(folder / "config.json", name), Tokenizer.load(folder))

    def params(self, config: ModelConfig) -> Params:
        """BART's weights, copied into every stack of the model."""
        files = sorted(_fetch(self.name, ["model*.safetensors"]).glob("model*.safetensors"))
        if not files:
            raise UserError(f"{self.name} has no model.safetensors. transformers' save_pretrained writes one.")
        tensors = {name.removeprefix("model."): value for file in files for name, value in read_tensors(file).items()}
        embeddings = [tensors[name] for name in _EMBEDDING_NAMES if name in tensors]
        if embeddings:
            tensors["shared.weight"] = embeddings[0]
        if np.any(tensors.get("final_logits_bias", 0)) or not all(np.array_equal(e, embeddings[0]) for e in embeddings):
            log.warning("%s has a logit bias or untied embeddings. CEG has neither, so they are not used.", self.name)
        return from_torch(tensors, _PARTS, config, self.name)


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged or incomplete: {error}.") from error


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    arrays = {name: np.ascontiguousarray(value) for name, value in tensors.items()}
    try:
        safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})  # older transformers asks for this
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} could not be written: {error}.") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library makes it private, whatever the umask


def _read_config(path: Path, name: str) -> BartConfig:
    if not path.exists():
        raise UserError(f"{name} has no config.json, so it is not a pretrained BART.")
    stored = read_json(path)
    if stored.get("model_type") != "bart":
        raise UserError(f"{name} is not a BART: its model_type is {stored.get('model_type')!r}.")
    if stored.get("activation_function", "gelu") not in ("gelu", "relu"):
        raise UserError(f"{name} uses the activation {stored['activation_function']!r}; only gelu and relu are built.")
    # Where a config is silent, transformers leaves these two dropouts off.
    stored = {"attention_dropout": 0.0, "activation_dropout": 0.0} | stored
    return BartConfig(
        **{field.name: stored[field.name] for field in dataclasses.fields(BartConfig) if field.name in stored}
    )


def _fetch(name: str, patterns: list[str]) -> Path:
    """The folder that holds the files. The hub is asked only for what the cache lacks."""
    if Path(name).is_dir():
        return Path(name)
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists():
        raise UserError(f"{name}: no such folder. A pretrained BART is a folder or a hub name.")

    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(name, patterns[0].replace("*", ""))
    if isinstance(cached, str) and any(
        (Path(cached).parent / file).exists() for file in ("tokenizer.json", "merges.txt")
    ):
        return Path(cached).parent
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise UserError(
            f"{name} is not a folder, is not in the cache, and could not be downloaded ({type(error).__name__}). "
            "Check the name and the network, or name a folder that holds a BART."
        ) from error
