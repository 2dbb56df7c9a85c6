"""For TPUs from v4 to v6e. It has not run on one, and its sizes and rates are estimates: see docs/scaling.md."""

from ml_collections import ConfigDict

from ceg_jax import load_config
from ceg_jax.pipeline.config import variants_of

VARIANTS = variants_of("gpu_80gb")


def get_config(variant: str = "ceg") -> ConfigDict:
    config = load_config(f"gpu_80gb:{variant}")
    config.joint.micro_batch_size = 8  # so that it fits a v5e's 16 GB
    config.decode.batch_size = 32
    return config
