"""The paper's ablations and two controls: `--config=ablation:no_emotion`, or all of them with `ceg sweep`."""

from ml_collections import ConfigDict

from ceg_jax import load_config

TYPES = ("event", "emotion", "location", "possession", "attribute")

VARIANTS = {
    "ceg": {},
    "no_joint": {"model.memory": "text"},
    **{f"no_{dropped}": {"model.relation_types": ",".join(t for t in TYPES if t != dropped)} for dropped in TYPES},
    "bart": {"model.memory": "none"},
    "blind_teacher": {"teacher.sees_ending": False},
}


def get_config(variant: str = "ceg") -> ConfigDict:
    config = load_config("joint")
    config.update_from_flattened_dict(VARIANTS[variant])
    return config
