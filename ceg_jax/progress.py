"""Progress with time remaining: a bar on a terminal, and plain log lines anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import jax
from tqdm import tqdm

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 30
BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt}{unit} [{elapsed}{postfix}]"  # tqdm's own estimate would count compilation


class _Pace:
    """The time that a unit takes, over the stretches in which nothing was compiled."""

    def __init__(self) -> None:
        self._since, self._seconds, self._units, self._compiled = time.monotonic(), 0.0, 0, False

    def hear(self, event: str, duration_secs: float, **_: str | int) -> None:
        self._compiled |= event.endswith("backend_compile_duration")

    def add(self, units: int) -> None:
        now = time.monotonic()
        if not self._compiled:
            self._seconds, self._units = self._seconds + now - self._since, self._units + units
        self._since, self._compiled = now, False

    def time_left(self, units: int) -> str:
        return f"{tqdm.format_interval(self._seconds / self._units * units)} left" if self._units and units else ""


@contextmanager
def progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields advance(count, note="")."""
    pace, last_line, bar = _Pace(), time.monotonic(), None

    def advance(count: int, note: str = "") -> None:
        nonlocal done, last_line
        done += count
        pace.add(count)
        notes = list(filter(None, (pace.time_left(total - done), note)))
        if bar is not None:
            bar.set_postfix_str(", ".join(notes), refresh=False)
            bar.update(count)
        elif time.monotonic() - last_line >= SECONDS_BETWEEN_LINES or done == total:
            log.info("%s: %s", title, ", ".join([f"{done}/{total} {unit}", *notes]))
            last_line = time.monotonic()

    with ExitStack() as stack:
        jax.monitoring.register_event_duration_secs_listener(pace.hear)
        stack.callback(jax.monitoring.unregister_event_duration_listener, pace.hear)
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            shape = {"bar_format": BAR, "dynamic_ncols": True, "leave": None}
            bar = stack.enter_context(tqdm(desc=title, total=total, initial=done, unit=f" {unit}", **shape))
        yield advance
