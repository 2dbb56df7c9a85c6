"""BART-base through all three stages on the bundled sample, in minutes on a CPU. Its scores mean nothing."""

from ml_collections import ConfigDict

from ceg_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("joint")
    config.data.max_train_stories = 12
    config.data.max_test_stories = 4
    config.teacher.epochs = 2
    config.joint.epochs = 1
    config.joint.batch_size = 2
    config.joint.learning_rate = 1e-4
    config.joint.evals_per_epoch = 1
    config.decode.max_new_tokens = 20
    return config
