"""A pretrained BART. Its sizes and tokenizer are read first, and its weights on request."""

import dataclasses
import logging
from dataclasses import dataclass

import numpy as np
from flax.traverse_util import flatten_dict

from ceg_jax.errors import UserError
from ceg_jax.families.ceg.bart_names import from_torch, torch_name
from ceg_jax.families.ceg.config import ModelConfig
from ceg_jax.families.ceg.tokens import BartTokenizer
from ceg_jax.nn.bart.config import BartConfig
from ceg_jax.nn.pretrained import pretrained_config, pretrained_fingerprint, pretrained_tensors, tokenizer_folder
from ceg_jax.nn.tensors import Params

log = logging.getLogger(__name__)

_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
# What transformers takes where a config is silent.
_UNSAID = dataclasses.asdict(
    BartConfig(50265, 1024, 12, 12, 16, 16, 4096, 4096, attention_dropout=0.0, activation_dropout=0.0)
)
_PARTS = {
    "embedding": "shared.weight",
    "encoder": "encoder",
    "inference_decoder": "decoder",
    "generation_decoder": "decoder",
    "generation_output": "lm_head.weight",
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
        if np.any(tensors.get("final_logits_bias", 0)):
            raise UserError(f"{self.name}: final_logits_bias is not zero, and CEG has no logit bias.")
        params = from_torch(tensors | self._embeddings(tensors), _PARTS, config, self.name)
        taken = {torch_name(path, _PARTS) for path in flatten_dict(params)}
        if unused := sorted(name for name in tensors.keys() - taken if ".layers." in name):
            log.warning(
                f"The model has no place for {len(unused)} tensors of {self.name}, such as {unused[0]}. "
                "If you renamed a layer, give its new name in bart_names.py, or it will start untrained."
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
