"""SIGTERM and Ctrl-C as a request to stop at the next safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_requested = threading.Event()


class Stopped(Exception):
    """Raised at a safe point, once the work so far is saved."""


def stop_requested() -> bool:
    return _requested.is_set()


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """A second Ctrl-C saves nothing more, and waits only for a checkpoint that is being written."""
    if threading.current_thread() is not threading.main_thread():  # Python gives signals to no other thread
        yield
        return

    def request(number: int, _: object) -> None:
        if number == signal.SIGINT and _requested.is_set():
            raise KeyboardInterrupt
        _requested.set()

    previous = {number: signal.signal(number, request) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        _requested.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)
