"""The IE+GA baseline, with its release's recipe. docs/baselines.md has its choices."""

from ml_collections import ConfigDict

from ceg_jax import default_config

VARIANTS = ["iega"]


def get_config(variant: str = "iega") -> ConfigDict:
    config = default_config("iega")
    config.joint.update(epochs=30, batch_size=128, learning_rate=0.1, schedule="constant", clip_norm=5.0)
    config.joint.update(evals_per_epoch=1, select_by="loss")
    config.decode.max_new_tokens = 30
    return config
