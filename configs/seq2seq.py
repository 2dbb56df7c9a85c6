"""The Seq2Seq baseline: LSTMs with attention, from random weights. docs/baselines.md has its choices."""

from ml_collections import ConfigDict

from ceg_jax import default_config

VARIANTS = ["seq2seq"]  # for `ceg sweep`


def get_config(variant: str = "seq2seq") -> ConfigDict:
    config = default_config("seq2seq")
    config.joint.update(epochs=20, batch_size=128, learning_rate=1e-3, schedule="constant", clip_norm=5.0)
    config.joint.update(evals_per_epoch=1, select_by="loss")
    config.decode.max_new_tokens = 30
    return config
