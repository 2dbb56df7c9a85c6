"""A model's files by its hub name."""

import itertools
from pathlib import Path

from ceg_jax import storage
from ceg_jax.errors import UserError
from ceg_jax.storage import Place


def folder_with(name: str, *choices: list[str]) -> Place:
    """The user's own folder, or the hub cache's once it holds one of these sets of files."""
    if (folder := storage.locate(name)).is_dir():
        return folder
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists():
        raise UserError(f"{name}: no such folder. A model is a folder or a hub name.")

    import huggingface_hub

    # Files are asked for by name, since a mirror may serve no listing. The hub is asked only for what the cache lacks.
    failures = []
    for offline, files in itertools.product((True, False), choices):
        try:
            paths = [huggingface_hub.hf_hub_download(name, file, local_files_only=offline) for file in files]
            return Path(paths[-1]).parent
        except Exception as error:  # the hub, its HTTP client and the disk each have their own kinds
            failures.append(error)
    failure = failures[len(choices)]
    raise UserError(
        f"{name} is not a folder, is not in the cache, and could not be downloaded. {choices[0][0]}: "
        f"{_cause(failure)}. Check the name and the network, or name a folder that holds the model."
    ) from failure


def _cause(error: BaseException) -> str:
    """The hub reports every failed connection in the same words, with the real error beneath."""
    if isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())}".rstrip(".: ")
