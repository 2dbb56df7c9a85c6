"""Whether folders hold seeds of one system, and so may be averaged."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from pydantic import BaseModel, JsonValue

from ceg_jax import storage
from ceg_jax.data.endings import ENDINGS
from ceg_jax.data.likelihoods import LIKELIHOODS
from ceg_jax.errors import UserError
from ceg_jax.evaluation.conditions import checked, read_conditions
from ceg_jax.evaluation.results import PREDICTIONS
from ceg_jax.evaluation.systems import is_run
from ceg_jax.settings import may_change_on_resume
from ceg_jax.storage import Place
from ceg_jax.storage.run_folder import FORMAT_VERSION, RunFolder, earlier_runs

_CAPS = ("data.max_train_stories", "data.max_dev_stories", "data.max_test_stories")


class _Record(BaseModel):
    """The part of a run's config.json that is compared."""

    settings: dict[str, JsonValue] = {}
    data: dict[str, JsonValue] = {}


class _Training(BaseModel):
    settings: dict[str, JsonValue] = {}


class _SavedModel(BaseModel):
    family: str = "ceg"
    release_tokens: bool | None = None
    training: _Training | None = None


@dataclass(frozen=True)
class Seed:
    path: Place
    results: dict[str, bytes]
    settings: dict[str, Any] = field(default_factory=dict)  # empty for the endings of another program
    fingerprints: dict[str, Any] = field(default_factory=dict)  # of what some of the settings name
    conditions: dict[str, Any] = field(default_factory=dict)  # what else shaped the results, by its name in words


UnlikeKeys = Callable[[dict[str, Any], dict[str, Any], Sequence[Seed]], list[str]]


def differing_keys(first: dict[str, Any], second: dict[str, Any], seeds: Sequence[Seed] = ()) -> list[str]:
    """Lists the settings that differ and that some model could read."""
    keys = (key for key in first | second if not may_change_on_resume(key))
    return [key for key in keys if _plain(first.get(key)) != _plain(second.get(key))]


def check_seeds(paths: Sequence[Place], unlike_keys: UnlikeKeys = differing_keys) -> None:
    """Refuses finished runs or evaluations that are copies, or that differ in more than their seed."""
    for one, other in combinations(map(_read_seed, paths if len(paths) > 1 else ()), 2):
        if unlike := _differences(one, other, unlike_keys):
            raise UserError(
                f"{one.path} and {other.path} differ in {', '.join(unlike)}, so they are not seeds of one system. "
                "Keep them in separate folders, or name each as a system of its own."
            )
        if _is_copy(one, other):
            raise UserError(
                f"{one.path} and {other.path} have the same seed or the very same results, so one run would count as "
                "two seeds. Remove one of them."
            )


def results_in(folder: Place) -> dict[str, bytes]:
    """Returns the files of an evaluation that only the same model, decoded the same way, writes twice."""
    files = (folder / name for name in (PREDICTIONS, ENDINGS, LIKELIHOODS))
    return {file.name: storage.read_bytes(file) for file in files if storage.exists(file)}


def _read_seed(path: Place) -> Seed:
    run = RunFolder(path)
    if not path.is_dir():
        return Seed(path, {PREDICTIONS: storage.read_bytes(path)})
    if is_run(path):
        return Seed(path, results_in(run.test), *_training_of(run))
    used, results = read_conditions(path).settings, results_in(path)
    decode = {f"decode.{name}": value for name, value in used.decode.items()}
    conditions: dict[str, Any] = {"--events": used.events, "--dtype": used.dtype, "--precision": used.precision}
    if used.served:  # its seed draws the shots
        asked = used.served.model_dump()
        conditions |= {f"the served {name}": asked.get(name) for name in ("model", "prompt", "max_new_tokens")}
        return Seed(path, results, conditions=conditions | {"--shots": len(asked.get("shots", ()))})
    if not used.model:
        return Seed(path, results, conditions=conditions)
    model = storage.locate(used.model)
    if storage.exists((run := RunFolder(model.parent)).record) and model == run.model:
        settings, fingerprints, earlier = _training_of(run)
        return Seed(path, results, settings | decode, fingerprints, earlier | conditions)
    if storage.exists(file := model / "model.json"):
        saved = checked(storage.read_json(file), _SavedModel, f"{file} does not describe a model")
        recipe = {"model.family": saved.family} | (saved.training or _Training()).settings
        return Seed(path, results, recipe | decode, {}, conditions | {"token layout": saved.release_tokens})
    raise UserError(
        f"{path} holds the scores of {used.model}, which is not found from here. Without it, nothing shows that these "
        "are seeds of one system. Work from the folder where they were evaluated, or name each as a system of its own."
    )


def _training_of(run: RunFolder) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Returns a run's settings, fingerprints and further conditions."""
    stored = storage.read_versioned_json(run.record, FORMAT_VERSION)
    record = checked(stored, _Record, f"{run.record} is not the record of a run")
    settings = run.read_record()["settings"] if record.settings else {}
    earlier = [(each["steps"], each["settings"]) for each in earlier_runs(run.joint)]
    return settings, record.data, {"the runs that they extend": earlier}


def _differences(one: Seed, other: Seed, unlike_keys: UnlikeKeys) -> list[str]:
    hashed = one.fingerprints.keys() & other.fingerprints.keys()
    found = [f"the contents of {key}" for key in sorted(hashed) if one.fingerprints[key] != other.fingerprints[key]]
    conditions = {**one.conditions, **other.conditions}
    found += [name for name in conditions if one.conditions.get(name) != other.conditions.get(name)]
    settled = {"seed", *hashed, *(_CAPS if "data.stories" in hashed else ())}
    first, second = ({k: v for k, v in seed.settings.items() if k not in settled} for seed in (one, other))
    if first == second:
        return found
    if not (one.settings and other.settings):
        return ["whether their training is recorded"]
    if first.get("model.family", "ceg") != second.get("model.family", "ceg"):
        return ["model.family"]

    return found + unlike_keys(first, second, (one, other))


def _plain(value: Any) -> Any:
    return os.path.normpath(value) if isinstance(value, str) else value


def _is_copy(one: Seed, other: Seed) -> bool:
    """Two seeds may write the same endings for a few stories, but their likelihoods differ."""
    if "seed" in one.settings and "seed" in other.settings:
        return one.settings["seed"] == other.settings["seed"] or (
            LIKELIHOODS in one.results and one.results == other.results
        )
    return one.results == other.results
