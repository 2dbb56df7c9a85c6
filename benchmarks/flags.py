"""What the benchmarks' command lines share."""

import argparse
import sys
from collections.abc import Callable, Collection
from typing import Any

from ceg_jax.errors import UserError


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def listed(kind: Callable[[str], Any], choices: Collection[str] | None = None) -> Callable[[str], list[Any]]:
    """An argparse type for a comma-separated list."""

    def parse(text: str) -> list[Any]:
        items = [item.strip() for item in text.split(",")]
        if choices and not set(items) <= set(choices):
            raise argparse.ArgumentTypeError(f"choose from {', '.join(choices)}")
        return list(dict.fromkeys(map(kind, items)))

    return parse


def run_command(main: Callable[[], None]) -> None:
    try:
        main()
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
