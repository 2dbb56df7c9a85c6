"""An --output folder of results: one command writes it at a time, and no earlier result is lost."""

import itertools
import logging
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from ceg_jax import locks, storage
from ceg_jax.data.likelihoods import LIKELIHOODS
from ceg_jax.evaluation.results import METRICS, PREDICTIONS
from ceg_jax.storage import Place

log = logging.getLogger(__name__)

FILES = (PREDICTIONS, LIKELIHOODS, METRICS)  # in the order of writing: scores mean that their endings are there


def default_folder(draft: str | None = None) -> Path:
    """The folder in runs/ that holds this draft, or else a new one."""
    if draft and (begun := min(Path("runs").glob(f"evaluation-*/{draft}"), default=None)):
        return begun.parent
    Path("runs").mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        with suppress(FileExistsError):
            (folder := Path(f"runs/evaluation-{next(numbers)}")).mkdir()
            return folder


def subfolder(folder: Place, way: str) -> Place:
    """Of a way of decoding. The main one has no name."""
    return folder / way if way else folder


def lock(folder: Place) -> AbstractContextManager[None]:
    return locks.lock(folder, f"Another command is writing {folder}. Wait for it, or choose another --output.")


def finish(draft: Place, ways: Iterable[str]) -> None:
    """Moves a draft's results into the folder around it."""
    for way in ways:
        put_results(subfolder(draft.parent, way), _results_in(subfolder(draft, way)))
    storage.remove(draft)


def put_results(folder: Place, files: Mapping[str, bytes]) -> None:
    """Earlier results that differ from these are kept in a subfolder."""
    present, earlier = storage.names(folder), _results_in(folder)
    if any(content != files.get(name) for name, content in earlier.items()):
        aside = folder / next(name for n in itertools.count(1) if (name := f"replaced-{n}") not in present)
        for name, content in earlier.items():
            storage.write_bytes(aside / name, content)
        log.warning("%s held other results. They are kept in %s.", folder, aside)
        storage.remove(folder / METRICS)
        storage.remove(folder / LIKELIHOODS)
    for name in FILES:
        if name in files:
            storage.write_bytes(folder / name, files[name])


def _results_in(folder: Place) -> dict[str, bytes]:
    return {name: storage.read_bytes(folder / name) for name in storage.names(folder) if name in FILES}
