"""Files of weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from ceg_jax import storage
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

Params = dict[str, Any]  # nested, with arrays at the leaves


def write_weights(path: Place, params: Params) -> None:
    with storage.replacing(path) as draft:
        write_tensors(draft, flatten_dict(params, sep="/"))


def read_weights(path: Place) -> Params:
    return unflatten_dict(read_tensors(path), sep="/")


def read_tensors(path: Place) -> dict[str, np.ndarray]:
    try:
        with storage.on_disk(path) as file:
            return safetensors.numpy.load_file(file)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged or incomplete: {error}.") from error


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    arrays = {name: np.asarray(value, order="C") for name, value in tensors.items()}
    try:
        safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})  # older transformers asks for this
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} could not be written: {error}.") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library makes it private, whatever the umask
