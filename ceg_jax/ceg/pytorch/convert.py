"""Checkpoints of the authors' release, in and out, and folders for transformers."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ceg_jax.ceg.config import ModelConfig
from ceg_jax.ceg.examples import BOS, EOS, PAD
from ceg_jax.ceg.family import CegFamily
from ceg_jax.ceg.model import param_shapes
from ceg_jax.ceg.pretrained import Pretrained, from_torch, to_torch
from ceg_jax.ceg.pytorch.checkpoint_file import read_checkpoint, write_checkpoint
from ceg_jax.ceg.relations import PAPER_RELATIONS
from ceg_jax.data.records import Relation
from ceg_jax.errors import UserError
from ceg_jax.nn.bart import BartConfig
from ceg_jax.storage import Place, new_folder, write_json
from ceg_jax.storage.tensors import Params, write_tensors

log = logging.getLogger(__name__)

INFERENCE_TYPES = {"states": "all_hidden_states", "text": "inference_ids", "none": "no_inference"}

_SUBSET_FAULT = "With a subset, the release pairs events with the wrong sentences' prompts."
_STACKS = {
    "encoder": "bart_model.model.encoder",
    "inference_decoder": "bart_model.model.decoder",
    "generation_decoder": "bart_model.model.second_decoder",
}
_EMBEDDING = "bart_model.model.shared.weight"
_PARTS = _STACKS | {"embedding": _EMBEDDING, "generation_output": "bart_model.second_lm_head.weight"}
_TIED = ("bart_model.lm_head.weight", *(f"{stack}.embed_tokens.weight" for stack in _STACKS.values()))
_BIASES = ("bart_model.final_logits_bias", "bart_model.second_final_logits_bias")
_CROSS_ATTENTION = re.compile(r"(decoder\.layers\.\d+\.)(encoder_attn)")
_FOLDER_PARTS = {
    "embedding": "model.shared.weight",
    "encoder": "model.encoder",
    "inference_decoder": "model.decoder",
    "generation_decoder": "model.decoder",
    "generation_output": "lm_head.weight",
}
_TOKEN_IDS = {"bos_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS, "decoder_start_token_id": EOS}


def import_checkpoint(path: Place, pretrained: Pretrained, memory: str | None) -> tuple[CegFamily, Params]:
    tensors, settings = read_checkpoint(path)
    if not settings.get("one_crossattention", True):
        raise UserError(
            f"{path} was trained without --one_crossattention. That is not the paper's model, and is not built here."
        )
    _account_for(tensors, pretrained, path)
    config = ModelConfig(pretrained.bart, memory or _memory(settings, path))
    label_relations, relations = _relations(settings, path)
    if config.writes_events and relations != label_relations and "ceg_jax" not in settings:
        log.warning(
            f"{path} was trained on {len(relations)} of the {len(label_relations)} relations. {_SUBSET_FAULT} "
            "They are paired correctly here, so the outputs will differ from the release's."
        )
    spec = CegFamily(
        config,
        pretrained.tokenizer.with_release_tokens(True),
        relations if config.writes_events else (),
        label_relations,
        {"imported": path.name},
    )
    return spec, from_torch(tensors, _PARTS, config, str(path))


def export_checkpoint(spec: CegFamily, params: Params, path: Place) -> None:
    if spec.relations and spec.label_relations != PAPER_RELATIONS:
        raise UserError("This model has relations of its own, and the release would give it the paper's prompts.")
    if spec.relations not in ((), PAPER_RELATIONS):
        raise UserError(f"This model reads only some of the relations. {_SUBSET_FAULT}")
    settings = {
        "inference_type": INFERENCE_TYPES[spec.config.memory],
        "relation_type_list": list(range(len(spec.label_relations))),
        "one_crossattention": True,
        "ceg_jax": {"relations": [dataclasses.asdict(relation) for relation in spec.label_relations]},
    }
    rest = {"hyper_parameters": settings, "hparams_name": "args", "pytorch-lightning_version": "1.6.3"}
    write_checkpoint(path, _state_dict(params, spec.config.bart), rest | {"epoch": 0, "global_step": 0})


def _state_dict(params: Params, bart: BartConfig) -> dict[str, np.ndarray]:
    """The release's loader also wants the tensors that it never uses, so those are copies of their neighbours."""
    tensors = to_torch({"inference_decoder": params["generation_decoder"]} | params, _PARTS)
    tensors |= {_CROSS_ATTENTION.sub(r"\1second_\2", name): value for name, value in tensors.items()}
    tensors |= dict.fromkeys(_TIED, tensors[_EMBEDDING])
    return tensors | dict.fromkeys(_BIASES, np.zeros((1, bart.vocab_size), np.float32))


def _account_for(tensors: Mapping[str, np.ndarray], pretrained: Pretrained, path: Place) -> None:
    blank = jax.tree.map(lambda array: np.zeros(array.shape, np.int8), param_shapes(ModelConfig(pretrained.bart)))
    expected = _state_dict(blank, pretrained.bart)
    other_size = f"If it was trained from another BART than {pretrained.name}, name that with --pretrained."
    for name, value in sorted(tensors.items(), key=lambda item: item[0] != _EMBEDDING):
        if name in expected and value.shape != expected[name].shape:
            raise UserError(f"{path}: {name} has shape {value.shape}, not {expected[name].shape}. {other_size}")
    for fault, names in (
        ("lacks", expected.keys() - tensors.keys()),
        ("has the extra", tensors.keys() - expected.keys()),
    ):
        if names:
            first, *others = sorted(map(str, names))
            more = f" and {len(others)} more. {other_size}" if others else "."
            raise UserError(f"{path} {fault} tensor {first}{more}")
    for name in _TIED:
        if not np.array_equal(tensors[name], tensors[_EMBEDDING]):
            raise UserError(f"{path}: {name} differs from {_EMBEDDING}, and in CEG they are one matrix.")
    for name in _BIASES:
        if tensors[name].any():
            raise UserError(f"{path}: {name} is not zero, and CEG has no logit bias.")


def _memory(settings: Mapping[str, Any], path: Place) -> str:
    stored = settings.get("inference_type")
    for memory, inference_type in INFERENCE_TYPES.items():
        if stored == inference_type:
            return memory
    raise UserError(
        f"{path} has inference_type {stored!r}, which is not one of {', '.join(INFERENCE_TYPES.values())}. "
        "Choose the memory with --memory."
    )


def _relations(settings: Mapping[str, Any], path: Place) -> tuple[tuple[Relation, ...], tuple[Relation, ...]]:
    """Returns all the relations, and those that the model was trained on."""
    own = settings.get("ceg_jax", {}).get("relations")
    relations = tuple(Relation(**relation) for relation in own) if own else PAPER_RELATIONS
    numbers = settings.get("relation_type_list") or list(range(len(relations)))
    if not isinstance(numbers, list | tuple) or not all(number in range(len(relations)) for number in numbers):
        raise UserError(f"{path} has relation_type_list {numbers!r}; it must list numbers under {len(relations)}.")
    return relations, tuple(relation for number, relation in enumerate(relations) if number in numbers)


def export_bart(spec: CegFamily, params: Params, folder: Place) -> None:
    tensors, tied = (
        to_torch(params, _FOLDER_PARTS),
        spec.config.teacher,
    )  # the generation decoder has its own output matrix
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
