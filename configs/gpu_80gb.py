"""For GPUs of 80 GB. Its batch is not the paper's, and its sizes and rates are estimates: see docs/scaling.md."""

from ml_collections import ConfigDict

from ceg_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("joint")
    config.model.dtype = "bfloat16"
    config.teacher.batch_size = 32
    config.teacher.learning_rate = 2e-4
    config.joint.batch_size = 64
    config.joint.learning_rate = 1.6e-4  # the paper's, times the square root of the batch's growth
    config.joint.warmup_ratio = 0.02
    config.joint.checkpoint_every = 1000
    config.decode.batch_size = 128
    return config
