"""Progress with time remaining: a bar on a terminal, and plain log lines anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields advance(count, note="")."""
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        with tqdm(desc=title, total=total, initial=done, unit=f" {unit}", dynamic_ncols=True, leave=None) as bar:

            def draw(count: int, note: str = "") -> None:
                bar.set_postfix_str(note, refresh=False)
                bar.update(count)

            yield draw
        return

    start = last_line = time.monotonic()
    done_before = done

    def write(count: int, note: str = "") -> None:
        nonlocal done, last_line
        done, now = done + count, time.monotonic()
        if now - last_line >= SECONDS_BETWEEN_LINES or done == total:
            left = tqdm.format_interval((now - start) / (done - done_before) * (total - done))
            log.info("%s: %d/%d %s, %s left%s", title, done, total, unit, left, note and f", {note}")
            last_line = now

    yield write
