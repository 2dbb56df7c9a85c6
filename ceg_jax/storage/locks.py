"""One writer for a folder. A dead process never keeps the next one out."""

import errno
import logging
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
from upath import UPath

from ceg_jax import storage
from ceg_jax.errors import UserError
from ceg_jax.storage import Place
from ceg_jax.storage.claims import claiming

log = logging.getLogger(__name__)

LOCK = ".lock"
LEASE = ".lease"
LEASE_SECONDS = 60.0  # for which a writer may be silent before it counts as dead

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre without its option, or NFS without its daemon


@contextmanager
def lock(folder: Place, refusal: str) -> Iterator[None]:
    """On a disk, a second writer is refused. In a bucket it takes over, and the first stops before its next write."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_token(folder) if isinstance(folder, UPath) else _disk_lock(folder))
        except filelock.Timeout:
            raise UserError(refusal) from None
        yield


def _disk_lock(folder: Path) -> AbstractContextManager[object]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # filelock's own fallback is a marker that only the dead writer's host would ever remove.
        return filelock.FileLock(folder / LOCK, fallback_to_soft=False).acquire(timeout=0)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    return _lease(folder)


@contextmanager
def _lease(folder: Path) -> Iterator[None]:
    """A file that its holder keeps touching. A holder that was only suspended finds it lost before its next write."""
    renewal = LEASE_SECONDS / 6
    lease = filelock.SoftFileLease(folder / LEASE, lease_duration=LEASE_SECONDS, heartbeat_interval=renewal)
    if owner := lease.owner:
        log.info("%s is locked from %s. Waiting a minute to see if that writer is alive.", folder, owner.hostname)
    with lease.acquire(timeout=LEASE_SECONDS + renewal, poll_interval=renewal / 10):
        token = lease.token
        with claiming(folder, lambda: getattr(lease.owner, "token", None) == token):
            yield


@contextmanager
def _token(folder: UPath) -> Iterator[None]:
    """A bucket cannot tell whether a writer is alive, so the folder belongs to the last one that asked for it."""
    file, token = folder / LOCK, uuid.uuid4().hex.encode()
    storage.write_bytes(file, token)
    with claiming(folder, lambda: file.exists() and file.read_bytes() == token):
        try:
            yield
        finally:
            with suppress(UserError):  # taken over or out of reach; a token left behind holds nobody up
                storage.remove(file)
