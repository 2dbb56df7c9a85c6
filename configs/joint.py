"""The paper's recipe, with the release's faults corrected. docs/configuration.md explains every key."""

from ml_collections import ConfigDict

from ceg_jax import default_config


def get_config() -> ConfigDict:
    config = default_config("ceg")
    config.joint.update(epochs=8, batch_size=4, learning_rate=4e-5, schedule="linear")
    config.joint.update(evals_per_epoch=4, select_by="bleu_1")
    return config
