"""Writing a model with one decoder as a folder for transformers' BartForConditionalGeneration. It needs no torch."""

import dataclasses

import numpy as np

from ceg_jax.families.ceg.bart_names import to_torch
from ceg_jax.families.ceg.family import CegFamily
from ceg_jax.families.ceg.tokens import BOS, EOS, PAD
from ceg_jax.nn.tensors import Params, write_tensors
from ceg_jax.storage import Place, new_folder, write_json

_PARTS = {
    "embedding": "model.shared.weight",
    "encoder": "model.encoder",
    "inference_decoder": "model.decoder",
    "generation_decoder": "model.decoder",
    "generation_output": "lm_head.weight",
}
_TOKEN_IDS = {"bos_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS, "decoder_start_token_id": EOS}


def export_bart(spec: CegFamily, params: Params, folder: Place) -> None:
    tensors, tied = to_torch(params, _PARTS), spec.config.teacher  # the generation decoder has its own output matrix
    tensors["final_logits_bias"] = np.zeros((1, spec.config.bart.vocab_size), np.float32)
    if not tied:
        names = ("model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight")
        tensors |= dict.fromkeys(names, tensors["model.shared.weight"])
    config = {"model_type": "bart", "architectures": ["BartForConditionalGeneration"], "tie_word_embeddings": tied}
    with new_folder(folder) as draft:
        write_tensors(draft / "model.safetensors", tensors)
        write_json(draft / "config.json", config | dataclasses.asdict(spec.config.bart) | _TOKEN_IDS)
        write_json(draft / "generation_config.json", _TOKEN_IDS | {"max_new_tokens": 50})
        write_json(draft / "tokenizer_config.json", {"add_prefix_space": spec.tokenizer.adds_prefix_space})
        spec.tokenizer.save(draft)
