"""The lines of a user's text file. Every reader of text starts here, so all refuse the same things in the same way."""

import re
from collections.abc import Callable, Iterator
from typing import IO

from ceg_jax.data import limits
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

_LINE_BREAK = re.compile(r"[\r\n]")


def read_lines(path: Place) -> Iterator[str]:
    """Yields each line with its line end, never holding more than one."""
    require_file(path)
    yield from lines_of(path, lambda: path.open(encoding="utf-8-sig", newline=""))


def lines_of(path: Place, opened: Callable[[], IO[str]]) -> Iterator[str]:
    try:
        with opened() as file:
            for number, line in enumerate(iter(lambda: file.readline(limits.MAX_LINE_CHARACTERS + 1), ""), start=1):
                if "\0" in line:  # UTF-16 and binary files can be valid UTF-8
                    raise _not_utf8(path)
                if len(line) > limits.MAX_LINE_CHARACTERS:
                    raise UserError(
                        f"{path}, row {number}: the line is over the limit of {limits.MAX_LINE_CHARACTERS:,} "
                        "characters. Give each story or record a line of its own."
                    )
                # Files that were joined end to end have a byte-order mark at each seam.
                yield line.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise _not_utf8(path) from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from error


def filled_lines(path: Place) -> Iterator[tuple[str, str]]:
    """Yields each line that is not blank, stripped, with its origin."""
    for number, line in enumerate(read_lines(path), start=1):
        if text := line.strip():
            yield text, f"{path}, row {number}"


def require_file(path: Place, limit: int = 0) -> None:
    try:
        size = path.stat().st_size
    except FileNotFoundError as error:
        raise UserError(f"{path}: no such file.") from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from error
    if path.is_dir():
        raise UserError(f"{path} is a folder, and a file is needed.")
    if not path.is_file():
        # Readers look at the first lines to tell the format, and a pipe would lose those.
        raise UserError(f"{path} is a pipe or a device. Save its content to a file first.")
    if size > (limit := limit or limits.MAX_FILE_BYTES):
        raise UserError(f"{path} has {size:,} bytes, and the limit is {limit:,}.")


def tidy(text: str) -> str:
    """Strips the ends, and reads a no-break space, or a line break with the space around it, as one space.

    Other inner spacing stays, because the paper's metrics count it as tokens.
    """
    text = text.replace("\xa0", " ")
    if "\n" in text or "\r" in text:
        return " ".join(filter(None, map(str.strip, _LINE_BREAK.split(text))))
    return text.strip()


def _not_utf8(path: Place) -> UserError:
    return UserError(
        f'{path} is not UTF-8 text. Save it again as UTF-8: in a spreadsheet choose "CSV UTF-8", '
        "and in an editor set the encoding to UTF-8."
    )
