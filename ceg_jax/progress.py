"""Progress with time remaining: a bar on a terminal, and plain log lines anywhere else."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import jax
from tqdm import tqdm

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 15
LONGEST_SILENCE = 25  # seconds
BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt}{unit} [{elapsed}{postfix}]"  # tqdm's own estimate would count compilation


_bars: list[tqdm] = []  # those on the terminal now


@contextmanager
def never_silent() -> Iterator[None]:
    """Shows that the program is alive while it compiles, loads or saves, none of which can report its progress."""
    logger, ended = logging.getLogger(__package__), threading.Event()
    heard_at = time.monotonic()

    def hear(_: logging.LogRecord) -> bool:
        nonlocal heard_at
        heard_at = time.monotonic()
        return True

    def watch() -> None:
        while not ended.wait(LONGEST_SILENCE / 25):
            if bars := _bars[-1:]:
                bars[0].refresh()  # its clock moves
            elif time.monotonic() - heard_at >= LONGEST_SILENCE:
                log.info("Still working.")

    with ExitStack() as stack:
        for handler in logger.handlers:
            handler.addFilter(hear)
            stack.callback(handler.removeFilter, hear)
        threading.Thread(target=watch, daemon=True).start()
        stack.callback(ended.set)
        yield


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
            _bars.append(bar)
            stack.callback(_bars.pop)
        yield advance
