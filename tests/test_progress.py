"""Time left, on a clock that the test moves."""

import io
import logging
import re
import threading
from types import SimpleNamespace

import jax
import pytest

from ceg_jax import progress


@pytest.mark.parametrize("terminal", [False, True])
def test_time_left_counts_no_compilation(terminal, monkeypatch):
    shown, clock = io.StringIO(), SimpleNamespace(now=0.0)
    shown.isatty = lambda: terminal
    logger = logging.Logger("progress", logging.INFO)
    logger.addHandler(logging.StreamHandler(shown))
    monkeypatch.setattr(progress, "log", logger)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr("tqdm.std.time", lambda: clock.now)
    monkeypatch.setattr("sys.stderr", shown)

    with progress.progress("joint", 10, "steps") as advance:
        for new_shape in (True, False, True, False):
            if new_shape:
                jax.jit(lambda x: x + 1)(1.0)
            clock.now += 900 if new_shape else 60
            advance(1)
    estimates = dict(re.findall(r"(\d+)/10 steps[^\r\n]*?([\d:]+) left", shown.getvalue()))
    assert estimates == {"2": "08:00", "3": "07:00", "4": "06:00"}


def test_a_long_silence_is_broken(monkeypatch):
    spoke, handler, logger = threading.Event(), logging.Handler(), logging.getLogger("ceg_jax")
    handler.emit = lambda record: record.getMessage() == "Still working." and spoke.set()
    monkeypatch.setattr(logger, "handlers", [handler])
    monkeypatch.setattr(progress.log, "isEnabledFor", lambda _: True)
    monkeypatch.setattr(progress, "LONGEST_SILENCE", 0.05)
    with progress.never_silent():
        assert spoke.wait(60)
