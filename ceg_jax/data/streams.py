"""The lines of a file that is too large to hold, and may be gzipped."""

import gzip
import io
import zlib
from collections.abc import Iterator
from typing import Any

from ceg_jax.data.limits import MAX_STREAM_BYTES
from ceg_jax.data.lines import lines_of, require_file
from ceg_jax.errors import UserError
from ceg_jax.progress import progress
from ceg_jax.storage import Place

LINES_BETWEEN_UPDATES = 20_000


def streamed_lines(path: Place, errors: str = "strict") -> Iterator[tuple[int, str]]:
    """Yields the number and the text of each line that is not blank, without its line end."""
    require_file(path, MAX_STREAM_BYTES)
    with path.open("rb") as raw, progress(path.name, path.stat().st_size // 10**6, "MB") as advance:
        source: Any = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
        lines, done = lines_of(path, lambda: io.TextIOWrapper(source, "utf-8-sig", errors, newline="")), 0
        size = 0
        try:
            for number, line in enumerate(lines, 1):
                if (size := size + len(line.encode(errors=errors))) > MAX_STREAM_BYTES:
                    raise UserError(f"{path} unpacks to more than the limit of {MAX_STREAM_BYTES:,} bytes.")
                if number % LINES_BETWEEN_UPDATES == 0 and (more := raw.tell() // 10**6 - done):
                    advance(more)
                    done += more
                if not line.isspace():
                    yield number, line.rstrip("\r\n")
        except (EOFError, zlib.error) as error:
            raise UserError(f"{path} is cut short or damaged: {error}.") from error
