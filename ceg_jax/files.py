"""Writing files so that a kill or a full disk never leaves half of one."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ceg_jax.errors import UserError


@contextmanager
def replacing_file(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    """Yields a text file that takes the place of `path` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("w", encoding=encoding, newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder that appears at `path` once it is complete. Never overwrites."""
    require_vacant(path)
    path = path.resolve()
    draft = path.with_name(f".{path.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def require_vacant(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another output, or remove it first.")


def write_json(path: Path, value: Any) -> None:
    with replacing_file(path) as file:
        file.write(json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error


def read_versioned_json(path: Path, newest: int) -> dict[str, Any]:
    """Reads the file that describes a saved model or a run, refusing a format from a later release."""
    stored = read_json(path)
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so ceg-jax did not write it.")
    if version > newest:
        raise UserError(f"{path} has format version {version}, and this release reads up to {newest}. Upgrade ceg-jax.")
    return stored
