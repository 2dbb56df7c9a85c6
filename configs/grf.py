"""The GRF baseline, with its release's recipe. docs/baselines.md has its choices."""

from ml_collections import ConfigDict

from ceg_jax import load_config

VARIANTS = ["grf"]


def get_config(variant: str = "grf") -> ConfigDict:
    config = load_config("gpt2")
    config.model.family = "grf"
    return config
