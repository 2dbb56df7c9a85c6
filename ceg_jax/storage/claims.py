"""Claims on folders whose lock can be lost, which are checked before each write."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from upath import UPath

from ceg_jax.errors import UserError

_claims: dict[Path | UPath, Callable[[], bool]] = {}


class TakenOver(UserError):
    """A later launch has locked the folder that this one was writing."""


@contextmanager
def claiming(folder: Path | UPath, is_held: Callable[[], bool]) -> Iterator[None]:
    """Guards a lock that can be lost: nothing in the folder is changed once `is_held` is false."""
    spellings = dict.fromkeys((folder, folder.resolve()), is_held)
    _claims.update(spellings)
    try:
        yield
    finally:
        for spelling in spellings:
            del _claims[spelling]


def require_claim(place: Path | UPath) -> None:
    for folder in _claims.keys() & place.parents:
        if not _claims[folder]():
            raise TakenOver(f"A later launch has taken over {folder}, so this one stops.")
