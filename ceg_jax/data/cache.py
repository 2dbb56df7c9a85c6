"""Arrays that are slow to make, kept between runs."""

import logging
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from ceg_jax import storage
from ceg_jax.devices import runtime

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]


def cached(name: str, make: Callable[[], Arrays]) -> Arrays:
    """`name` must change with all that the arrays depend on, the code's own version included."""
    path = runtime.cache_folder() / "graphs" / f"{name}.safetensors"
    with suppress(OSError, SafetensorError):
        return load_file(path)
    arrays = make()
    try:
        with storage.replacing(path) as draft:
            save_file(arrays, draft)
    except (OSError, SafetensorError) as error:
        log.warning("%s could not be written, so the next run will make it again: %s", path, error)
    return arrays
