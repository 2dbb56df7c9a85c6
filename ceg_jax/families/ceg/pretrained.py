"""A pretrained BART. Its sizes and tokenizer are read first, and its weights on request."""

import dataclasses
import logging
from dataclasses import dataclass

import numpy as np

from ceg_jax.errors import UserError
from ceg_jax.families.ceg.bart_names import from_torch
from ceg_jax.families.ceg.config import ModelConfig
from ceg_jax.families.ceg.tokens import BartTokenizer
from ceg_jax.nn.bart.config import BartConfig
from ceg_jax.nn.pretrained import pretrained_config, pretrained_tensors, tokenizer_folder
from ceg_jax.nn.tensors import Params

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
    tokenizer: BartTokenizer

    @classmethod
    def open(cls, name: str, *, release_tokens: bool = False) -> "Pretrained":
        bart, tokenizer = _read_config(name), BartTokenizer.load(tokenizer_folder(name))
        return cls(name, bart, tokenizer.with_release_tokens(release_tokens))

    def params(self, config: ModelConfig) -> Params:
        """BART's weights, copied into every stack of the model."""
        tensors = {name.removeprefix("model."): value for name, value in pretrained_tensors(self.name).items()}
        embeddings = [tensors[name] for name in _EMBEDDING_NAMES if name in tensors]
        if embeddings:
            tensors["shared.weight"] = embeddings[0]
        if np.any(tensors.get("final_logits_bias", 0)) or not all(np.array_equal(e, embeddings[0]) for e in embeddings):
            log.warning("%s has a logit bias or untied embeddings. CEG has neither, so they are not used.", self.name)
        return from_torch(tensors, _PARTS, config, self.name)


def _read_config(name: str) -> BartConfig:
    stored = pretrained_config(name, "bart", "BART")
    if stored.get("activation_function", "gelu") not in ("gelu", "relu"):
        raise UserError(f"{name} uses the activation {stored['activation_function']!r}; only gelu and relu are built.")
    # Where a config is silent, transformers leaves these two dropouts off.
    stored = {"attention_dropout": 0.0, "activation_dropout": 0.0} | stored
    return BartConfig(
        **{field.name: stored[field.name] for field in dataclasses.fields(BartConfig) if field.name in stored}
    )
