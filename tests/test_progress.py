"""Time left, on a clock that the test moves."""

import io
import logging
import re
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
