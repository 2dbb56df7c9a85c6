"""Files that grow, such as logs, in a folder that may be in a bucket."""

import logging
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from upath import UPath

from ceg_jax.errors import UserError
from ceg_jax.storage import Place, buckets, exists, scratch_folder
from ceg_jax.storage.claims import TakenOver

log = logging.getLogger(__name__)

SECONDS_BETWEEN_UPLOADS = 60


class Mirror:
    """A local folder for files that grow. It is `folder` itself, or scratch space that `push` copies to the bucket."""

    def __init__(self, folder: Place, continued: Iterable[str] = ()) -> None:
        """`continued` names the files that an earlier launch may have begun."""
        self._folder, self._stack = folder, ExitStack()
        self._pushed: dict[Path, tuple[int, int]] = {}
        self._due = time.monotonic() + SECONDS_BETWEEN_UPLOADS
        if isinstance(folder, UPath):
            self.local = self._stack.enter_context(scratch_folder())
            for name in continued:
                if exists(folder / name):
                    buckets.download(folder / name, self.local / name)
        else:
            self.local = folder
            folder.mkdir(parents=True, exist_ok=True)

    def push(self) -> None:
        if not isinstance(self._folder, UPath):
            return
        start = time.monotonic()
        for path in filter(Path.is_file, self.local.rglob("*")):
            version = (path.stat().st_size, path.stat().st_mtime_ns)
            if self._pushed.get(path) != version:
                buckets.put(self._folder / path.relative_to(self.local).as_posix(), path.read_bytes())
                self._pushed[path] = version
        # A file goes up whole each time, so a large one goes less often: uploads take at most 5% of the time.
        self._due = time.monotonic() + max(SECONDS_BETWEEN_UPLOADS, 20 * (time.monotonic() - start))

    def push_if_due(self) -> None:
        """An outage here does not end the work, since a later push makes up for it."""
        if time.monotonic() < self._due:
            return
        try:
            self.push()
        except TakenOver:
            raise
        except UserError as error:
            log.warning("%s It will be tried again.", error)
            self._due = time.monotonic() + SECONDS_BETWEEN_UPLOADS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self.push()
