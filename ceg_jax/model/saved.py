"""A saved model: one movable folder with weights, settings, prompts and tokenizer."""

import dataclasses
import hashlib
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ceg_jax import storage
from ceg_jax.data.records import Relation
from ceg_jax.data.tokens import Tokenizer
from ceg_jax.errors import UserError
from ceg_jax.model.ceg import Params, param_shapes
from ceg_jax.model.config import BartConfig, Compute, ModelConfig
from ceg_jax.model.pretrained import read_tensors, write_tensors
from ceg_jax.storage import Place

FORMAT_VERSION = 1
DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class ModelSpec:
    """All of a model but its weights: enough to check users' input before the weights load."""

    config: ModelConfig
    tokenizer: Tokenizer
    relations: tuple[Relation, ...]  # those that the model writes events for; none with memory `none`
    label_relations: tuple[Relation, ...]  # those that labelled stories come with; `relations` is a subset
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def reads_ending(self) -> bool:
        """A teacher's encoder reads the whole story, unless it was trained blind."""
        return self.config.teacher and self.provenance.get("sees_ending", True)

    def with_compute(self, compute: Compute) -> "ModelSpec":
        return dataclasses.replace(self, config=dataclasses.replace(self.config, compute=compute))


def save_model(folder: Place, spec: ModelSpec, params: Params) -> None:
    description = {
        "format_version": FORMAT_VERSION,
        "teacher": spec.config.teacher,
        "memory": spec.config.memory,
        "bart": dataclasses.asdict(spec.config.bart),
        "relations": [relation.name for relation in spec.relations],
        "label_relations": [dataclasses.asdict(relation) for relation in spec.label_relations],
        "provenance": spec.provenance,
    }
    _require_finite(params, f"{folder} was not written")
    with storage.new_folder(folder) as draft:
        write_weights(draft / WEIGHTS, params)
        spec.tokenizer.save(draft)
        storage.write_json(draft / DESCRIPTION, description)


def load_spec(folder: Place) -> ModelSpec:
    if not storage.exists(folder) or folder.is_file():
        raise UserError(f"{folder}: no such folder.")
    if storage.exists(folder / storage.UNFINISHED):
        raise UserError(f"{folder} is incomplete: the command that was writing it has not finished.")
    if not storage.exists(folder / DESCRIPTION):
        hint = f" Did you mean {folder / 'model'}?" if storage.exists(folder / "model" / DESCRIPTION) else ""
        raise UserError(f"{folder} is not a saved model: it has no {DESCRIPTION}.{hint}")
    stored = storage.read_versioned_json(folder / DESCRIPTION, FORMAT_VERSION)
    try:
        label_relations = tuple(Relation(**relation) for relation in stored["label_relations"])
        return ModelSpec(
            config=ModelConfig(BartConfig(**stored["bart"]), stored["memory"], stored["teacher"]),
            tokenizer=Tokenizer.load(folder, as_trained=True),
            relations=tuple(relation for relation in label_relations if relation.name in stored["relations"]),
            label_relations=label_relations,
            provenance=stored["provenance"],
        )
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / DESCRIPTION} is damaged: {error!r}.") from error


def load_params(folder: Place, spec: ModelSpec) -> Params:
    params = read_weights(folder / WEIGHTS)
    if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, param_shapes(spec.config)):
        raise UserError(f"{folder / WEIGHTS} does not hold the model that {DESCRIPTION} describes.")
    _require_finite(params, f"{folder} cannot be used")
    return params


def weights_fingerprint(folder: Place) -> str:
    with storage.on_disk(folder / WEIGHTS) as path, path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def write_weights(path: Place, params: Params) -> None:
    with storage.replacing(path) as draft:
        write_tensors(draft, flatten_dict(params, sep="/"))


def read_weights(path: Place) -> Params:
    return unflatten_dict(read_tensors(path), sep="/")


def _require_finite(params: Params, consequence: str) -> None:
    for name, array in flatten_dict(params, sep="/").items():
        if not np.isfinite(array).all():
            raise UserError(f"{consequence}: its weights {name} are not finite, so its training diverged.")
