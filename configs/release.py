"""The authors' release exactly, with its faults: what to run beside their PyTorch numbers."""

from ml_collections import ConfigDict

from ceg_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("joint")
    config.model.release_tokens = True
    config.model.precision = "highest"  # PyTorch's float32, on an accelerator too
    config.decode.release_positions = True
    config.data.exclude_eval_stories = False
    return config
