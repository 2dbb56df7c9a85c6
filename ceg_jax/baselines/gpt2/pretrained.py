"""A pretrained GPT-2's sizes, tokenizer and weights."""

import dataclasses

import numpy as np
import tokenizers
from flax.traverse_util import flatten_dict, unflatten_dict

from ceg_jax.baselines.gpt2.model import Gpt2Config
from ceg_jax.batching.tokens import ByteTokenizer
from ceg_jax.errors import UserError
from ceg_jax.family.pretrained import pretrained_config, pretrained_tensors, tokenizer_folder
from ceg_jax.storage.tensors import Params

# What the stack takes for granted, and the other values that mean the same.
_BUILT = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "tie_word_embeddings": (True,),
}
_NAMES = {
    "embedding": "wte.weight",
    "positions": "wpe.weight",
    "norm": "ln_f",
    "attention_norm": "ln_1",
    "feed_forward_norm": "ln_2",
    "attention": "attn",
    "feed_forward": "mlp",
    "up": "c_fc",
    "down": "c_proj",
    "output": "c_proj",
    "kernel": "weight",
    "scale": "weight",
}
_TOGETHER = ("query", "key", "value")  # side by side in c_attn


class Gpt2Tokenizer(ByteTokenizer):
    """GPT-2's, with a start and a padding token after its own."""

    END, START, PAD = SPECIAL_TOKENS = ("<|endoftext|>", "<|start|>", "<|pad|>")

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        if backend.token_to_id(self.END) is None:
            raise UserError(f"The model's tokenizer is not GPT-2's: it has no {self.END}.")
        self.own_tokens = backend.get_vocab_size()
        backend.add_special_tokens([self.START, self.PAD])
        super().__init__(backend)


def open_gpt2(name: str) -> tuple[Gpt2Config, Gpt2Tokenizer]:
    stored = pretrained_config(name, "gpt2", "GPT-2")
    for key, values in _BUILT.items():
        if stored.get(key, values[0]) not in values:
            raise UserError(f"{name} has {key}={stored[key]!r}, and only {values[0]!r} is built.")
    tokenizer = Gpt2Tokenizer.load(tokenizer_folder(name))
    if set(tokenizer.vocabulary().values()) != set(range(len(tokenizer))):
        raise UserError(f"The tokenizer of {name} skips some ids, or gives two tokens the same one.")
    sizes = {field.name: stored[field.name] for field in dataclasses.fields(Gpt2Config) if field.name in stored}
    return Gpt2Config(**sizes | {"vocab_size": len(tokenizer)}), tokenizer


def gpt2_params(name: str, shapes: Params) -> Params:
    tensors = {key.removeprefix("transformer."): value for key, value in pretrained_tensors(name).items()}
    if "lm_head.weight" in tensors:  # the tied matrix may be stored under either name
        head = tensors["lm_head.weight"]
        if not np.array_equal(tensors.setdefault("wte.weight", head), head):
            raise UserError(f"{name}: lm_head.weight differs from wte.weight, and here they are one matrix.")
    own_tokens, params = Gpt2Tokenizer.load(tokenizer_folder(name)).own_tokens, {}
    for path, expected in flatten_dict(shapes).items():
        key = ".".join("c_attn" if part in _TOGETHER else _NAMES.get(part, part) for part in path).replace(
            "layers_", "h."
        )
        if key not in tensors:
            raise UserError(f"{name} lacks the tensor {key}.")
        value = np.asarray(tensors[key], np.float32)
        if "c_attn" in key:
            value = np.array_split(value, 3, axis=-1)[_TOGETHER.index(path[-2])]
        elif path == ("embedding",):
            value = value[:own_tokens]  # any further rows only round the size up, and were never trained
            # A new row is the mean of the others. GPT-2's logits lie near -100, so a random row would outbid them all.
            new = np.tile(value.mean(axis=0, dtype=np.float64).astype(np.float32), (len(expected) - len(value), 1))
            value = np.concatenate([value, new])
        if value.shape != expected.shape:
            raise UserError(f"{name}: {key} has shape {tensors[key].shape}, which does not fit its config.json.")
        params[path] = np.ascontiguousarray(value)
    return unflatten_dict(params)
