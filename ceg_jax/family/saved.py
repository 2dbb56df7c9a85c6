"""A saved model: one movable folder with its weights, settings and tokenizer."""

import dataclasses
import re
from collections.abc import Set
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from ceg_jax import storage
from ceg_jax.data.fingerprints import file_fingerprint, fingerprint
from ceg_jax.errors import UserError
from ceg_jax.family.base import Family
from ceg_jax.family.card import model_card
from ceg_jax.family.registry import SHIPPED_FAMILIES, family_named, name_of
from ceg_jax.settings import DTYPES, PRECISIONS, Compute, DecodeOptions, decode_values
from ceg_jax.storage import Place
from ceg_jax.storage.hub import folder_with, locate_model, names_saved_model
from ceg_jax.storage.run_folder import RunFolder
from ceg_jax.storage.tensors import Params, read_weights, write_weights

FORMAT_VERSION = 3
DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"
SEEN = "seen_stories.txt"
CARD = "README.md"

_NAME = r"\w[\w.-]*"


def save_model(
    folder: Place,
    spec: Family,
    params: Params,
    training: dict[str, Any] | None = None,
    seen: Set[str] | None = None,
    **more: Any,
) -> None:
    """`training` says how these weights came about, and `seen` has the digests of their stories, if that is known.

    `more` is added to model.json.
    """
    description = {"format_version": FORMAT_VERSION, "family": name_of(type(spec))}
    description |= spec.describe() | {"provenance": spec.provenance, "training": training} | more
    _require_finite(params, f"{folder} was not written")
    with storage.new_folder(folder) as draft:
        write_weights(draft / WEIGHTS, params)
        spec.save_files(draft)
        if seen is not None:
            storage.write_bytes(draft / SEEN, "\n".join(sorted(seen)).encode())
        storage.write_json(draft / DESCRIPTION, description | {"files": storage.names(draft)})
        storage.write_bytes(draft / CARD, model_card(description, spec.usage).encode())


def load_spec(folder: Place) -> Family:
    folder = _found(folder)
    if not storage.exists(folder) or folder.is_file():
        raise UserError(f"{folder}: no such folder.")
    if storage.exists(folder / storage.UNFINISHED):
        raise UserError(f"{folder} is incomplete: the command that was writing it has not finished.")
    if not storage.exists(folder / DESCRIPTION):
        hint = f" Did you mean {folder / 'model'}?" if storage.exists(folder / "model" / DESCRIPTION) else ""
        raise UserError(f"{folder} is not a saved model: it has no {DESCRIPTION}.{hint}")
    stored = storage.read_versioned_json(folder / DESCRIPTION, FORMAT_VERSION)
    try:
        return family_named(stored.get("family", "ceg")).restore(stored, folder)  # version 1 names none
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{folder / DESCRIPTION} is damaged: {error!r}.") from error


def load_description(folder: Place) -> dict[str, Any]:
    return storage.read_json(_found(folder) / DESCRIPTION)


def load_training(folder: Place) -> dict[str, Any] | None:
    return load_description(folder).get("training")


def load_seen(folder: Place) -> frozenset[str] | None:
    """Returns the digests of the stories that it was trained on.

    An imported model has none, nor one of version 1 or 2.
    """
    file = _found(folder) / SEEN
    return frozenset(storage.read_bytes(file).decode(errors="replace").split()) if storage.exists(file) else None


def load_params(folder: Place, spec: Family) -> Params:
    params = read_weights(_found(folder) / WEIGHTS)
    if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, spec.param_shapes()):
        raise UserError(f"{folder / WEIGHTS} does not hold the model that {DESCRIPTION} describes.")
    _require_finite(params, f"{folder} cannot be used")
    return params


def weights_fingerprint(folder: Place) -> str:
    return file_fingerprint(_found(folder) / WEIGHTS)


def model_fingerprints(key: str, name: str) -> dict[str, str]:
    """Fingerprints the saved model that a key names, if it names one."""
    if not name:
        return {}
    return {key: weights_fingerprint(locate_model(name)), f"{key}:spec": _spec_fingerprint(locate_model(name))}


def _spec_fingerprint(folder: Place) -> str:
    """Fingerprints all that `load_spec` reads."""
    folder = _found(folder)
    files = [DESCRIPTION, *_files(storage.read_json(folder / DESCRIPTION), folder)]
    return fingerprint(
        file_fingerprint(folder / file) for file in files if file != WEIGHTS and (folder / file).is_file()
    )


def _found(folder: Place) -> Place:
    if not names_saved_model(name := folder.as_posix()):
        return folder
    lacking = f"is not a saved model: it has no {DESCRIPTION}. A BART or a GPT-2 is named as model.pretrained."
    stored = storage.read_versioned_json(
        folder_with(name, [DESCRIPTION], lacking=lacking) / DESCRIPTION, FORMAT_VERSION
    )
    if stored.get("family", "ceg") not in SHIPPED_FAMILIES:
        raise UserError(
            f"{name} would import {stored['family']!r}, which is not one of our families. "
            "If you trust it, download it and name its folder."
        )
    files = _files(stored, name)
    return folder_with(name, [*files, DESCRIPTION], lacking=f"is incomplete: it lacks one of {', '.join(files)}.")


def _files(stored: dict[str, Any], name: object) -> list[str]:
    files = stored.get("files", [WEIGHTS, "tokenizer.json"])  # version 1 lists none
    if not isinstance(files, list) or not all(isinstance(file, str) and re.fullmatch(_NAME, file) for file in files):
        raise UserError(f"{name}: its {DESCRIPTION} is damaged, since `files` is not a list of file names.")
    return files


def _require_finite(params: Params, consequence: str) -> None:
    for name, array in flatten_dict(params, sep="/").items():
        if not np.isfinite(array).all():
            raise UserError(f"{consequence}: its weights {name} are not finite, so its training diverged.")


def load_for_decoding(folder: Place, dtype: str | None, precision: str | None) -> tuple[Family, DecodeOptions]:
    """Returns a spec with the settings of its run's test, or with the paper's if the model has no record of them."""
    spec = load_spec(folder)
    try:
        keys = _recorded_keys(folder)
        own = Compute(keys.get("model.dtype", "float32"), keys.get("model.precision", "default"))
        if own.dtype not in DTYPES or own.precision not in PRECISIONS:
            raise UserError(f"model.dtype is {own.dtype!r} and model.precision is {own.precision!r}.")
        values = {key.removeprefix("decode."): value for key, value in keys.items() if key.startswith("decode.")}
        options = DecodeOptions(**decode_values(values | {"batch_size": 0}))  # a batch suits only its own machine
    except (AttributeError, KeyError, TypeError, UserError) as error:
        raise UserError(f"{folder} has a damaged record of its settings: {error}") from error
    return spec.with_compute(Compute(dtype or own.dtype, precision or own.precision)), options


def decoding_record(compute: Compute, options: DecodeOptions) -> dict[str, Any]:
    """Returns the `decoding` of model.json, for a model that is saved without the record of its training."""
    keys = {f"decode.{name}": value for name, value in dataclasses.asdict(options).items()}
    return keys | {"model.dtype": compute.dtype, "model.precision": compute.precision}


def _recorded_keys(folder: Place) -> dict[str, Any]:
    stored = load_description(folder)
    if stored.get("training"):
        return stored["training"]["settings"]
    if stored["format_version"] < 3:  # these record nothing, but the run around them does
        for run in map(RunFolder, folder.resolve().parents[:2]):
            if folder.resolve() in run.models and storage.exists(run.record):
                return run.read_record()["settings"]
    return stored.get("decoding", {})
