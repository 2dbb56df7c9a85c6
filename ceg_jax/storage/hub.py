"""A model's files, from a folder or by its hub name: OWNER/NAME, or OWNER/NAME@REVISION."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ceg_jax import storage
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

_HUB_NAME = re.compile(r"(?:(\w[\w.-]*)/)?\w[\w.-]*(?:@[\w.-]+)?", re.ASCII)
_USUAL_FOLDERS = {"checkpoints", "data", "datasets", "model", "models", "output", "outputs", "results", "runs"}


def is_hub_name(name: str) -> bool:
    """A mistyped path must not reach the hub, where it would disclose the name and might find a stranger's model."""
    match = _HUB_NAME.fullmatch(name)
    return bool(match and match[1] not in _USUAL_FOLDERS and not os.path.lexists(match[1] or name))


def names_saved_model(name: str) -> bool:
    """Tells whether it is the hub name of a model of ours, which always has an owner."""
    return "/" in name and is_hub_name(name)


def locate_model(name: str | os.PathLike[str] | Place) -> Place:
    """Returns a saved model's folder, or its hub name as a path. A path forgets the "./" that tells them apart."""
    place = storage.locate(name)
    if names_saved_model(place.as_posix()) and name != place.as_posix():
        raise UserError(f"{name}: no such folder.")
    return place


def folder_with(name: str, *choices: Sequence[str], lacking: str, optional: Sequence[str] = ()) -> Place:
    """Returns the user's own folder, or the hub cache's, once it holds one of these sets of files.

    `lacking` follows the name in the refusal if it has none of them.
    """
    if is_hub_name(name):
        for files in choices:  # the hub is asked only for what the cache lacks
            with suppress(FileNotFoundError, ValueError):
                return _fetch(name, files, offline=True)
        return _download(name, choices, lacking, optional)
    if not storage.exists(folder := storage.locate(name)) or folder.is_file():
        raise UserError(f"{name}: no such folder. A model is a folder or a hub name, and this reads as a path.")
    if not any(all(storage.exists(folder / file) for file in files) for files in choices):
        raise UserError(f"{name} {lacking}")
    return folder


def cached_revision(name: str) -> str | None:
    """Returns the commit that a hub name's files are read from."""
    if is_hub_name(name):
        for file in ("config.json", "model.json"):
            with suppress(FileNotFoundError, ValueError):
                return _fetch(name, [file], offline=True).name
    return None


def _download(name: str, choices: Sequence[Sequence[str]], lacking: str, optional: Sequence[str]) -> Path:
    """Files are asked for by name, since a mirror may serve no listing."""
    from huggingface_hub.errors import RemoteEntryNotFoundError, RepositoryNotFoundError

    revision, failures = cached_revision(name), []
    for files in (*([file] for file in optional), *choices):
        try:
            folder = _fetch(name, files, offline=False)
        except Exception as error:  # the hub, its HTTP client and the disk each have their own kinds
            # The hub reports every failed connection in the same words, with the real error beneath.
            cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if isinstance(cause, RepositoryNotFoundError) or status not in (403, 404):
                raise _not_downloaded(name, files, cause) from error
            if files in choices:
                failures.append((files, status, cause))
            continue
        if revision and folder.name != revision:
            raise UserError(
                f"{name} has changed on the hub since some of its files were cached. Run the command again to read "
                f"them all from the new revision, or name the old one as {name.partition('@')[0]}@{revision}."
            )
        if files in choices:
            return folder
    for files, status, cause in failures:
        if status != 404:
            raise _not_downloaded(name, files, cause)
    exists = revision or isinstance(failures[0][2], RemoteEntryNotFoundError)  # a mirror may not say what is missing
    raise UserError(f"{name} {lacking}" + ("" if exists else " Or else the hub has no such repository or revision."))


def _fetch(name: str, files: Sequence[str], *, offline: bool) -> Path:
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")
    paths = [hf_hub_download(repository, file, revision=revision or None, local_files_only=offline) for file in files]
    return Path(paths[-1]).parent


def _not_downloaded(name: str, files: Sequence[str], cause: BaseException) -> UserError:
    said = f"{type(cause).__name__}: {' '.join(str(cause).split())}".rstrip(".: ")
    return UserError(
        f"{name} is not a folder, is not in the cache, and could not be downloaded. {files[0]}: {said}. "
        "Check the name and the network, or name a folder that holds the model."
    )
