"""A pretrained BART, and our weights under the names that transformers gives them."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ceg_jax.ceg.config import ModelConfig
from ceg_jax.ceg.examples import BartTokenizer
from ceg_jax.ceg.model import param_shapes, random_params
from ceg_jax.errors import UserError
from ceg_jax.family.pretrained import pretrained_config, pretrained_fingerprint, pretrained_tensors, tokenizer_folder
from ceg_jax.nn.bart import BartConfig
from ceg_jax.storage.tensors import Params

log = logging.getLogger(__name__)

_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
# What transformers takes where a config is silent.
_UNSAID = dataclasses.asdict(
    BartConfig(50265, 1024, 12, 12, 16, 16, 4096, 4096, attention_dropout=0.0, activation_dropout=0.0)
)
BART_PARTS = {
    "embedding": "shared.weight",
    "encoder": "encoder",
    "inference_decoder": "decoder",
    "generation_decoder": "decoder",
    "generation_output": "lm_head.weight",
}
_RENAMED = {
    "entry.positions": "embed_positions.weight",
    "entry.norm": "layernorm_embedding",
    "self_attention_norm": "self_attn_layer_norm",
    "cross_attention_norm": "encoder_attn_layer_norm",
    "feed_forward_norm": "final_layer_norm",
    "self_attention": "self_attn",
    "cross_attention": "encoder_attn",
    "feed_forward.up": "fc1",
    "feed_forward.down": "fc2",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "output": "out_proj",
    "kernel": "weight",
    "scale": "weight",
    "layers_": "layers.",
}
_OURS = re.compile("|".join(map(re.escape, _RENAMED)))
_BARTS = re.compile(
    rf"embedding|generation_output|(encoder|inference_decoder|generation_decoder)\.(layers_\d+|{_OURS.pattern}|bias|\.)+"
)


@dataclass(frozen=True)
class Pretrained:
    name: str
    bart: BartConfig
    tokenizer: BartTokenizer

    @classmethod
    def open(cls, name: str, *, release_tokens: bool = False) -> "Pretrained":
        bart, tokenizer = _read_config(name), BartTokenizer.load(tokenizer_folder(name))
        return cls(name, bart, tokenizer.with_release_tokens(release_tokens))

    def params(self, config: ModelConfig) -> Params:
        """BART's weights, copied into every stack of the model."""
        tensors = {name.removeprefix("model."): value for name, value in pretrained_tensors(self.name).items()}
        if np.any(tensors.get("final_logits_bias", 0)):
            raise UserError(f"{self.name}: final_logits_bias is not zero, and CEG has no logit bias.")
        params = from_torch(tensors | self._embeddings(tensors), BART_PARTS, config, self.name)
        taken = {torch_name(path, BART_PARTS) for path in flatten_dict(params)}
        if unused := sorted(name for name in tensors.keys() - taken if ".layers." in name):
            log.warning(
                f"The model has no place for {len(unused)} tensors of {self.name}, such as {unused[0]}. "
                "If you renamed a layer, give its new name in ceg/pretrained.py, or it will start untrained."
            )
        return params

    def _embeddings(self, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Tied matrices are stored once, under any of their names. One that is stored as well is used as it is."""
        stored = [name for name in _EMBEDDINGS if name in tensors]
        is_tied = pretrained_config(self.name, "bart", "BART").get("tie_word_embeddings", True)
        if not is_tied and "lm_head.weight" not in stored:
            raise UserError(f"{self.name} lacks the tensor lm_head.weight, and its config.json ties it to no other.")
        if not stored or (not is_tied and len(stored) == 1):
            raise UserError(f"{self.name} lacks the tensor shared.weight.")
        _, encoder, decoder, head = (tensors.get(name, tensors[stored[0]]) for name in _EMBEDDINGS)
        if not np.array_equal(encoder, decoder):
            raise UserError(f"{self.name}: its encoder and decoder have different embeddings, and in CEG they are one.")
        return {"shared.weight": encoder, "lm_head.weight": head}

    def fingerprint(self) -> str:
        return pretrained_fingerprint(self.name, self.tokenizer)


def _read_config(name: str) -> BartConfig:
    stored = _UNSAID | pretrained_config(name, "bart", "BART")
    if stored["activation_function"] not in ("gelu", "relu"):
        raise UserError(f"{name} uses the activation {stored['activation_function']!r}; only gelu and relu are built.")
    return BartConfig(**{key: stored[key] for key in _UNSAID})


def is_barts(path: tuple[str, ...]) -> bool:
    """Tells BART's own weights from those that a change to the model has added."""
    return bool(_BARTS.fullmatch(".".join(path)))


def torch_name(path: tuple[str, ...], parts: Mapping[str, str]) -> str:
    """`parts` names each top-level part: {"embedding": "shared.weight", "encoder": "encoder", ...}."""
    within = _OURS.sub(lambda match: _RENAMED[match[0]], ".".join(path[1:]))
    return f"{parts[path[0]]}.{within}" if within else parts[path[0]]


def to_torch(params: Params, parts: Mapping[str, str]) -> dict[str, np.ndarray]:
    if added := ["/".join(path) for path in flatten_dict(params) if not is_barts(path)]:
        raise UserError(f"This model has weights for which PyTorch's BART has no place: {', '.join(added)}.")
    return {
        torch_name(path, parts): np.ascontiguousarray(_oriented(path, np.asarray(value)))
        for path, value in flatten_dict(params).items()
    }


def from_torch(tensors: Mapping[str, np.ndarray], parts: Mapping[str, str], config: ModelConfig, source: str) -> Params:
    """Takes those of the model's weights that BART has from `tensors`, which may hold others too."""
    params = {}
    for path, expected in flatten_dict(param_shapes(config)).items():
        if not is_barts(path):
            continue
        name = torch_name(path, parts)
        if name not in tensors:
            raise UserError(f"{source} lacks the tensor {name}.")
        value = _oriented(path, tensors[name])
        if value.shape != expected.shape:
            wanted = expected.shape[::-1] if path[-1] == "kernel" else expected.shape
            raise UserError(f"{source}: {name} has shape {tensors[name].shape}, and this size of BART needs {wanted}.")
        params[path] = np.ascontiguousarray(value, np.float32)
    return unflatten_dict(params)


def _oriented(path: tuple[str, ...], value: np.ndarray) -> np.ndarray:
    return value.T if path[-1] == "kernel" else value


def starting_params(config: ModelConfig, pretrained: str, start: Params | None, seed: int) -> Params:
    """Returns a new model's weights: those of `start` where it has them, and otherwise BART's."""
    # A teacher's decoder would write endings that read like events, so it never stands in for the other one.
    if not start or (config.writes_endings and "generation_decoder" not in start):
        start = Pretrained.open(pretrained).params(config) | (start or {})
    return completed_params(config, {"inference_decoder": start.get("generation_decoder")} | start, seed)


def completed_params(config: ModelConfig, start: Params, seed: int) -> Params:
    """Returns the model's weights: each is taken from `start` if it is there, and otherwise from its initialiser."""
    shapes, weights = flatten_dict(param_shapes(config), sep="/"), flatten_dict(start, sep="/")
    for name in sorted(shapes.keys() & weights.keys()):
        if (found := weights[name].shape) != (wanted := shapes[name].shape):
            raise UserError(f"The weights {name} have shape {wanted}, but {found} in the model that they start from.")
    if new := sorted(shapes.keys() - weights.keys()):
        log.info("These weights are new, and start from their initialisers: %s.", ", ".join(new))

        @jax.jit  # so that the other weights are never drawn
        def initialise(key: jax.Array) -> Params:
            drawn = flatten_dict(random_params(config, key), sep="/")
            return {name: drawn[name] for name in new}

        weights |= jax.device_get(initialise(jax.random.key(seed)))
    return unflatten_dict({name: weights[name] for name in shapes}, sep="/")
