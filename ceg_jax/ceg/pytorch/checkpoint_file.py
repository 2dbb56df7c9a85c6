"""Reading and writing a torch file, with none of its pickled code run."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from ceg_jax import storage
from ceg_jax.ceg.pytorch import HOW_TO_INSTALL, is_installed
from ceg_jax.errors import UserError
from ceg_jax.storage import Place


class _Inert:
    """Stands in for each class and function that a file names."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def require_torch() -> None:
    if not is_installed("torch"):
        raise UserError(f"A .ckpt file needs PyTorch, which is not installed. {HOW_TO_INSTALL}")


def read_checkpoint(path: Place) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the state dict and the hyperparameters."""
    require_torch()
    with storage.on_disk(path) as file:
        return _read(file, path)


def _read(file: Path, path: Place) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    with file.open("rb") as opened:
        if opened.read(2) != b"PK":
            raise UserError(f"{path} is not a PyTorch checkpoint.")
    if not zipfile.is_zipfile(file):
        raise UserError(f"{path} is cut short: its end is missing. Download or copy it again.")

    import torch

    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in names]):
            stored = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # torch raises many kinds, by where the file goes wrong
        raise UserError(f"{path} is damaged, or is not a PyTorch checkpoint ({type(error).__name__}).") from error
    tensors = stored.get("state_dict") if isinstance(stored, dict) else None
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise UserError(f"{path} is not a checkpoint of the authors' release: it has no state_dict of tensors.")
    settings = stored.get("hyper_parameters")
    arrays = {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}
    return arrays, settings if isinstance(settings, dict) else {}


def write_checkpoint(path: Place, arrays: dict[str, np.ndarray], rest: dict[str, Any]) -> None:
    """An array that has several names is stored once."""
    import torch

    storage.require_vacant(path)
    tensors = {id(array): torch.tensor(array) for array in arrays.values()}
    with storage.replacing(path) as draft, draft.open("wb") as file:
        torch.save({"state_dict": {name: tensors[id(array)] for name, array in arrays.items()}} | rest, file)
