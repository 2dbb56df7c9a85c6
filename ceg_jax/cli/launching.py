"""Running one command after another, for `sweep` and `reproduce`."""

import logging
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ceg_jax.experiments.sweep import Launch

log = logging.getLogger(__name__)


def launch_all(launches: "Sequence[Launch]") -> int | None:
    """Returns the status to exit with, if a run failed or was stopped."""
    for number, launch in enumerate(launches, 1):
        log.info("Run %d of %d: %s", number, len(launches), launch.command)
        status, interrupted = call(launch.arguments)
        if status or interrupted or not launch.is_done:
            log.info("The sweep stopped at %s. Run the same command again to continue.", launch.workdir)
            return status
    return None


def call(arguments: list[str]) -> tuple[int, bool]:
    """Each command has a process of its own, and so a fresh device. Returns its status, and whether a signal came."""
    signals = []
    with subprocess.Popen([sys.executable, "-m", "ceg_jax", *arguments], stdout=subprocess.DEVNULL) as child:

        def stop(number: int, _: object) -> None:
            signals.append(number)
            if number == signal.SIGTERM:  # the terminal sends Ctrl-C to the child as well
                child.terminate()

        previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        status = child.wait()
    for number, handler in previous.items():
        signal.signal(number, handler)
    return status if status >= 0 else 128 - status, bool(signals)
