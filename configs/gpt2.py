"""The GPT-2 baseline: GRF's recipe without the graph. docs/baselines.md has its choices."""

from ml_collections import ConfigDict

from ceg_jax import default_config

VARIANTS = {"gpt2": {}, "causal": {"mask": "causal"}}


def get_config(variant: str = "gpt2") -> ConfigDict:
    config = default_config("gpt2")
    config.seed = 42
    config.model.update(pretrained="openai-community/gpt2", **VARIANTS[variant])
    config.joint.update(epochs=3, batch_size=16, learning_rate=1e-5, clip_norm=1.0)
    config.joint.update(evals_per_epoch=2, select_by="bleu_4")
    config.decode.update(beams=3, max_new_tokens=32)
    return config
