"""For GPUs of 40 GB. Its batch is not the paper's, and its sizes and rates are estimates: see docs/scaling.md."""

from ml_collections import ConfigDict

from ceg_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("gpu_80gb")
    config.joint.micro_batch_size = 32
    config.decode.batch_size = 64
    return config
