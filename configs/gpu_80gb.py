"""For GPUs of 80 GB. Its batch is not the paper's, and its sizes and rates are estimates: see docs/scaling.md."""

import math

from ml_collections import ConfigDict

from ceg_jax import load_config
from ceg_jax.pipeline.config import variants_of

VARIANTS = [*variants_of("ablation"), "fast"]
BATCH_SIZE = 64


def get_config(variant: str = "ceg") -> ConfigDict:
    config = load_config("fast" if variant == "fast" else f"ablation:{variant}")
    config.model.dtype = "bfloat16"
    config.teacher.update(batch_size=32, learning_rate=2e-4)
    config.joint.learning_rate *= math.sqrt(BATCH_SIZE / config.joint.batch_size)
    config.joint.update(batch_size=BATCH_SIZE, warmup_ratio=max(config.joint.warmup_ratio, 0.02))
    config.decode.batch_size = 128
    return config
