"""CEG for under a hundredth of the paper's arithmetic; `fast:bart` is its control. docs/results.md has the recipe."""

from ml_collections import ConfigDict

from ceg_jax import load_config

VARIANTS = {"ceg": {}, "bart": {"model.memory": "none"}}


def get_config(variant: str = "ceg") -> ConfigDict:
    config = load_config("joint")
    config.model.inference_init = "teacher"
    config.data.update(max_labelled_stories=8192, max_events_per_story=4, max_dev_stories=256)
    config.teacher.max_steps = 1000
    config.endings.epochs = 1
    config.joint.update(epochs=1, batch_size=8, learning_rate=3e-5, warmup_ratio=0.06, clip_norm=1.0)
    config.joint.update(evals_per_epoch=2, select_by="loss")
    config.decode.update(samples=16, temperature=0.7, batch_size=16)
    config.update_from_flattened_dict(VARIANTS[variant])
    return config
