"""The package's log on standard error."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("ceg_jax")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False


@contextmanager
def showing_log() -> Iterator[None]:
    """Logs as the commands do for the length of a call, unless the caller has said where the log goes."""
    logger = logging.getLogger("ceg_jax")
    with ExitStack() as stack:
        if not (logger.level or logger.handlers or logger.isEnabledFor(logging.INFO)):
            stack.callback(setattr, logger, "propagate", logger.propagate)
            stack.callback(setattr, logger, "handlers", [])
            stack.callback(logger.setLevel, logging.NOTSET)
            log_to_stderr()
        yield
