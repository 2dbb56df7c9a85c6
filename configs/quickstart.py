"""BART-base through every stage on the bundled sample, in minutes on a CPU: the recipe of `fast`, made small."""

from ml_collections import ConfigDict

from ceg_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("joint")
    config.model.inference_init = "teacher"
    config.data.update(max_train_stories=512, max_labelled_stories=48, max_events_per_story=4, max_test_stories=4)
    config.teacher.update(max_steps=100, batch_size=2, learning_rate=2e-4, warmup_ratio=0.1)
    config.endings.update(epochs=1, batch_size=16, warmup_ratio=0.1)
    config.joint.update(epochs=1, batch_size=8, learning_rate=1e-5, clip_norm=1.0)
    config.joint.update(evals_per_epoch=1, select_by="loss", keep_checkpoint=False)
    config.decode.max_new_tokens = 24
    return config
