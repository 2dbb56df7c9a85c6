"""A bucket's objects, one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from upath import UPath

from ceg_jax.errors import UserError
from ceg_jax.storage.claims import require_claim

_CLIENT_PACKAGES = ("aiobotocore", "aiohttp", "botocore", "gcsfs", "google", "s3fs")


@contextmanager
def reaching(place: Path | UPath | str) -> Iterator[None]:
    """Reports a bucket client's failure, which has many types and names no place, as the user's to put right."""
    try:
        yield
    except Exception as error:
        from_client = type(error).__module__.partition(".")[0] in _CLIENT_PACKAGES
        if not (from_client or (isinstance(place, UPath) and isinstance(error, OSError))):
            raise
        cause = "no such file or bucket" if isinstance(error, FileNotFoundError) else str(error).strip().rstrip(".")
        raise UserError(f"{place}: {cause or type(error).__name__}.") from error


def objects_in(place: UPath) -> list[str]:
    """The names of all the objects under a folder. An object's own place gives one empty name."""
    with reaching(place), suppress(FileNotFoundError):
        return [name_below(place, key) for key in place.fs.find(place.path) if not key.endswith("/")]
    return []


def name_below(folder: UPath, key: str) -> str:
    return key.strip("/").removeprefix(folder.path.strip("/")).strip("/")


def join(place: UPath, name: str) -> UPath:
    return place / name if name else place


def download(file: UPath, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with reaching(file):
        file.fs.get_file(file.path, str(path))


def put(file: UPath, content: bytes) -> None:
    with changing(file):
        file.fs.pipe_file(file.path, content)


def delete(file: UPath) -> None:
    with changing(file), suppress(FileNotFoundError):
        file.fs.rm_file(file.path)


@contextmanager
def changing(file: UPath) -> Iterator[None]:
    with reaching(file):
        require_claim(file)
        yield
