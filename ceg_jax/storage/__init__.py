"""Files on a disk or in a bucket, written so that a kill or a full disk never leaves half of one.

A bucket cannot rename, append or lock, so whatever changes a place goes through this module. So does any look that
decides whether work is done again: the clients' own `glob`, `unlink` and `is_dir` read brackets in a name as a pattern,
or an outage as absence.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from upath import UPath

from ceg_jax.errors import UserError
from ceg_jax.storage import buckets
from ceg_jax.storage.buckets import reaching
from ceg_jax.storage.claims import require_claim

Place = Path | UPath  # the second is always in a bucket

DRAFT = ".draft-"  # starts the name of what is still being written
UNFINISHED = ".unfinished"  # lists a bucket folder's files while they are being written or removed
MAX_JSON_DEPTH = 64  # far below Python's limit, which whatever copies or prints the value would meet


def locate(name: str | os.PathLike[str] | UPath) -> Place:
    """Returns the place that a user named.

    A bucket is tried at once, so that a wrong key or address shows before any work.
    """
    text = os.fspath(name) if isinstance(name, os.PathLike) else str(name)
    if not re.match(r"(gs|s3):|[a-z][\w+.-]+://", text, re.IGNORECASE):
        return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises on ~nobody)
    scheme, _, rest = text.partition("://")
    if scheme.lower() not in ("gs", "s3") or not re.match(r"\w", rest):
        raise UserError(f"{text} is not a local path, gs://BUCKET/PATH or s3://BUCKET/PATH. Give a URL as a string.")
    # Other hosts and launches write here too, so no listing may be remembered.
    place = UPath(f"{scheme.lower()}://{re.sub('/+', '/', rest).rstrip('/')}", use_listings_cache=False)
    try:
        exists(place)
    except ImportError as error:
        raise UserError(f'{text} is in a bucket. Install its client with: pip install ".[buckets]"') from error
    return place


# Looking and reading


def exists(place: Place) -> bool:
    with reaching(place):
        return place.exists()


def names(folder: Place) -> list[str]:
    """Returns what lies directly in a folder, which may be missing."""
    if isinstance(folder, UPath):
        with reaching(folder), suppress(FileNotFoundError):
            return sorted(
                filter(None, (buckets.name_below(folder, key) for key in folder.fs.ls(folder.path, detail=False)))
            )
        return []
    return sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []


def is_whole(folder: Place) -> bool:
    """Tells whether `new_folder` has finished it."""
    if isinstance(folder, UPath):
        files = buckets.objects_in(folder)
        return bool(files) and UNFINISHED not in files
    return folder.exists() and not (folder / UNFINISHED).exists()  # it may be a copy of a bucket's


def is_same(one: Place, other: Place) -> bool:
    """Tells whether two names lead to one file, through any links."""
    if isinstance(one, UPath) or isinstance(other, UPath):
        return str(one) == str(other)
    return one.exists() and other.exists() and one.samefile(other)


def read_bytes(file: Place) -> bytes:
    with reaching(file):
        return file.read_bytes()


def parse_json(text: str | bytes, **options: Any) -> Any:
    """Works as `json.loads`, but deep nesting is a ValueError like any other fault."""
    with suppress(RecursionError):
        level = [value := json.loads(text, **options)]
        for _ in range(MAX_JSON_DEPTH + 1):
            groups = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]
            if not groups:
                return value
            level = [member for group in groups for member in group]
    raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} levels deep")


def read_json(file: Place, kind: type[dict] | type[list] = dict) -> Any:
    try:
        value = parse_json(read_bytes(file).decode("utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from error
    if not isinstance(value, kind):
        raise UserError(f"{file} must hold a JSON {'object, {...}' if kind is dict else 'list, [...]'}.")
    return value


def read_versioned_json(file: Place, newest: int) -> dict[str, Any]:
    """Reads the file that describes a saved model or a run, refusing a format from a later release."""
    stored = read_json(file)
    version = stored.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{file} has no format_version, so ceg-jax did not write it.")
    if version > newest:
        raise UserError(f"{file} has format version {version}, and this release reads up to {newest}. Upgrade ceg-jax.")
    return stored


@contextmanager
def on_disk(place: Place) -> Iterator[Path]:
    """Yields a file or folder for a library that reads only local ones."""
    if not isinstance(place, UPath):
        yield place
        return
    with scratch_folder() as scratch:
        for name in buckets.objects_in(place) or [""]:
            buckets.download(buckets.join(place, name), scratch / place.name / name)
        yield scratch / place.name


# Writing


@contextmanager
def replacing(file: Place) -> Iterator[Path]:
    """Yields a local path to write, which takes the place of `file` once it is complete."""
    with _draft_of(file) as draft:
        yield draft
        publish(draft, file)


@contextmanager
def replacing_file(file: Place, encoding: str = "utf-8") -> Iterator[TextIO]:
    with replacing(file) as draft, draft.open("w", encoding=encoding, newline="") as text:
        yield text


def write_bytes(file: Place, content: bytes) -> None:
    with replacing(file) as draft:
        draft.write_bytes(content)


def write_json(file: Place, value: Any) -> None:
    write_bytes(file, json_bytes(value))


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def publish(draft: Path, file: Place) -> None:
    """Puts a finished local file in its place, in one step."""
    if isinstance(file, UPath):
        with buckets.changing(file):
            file.fs.put_file(str(draft), file.path)
            if file.fs.size(file.path) != draft.stat().st_size:
                file.fs.rm_file(file.path)
                raise UserError(f"{file}: the bucket did not store all of it.")
        draft.unlink()
    else:
        _flush(draft)
        require_claim(file)
        draft.replace(file)


@contextmanager
def new_folder(folder: Place) -> Iterator[Path]:
    """Yields a local folder to fill, which is whole at `folder` once it is complete. Never overwrites."""
    require_vacant(folder)
    folder = folder.resolve()
    with _draft_of(folder) as draft:
        draft.mkdir()
        yield draft
        files = [path for path in draft.rglob("*") if path.is_file()]
        if isinstance(folder, UPath):
            require_vacant(folder)
            remove(folder)  # what a killed attempt left
            with _marked_unfinished(folder, [path.relative_to(draft).as_posix() for path in files]):
                for path in files:
                    publish(path, folder / path.relative_to(draft).as_posix())
        else:
            for path in files:
                _flush(path)
            require_claim(folder)
            draft.replace(folder)


def require_vacant(place: Place) -> None:
    if isinstance(place, UPath):
        files = set(buckets.objects_in(place))
        taken = bool(files - {UNFINISHED, *read_json(place / UNFINISHED, list)} if UNFINISHED in files else files)
    else:
        taken = place.exists() and (not place.is_dir() or any(place.iterdir()))
    if taken:
        raise UserError(f"{place} already exists. Choose another output, or remove it first.")


def rename(place: Place, name: str) -> None:
    """Gives a file or folder another name in its own folder, replacing what had that name."""
    target = place.with_name(name)
    remove(target)
    if isinstance(place, UPath) and isinstance(target, UPath):
        for file in buckets.objects_in(place):
            with buckets.changing(target):
                place.fs.cp_file(buckets.join(place, file).path, buckets.join(target, file).path)
        remove(place)
    else:
        place.rename(str(target))


def remove(place: Place) -> None:
    """Removes a file or a folder, which may be missing."""
    if not isinstance(place, UPath):
        require_claim(place)
        if place.is_dir() and not place.is_symlink():
            shutil.rmtree(place, ignore_errors=True)
        else:
            place.unlink(missing_ok=True)
    elif (files := buckets.objects_in(place)) == [""]:
        buckets.delete(place)
    elif files:
        with _marked_unfinished(place, files):
            for name in set(files) - {UNFINISHED}:
                buckets.delete(place / name)


@contextmanager
def _draft_of(place: Place) -> Iterator[Path]:
    if isinstance(place, UPath):
        with scratch_folder() as scratch:
            yield scratch / f"{DRAFT}{place.name}"
        return
    draft = place.parent / f"{DRAFT}{place.name}"
    place.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
        yield draft
    finally:
        remove(draft)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ceg-") as folder:
        yield Path(folder)


def _flush(file: Path) -> None:
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())


@contextmanager
def _marked_unfinished(folder: UPath, files: list[str]) -> Iterator[None]:
    buckets.put(folder / UNFINISHED, json_bytes(files))
    yield
    buckets.delete(folder / UNFINISHED)
