"""How a saved model decodes unless it is told otherwise: as in its run's test, so that it gives its run's scores."""

import dataclasses
from typing import Any

from ceg_jax import storage
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.errors import UserError
from ceg_jax.families.base import Family
from ceg_jax.families.saved import load_description, load_spec
from ceg_jax.nn.compute import DTYPES, PRECISIONS, Compute
from ceg_jax.run_folder import RunFolder
from ceg_jax.settings import decode_values
from ceg_jax.storage import Place


def load_for_decoding(folder: Place, dtype: str | None, precision: str | None) -> tuple[Family, DecodeOptions]:
    """All of a model but its weights. One with no record, such as an imported one, gets the paper's settings."""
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
    if not spec.writes_endings:  # a teacher labels greedily, whatever its run's test does
        options = DecodeOptions(max_new_tokens=options.max_new_tokens)
    return spec.with_compute(Compute(dtype or own.dtype, precision or own.precision)), options


def decoding_record(compute: Compute, options: DecodeOptions) -> dict[str, Any]:
    """The `decoding` of model.json, for a model that is saved without the record of its training."""
    keys = {f"decode.{name}": value for name, value in dataclasses.asdict(options).items()}
    return keys | {"model.dtype": compute.dtype, "model.precision": compute.precision}


def _recorded_keys(folder: Place) -> dict[str, Any]:
    stored = load_description(folder)
    if stored.get("training"):
        return stored["training"]["settings"]
    if stored["format_version"] < 3:  # these record nothing, but the run around them does
        place = folder.resolve()
        run = RunFolder(place.parent.parent if stored.get("teacher") else place.parent)
        if place in (run.model, run.teacher / "model") and storage.exists(run.record):
            return run.read_record()["settings"]
    return stored.get("decoding", {})
