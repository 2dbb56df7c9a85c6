"""Showing users what was read of their files, so that they see a misreading which no check has."""

import logging
import re

from ceg_jax.data.records import Story

logger = logging.getLogger(__name__)

_LINE_BREAKS = re.compile(r"[\t\n\r\u2028\u2029]+")
# Control characters, the marks that reorder a line, and halves of a surrogate pair, which cannot be encoded.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def announce(what: str, first: Story) -> None:
    """Logs `Read WHAT.`, and the first story with each sentence on its own line."""
    lines = [f"{number}. {sentence}" for number, sentence in enumerate(first.context, 1)]
    lines += [f"Gold ending: {first.ending}"] if first.ending else []
    lines += [f"Events: {len(first.events)}, the first being: {first.events[0]}"] if first.events else []
    logger.info("\n  ".join(map(printable, [f"Read {what}. The first ({first.origin}):", *lines])))


def counted(count: int, one: str = "story", several: str = "stories") -> str:
    return f"{count:,} {one if count == 1 else several}"


def printable(text: str) -> str:
    """Puts text on one line and spells out its control characters, so that a terminal shows them and obeys none."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], _LINE_BREAKS.sub(" ", text))
