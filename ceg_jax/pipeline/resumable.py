"""A file of one line a story, which a killed run continues."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path

from ceg_jax import sharding


def write_lines(path: Path, batch_size: int, lines_from: Callable[[int], Iterable[str]]) -> None:
    """Writes `lines_from(done)` after the lines that are already done. `path` appears only when it is whole."""
    if sharding.on_lead(path.exists):
        return
    partial = path.with_name(f"{path.name}.partial")
    done = sharding.on_lead(lambda: _cut_to_whole_batches(partial, batch_size))
    with partial.open("a", encoding="utf-8", newline="", buffering=1) if sharding.is_lead() else nullcontext() as file:
        for line in lines_from(done):
            if file:
                file.write(line + "\n")
    sharding.on_lead(lambda: str(partial.replace(path)))


def _cut_to_whole_batches(path: Path, batch_size: int) -> int:
    """So that every story is decoded beside the same neighbours as in an unbroken run, and rounds the same way."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        lines = size = read = 0
        for number, line in enumerate(file, 1):
            read += len(line)
            if number % batch_size == 0 and line.endswith(b"\n"):
                lines, size = number, read
        file.truncate(size)
    return lines
