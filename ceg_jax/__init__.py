"""CEG in JAX. These names are the public API (docs/api.md); the modules beneath them are not."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ceg_jax.baselines.simple import SimpleFamily
    from ceg_jax.data.records import Prediction, Story
    from ceg_jax.errors import UserError
    from ceg_jax.evaluation.api import compare
    from ceg_jax.evaluation.metrics import score_endings
    from ceg_jax.nn.loss import Term, token_loss
    from ceg_jax.pipeline.api import FinishedRun, Model, load_model, train
    from ceg_jax.pipeline.config import default_config, load_config, variants_of

__all__ = [
    "FinishedRun",
    "Model",
    "Prediction",
    "SimpleFamily",
    "Story",
    "Term",
    "UserError",
    "compare",
    "default_config",
    "load_config",
    "load_model",
    "score_endings",
    "token_loss",
    "train",
    "variants_of",
]

# Imported on first use, so that `ceg --help` does not wait for JAX.
_HOMES = {
    "FinishedRun": "pipeline.api",
    "Model": "pipeline.api",
    "Prediction": "data.records",
    "SimpleFamily": "baselines.simple",
    "Story": "data.records",
    "Term": "nn.loss",
    "UserError": "errors",
    "compare": "evaluation.api",
    "default_config": "pipeline.config",
    "load_config": "pipeline.config",
    "load_model": "pipeline.api",
    "score_endings": "evaluation.metrics",
    "token_loss": "nn.loss",
    "train": "pipeline.api",
    "variants_of": "pipeline.config",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
