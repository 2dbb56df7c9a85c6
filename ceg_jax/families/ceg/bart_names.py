"""Our parameters under the names, and in the orientation, that transformers' BART gives them."""

import re
from collections.abc import Mapping

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ceg_jax.errors import UserError
from ceg_jax.families.ceg.config import ModelConfig
from ceg_jax.families.ceg.model import param_shapes
from ceg_jax.nn.tensors import Params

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
    r"embedding|generation_output|(encoder|inference_decoder|generation_decoder)\.(entry\.positions|"
    r"(entry\.norm|layers_\d+\.(self_attention|cross_attention|feed_forward)(_norm|\.(query|key|value|output|up|down)))"
    r"\.(kernel|scale|bias))"
)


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
