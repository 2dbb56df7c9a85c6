"""Files of one JSON line a story, which a killed run continues."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from ceg_jax import storage
from ceg_jax.data.records import Story
from ceg_jax.devices import hosts
from ceg_jax.errors import UserError
from ceg_jax.storage import Place
from ceg_jax.storage.mirror import Mirror

log = logging.getLogger(__name__)


def is_done(file: Place, stories: Sequence[Story]) -> bool:
    """Tells whether the file has a line for every story. One that was cut short becomes a partial file again."""
    if not storage.exists(file):
        return False
    with storage.on_disk(file) as path:
        lines = len(_line_ends(path, stories, file))
    if lines < len(stories):
        log.warning("%s was cut short at %d of %d stories. The rest are written again.", file, lines, len(stories))
        storage.rename(file, _partial_name(file))
    return lines == len(stories)


def write_lines(
    files: Sequence[Place],
    stories: Sequence[Story],
    batch_size: int,
    lines_of: Callable[[Sequence[Story]], Iterable[Sequence[str]]],
) -> None:
    """`lines_of` gives, for each story that is not done yet, its line in each file. A file appears once it is whole."""
    waiting = hosts.on_lead(lambda: [n for n, file in enumerate(files) if not is_done(file, stories)])
    if not waiting:
        return
    with ExitStack() as stack:
        partials: dict[int, _Partial] = {}  # on the lead host alone

        def begin() -> int:
            partials.update({n: _Partial(files[n], stories, stack) for n in waiting})
            # Whole batches, so that every story has the same neighbours as in an unbroken run and rounds the same way.
            done = min(len(partial.line_ends) for partial in partials.values()) // batch_size * batch_size
            for partial in partials.values():
                partial.cut(done)
            if done:
                log.info("Continuing %s after %d stories.", files[waiting[0]].name, done)
            return done

        def finish() -> None:
            for partial in partials.values():
                partial.finish()

        for lines in lines_of(stories[hosts.on_lead(begin) :]):
            for n, partial in partials.items():
                partial.add(lines[n])
        hosts.on_lead(finish)


class _Partial:
    def __init__(self, file: Place, stories: Sequence[Story], stack: ExitStack) -> None:
        self._file, self._stored = file, file.with_name(_partial_name(file))
        self._mirror = stack.enter_context(Mirror(file.parent, [self._stored.name]))
        self._path = self._mirror.local / self._stored.name
        self._opened = stack.enter_context(self._path.open("ab"))
        self.line_ends = _line_ends(self._path, stories, self._stored)

    def cut(self, lines: int) -> None:
        self._opened.truncate(self.line_ends[lines - 1] if lines else 0)

    def add(self, line: str) -> None:
        self._opened.write(f"{line}\n".encode())
        self._opened.flush()
        self._mirror.push_if_due()

    def finish(self) -> None:
        self._opened.close()
        storage.publish(self._path, self._file)
        storage.remove(self._stored)


def _partial_name(file: Place) -> str:
    return f"{file.name}.partial"


def _line_ends(path: Path, stories: Sequence[Story], name: Place) -> list[int]:
    """Returns where each story's line ends, up to the first that a kill cut or a lost machine garbled."""
    ends: list[int] = []
    with path.open("rb") as file:
        for row, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                context = tuple(storage.parse_json(line)["story"])
            except (KeyError, TypeError, ValueError):
                break
            if len(ends) == len(stories) or context != tuple(stories[len(ends)].context):
                raise UserError(
                    f"{name}, row {row}: this is not the story that was written there, so the file has been changed. "
                    "Remove it, and the same command writes it again."
                )
            if line.endswith(b"\n"):
                ends.append(file.tell())
    return ends
