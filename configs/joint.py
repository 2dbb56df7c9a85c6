"""The paper's recipe, and the defaults of the keys that all runs share. docs/configuration.md explains each."""

import dataclasses

from ml_collections import ConfigDict, config_dict

from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.settings import CegDefault


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "seed": 44,
            "model": {
                "family": "ceg",
                "pretrained": CegDefault("facebook/bart-base"),
                "memory": CegDefault("states"),
                "relations": CegDefault(""),
                "relation_types": CegDefault(""),
                "release_tokens": CegDefault(False),
                "inference_init": CegDefault("pretrained"),
                "dropout": config_dict.placeholder(float),
                "dtype": "float32",
                "precision": "default",
                "remat": False,
            },
            "data": {
                "stories": "sample",
                "knowledge": "",
                "graph": "",
                "max_train_stories": 0,
                "max_dev_stories": 0,
                "max_test_stories": 0,
                "max_labelled_stories": 0,
                "max_events_per_story": 0,
                "exclude_eval_stories": True,
            },
            # The paper publishes no recipe for the teacher. This one is ours.
            "teacher": {
                "model": "",
                "sees_ending": True,
                "epochs": 1,
                "max_steps": 0,
                "batch_size": 4,
                "micro_batch_size": 0,
                "learning_rate": 1e-4,
                "schedule": "linear",
                "warmup_ratio": 0.06,
                "clip_norm": 1.0,
                "weight_decay": 0.0,
                "checkpoint_every": 5000,
            },
            # The paper has no such stage, so it is off.
            "endings": {
                "epochs": 0,
                "max_steps": 0,
                "batch_size": 32,
                "micro_batch_size": 0,
                "learning_rate": 8e-5,
                "schedule": "linear",
                "warmup_ratio": 0.06,
                "clip_norm": 1.0,
                "weight_decay": 0.0,
                "checkpoint_every": 5000,
            },
            "joint": {
                "init": "",
                "epochs": 8,
                "max_steps": 0,
                "batch_size": 4,
                "micro_batch_size": 0,
                "learning_rate": 4e-5,
                "schedule": "linear",
                "warmup_ratio": 0.0,
                "clip_norm": 0.0,
                "weight_decay": 0.0,
                "checkpoint_every": 5000,
                "evals_per_epoch": 4,
                "select_by": "bleu_1",
                "keep_checkpoint": True,
            },
            "decode": dataclasses.asdict(DecodeOptions()),
            "mesh": {"fsdp": 1},
            "log": {"profile_steps": ""},
        }
    )
