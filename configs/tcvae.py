"""The T-CVAE baseline as its paper has it; `tcvae:code` is its release's. docs/baselines.md has the differences."""

from ml_collections import ConfigDict

from ceg_jax import default_config

VARIANTS = ["tcvae", "code"]


def get_config(variant: str = "tcvae") -> ConfigDict:
    config = default_config("tcvae")
    # The epochs come to the release's 380,000 steps on 90,000 stories.
    config.joint.update(epochs=270, batch_size=64, learning_rate=1e-4, schedule="constant", clip_norm=5.0)
    config.joint.update(evals_per_epoch=1, select_by="loss")
    config.decode.max_new_tokens = 24
    if variant == "code":
        config.model.update(follows="code", layers=2, width=256)
        config.joint.update(epochs=540, batch_size=128)
    return config
