"""The model card: what a saved model's README says of its use and its training."""

import posixpath
import re
from pathlib import PurePath
from typing import Any

from ceg_jax.evaluation.metrics import score_title
from ceg_jax.evaluation.tables import render_table

HEADER = """---
library_name: ceg-jax
language: en
tags: [story-ending-generation, jax]
---
"""
LIMITS = (
    "It can repeat what it was trained on, with its faults and biases. "
    "The terms of its data and of any pretrained model may apply to it."
)


def without_full_path(value: Any) -> Any:
    """Models get published, so a path that leads out of the working folder keeps only its last part."""
    is_full = isinstance(value, str) and re.match(r"(~[^/]*|\.\.|\w+:)?/.*\w", posixpath.normpath(value))
    return PurePath(value).name if is_full else value


def model_card(description: dict[str, Any], usage: str) -> str:
    """`description` is the contents of model.json."""
    use = [usage]
    if description["provenance"].get("sample"):
        use.append("It was trained on the bundled sample, a few hundred model-written stories, and is only for trials.")
    title = f"# A ceg-jax model of the family `{description['family']}`"
    return "\n\n".join([HEADER + title, *use, LIMITS, "## Training", *_training(description["training"])]) + "\n"


def _training(training: dict[str, Any] | None) -> list[str]:
    if not training:
        return ["These weights were imported, or changed in Python, so there is no record of their training."]
    parts = [f"The weights are from step {training['step']:,} of {training['steps']:,}."]
    if training["extends"]:
        steps = ", ".join(f"{earlier['steps']:,}" for earlier in training["extends"])
        parts.append(f"The run was extended after step {steps}; `model.json` has the settings until then.")
    if training["dev"]:
        scores = [[score_title(key), f"{score:.2f}"] for key, score in training["dev"].items()]
        parts += ["Their dev score chose them.", render_table(["On the dev stories", "Score"], scores, "markdown")]
    keys = [[key, str(value)] for key, value in training["settings"].items() if value not in ("", None)]
    return [*parts, render_table(["Key", "Value"], keys, "markdown")]
