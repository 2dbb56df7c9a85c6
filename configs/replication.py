"""The paper's recipe on 512 stories, once, for two CPU cores. It needs data.stories and data.knowledge."""

from ml_collections import ConfigDict

from ceg_jax import load_config

VARIANTS = {"ceg": {}, "bart": {"model.memory": "none"}}


def get_config(variant: str = "ceg") -> ConfigDict:
    config = load_config("joint")
    config.data.max_train_stories = 512
    config.data.max_dev_stories = 64
    config.data.max_test_stories = 64
    config.joint.epochs = 1
    config.joint.checkpoint_every = 32
    config.decode.batch_size = 16
    config.update_from_flattened_dict(VARIANTS[variant])
    return config
