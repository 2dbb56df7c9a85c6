"""An --output folder of results: one command writes it at a time, and no earlier result is lost."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from ceg_jax import storage
from ceg_jax.data.endings import GENERATION
from ceg_jax.data.fingerprints import fingerprint, story_fingerprint
from ceg_jax.data.likelihoods import LIKELIHOODS
from ceg_jax.data.records import Story
from ceg_jax.devices import hosts
from ceg_jax.evaluation.results import METRICS, PREDICTIONS
from ceg_jax.family.base import Family
from ceg_jax.family.saved import weights_fingerprint
from ceg_jax.settings import GIVEN_CHOICES, DecodeOptions
from ceg_jax.storage import Place, locks

log = logging.getLogger(__name__)

# In the order of writing: a record means that its endings are there.
FILES = (PREDICTIONS, LIKELIHOODS, GENERATION, METRICS)
_SETTING = rf"(?:{'|'.join(option.name for option in dataclasses.fields(DecodeOptions))})_[-+.\de]+"
_ALSO_FOLDER = re.compile(rf"{_SETTING}(?:-{_SETTING})*")


def draft_name(
    model: Place,
    spec: Family,
    stories: Sequence[Story],
    decodings: Mapping[str, DecodeOptions],
    events: str,
    *more: object,
) -> str:
    """Names the draft for all that shapes the endings, so that only the same work continues it."""
    decoding = {name: dataclasses.replace(decodings[name], batch_size=0) for name in decodings}
    weights = hosts.on_lead(lambda: weights_fingerprint(model))
    shaping = [weights, repr((spec.describe(), spec.tokenizer.checksum, spec.compute, decoding, events, more))]
    if events in GIVEN_CHOICES:
        shaping.append(fingerprint((story.events, story.relations) for story in stories))
    return storage.DRAFT + fingerprint([*shaping, *map(story_fingerprint, stories)])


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


def subfolder(folder: Place, name: str) -> Place:
    """Returns the folder of one decoding's results. The main one has no name."""
    return folder / name if name else folder


def lock(folder: Place) -> AbstractContextManager[None]:
    return locks.lock(folder, f"Another command is writing {folder}. Wait for it, or choose another --output.")


def finish(draft: Place, decodings: Iterable[str]) -> None:
    """Moves a draft's results into the folder around it."""
    for name in decodings:
        put_results(subfolder(draft.parent, name), _results_in(subfolder(draft, name)))
    storage.remove(draft)


def put_results(folder: Place, files: Mapping[str, bytes]) -> None:
    """Earlier results that differ from these are kept in a subfolder, with those that --also put beside them."""
    present, earlier = storage.names(folder), _results_in(folder)
    if any(content != files.get(name) for name, content in earlier.items()):
        aside = folder / next(name for n in itertools.count(1) if (name := f"replaced-{n}") not in present)
        for name in [*filter(_ALSO_FOLDER.fullmatch, present), ""]:
            _move_results(subfolder(folder, name), subfolder(aside, name))
        log.warning("%s held other results. They are kept in %s.", folder, aside)
    for name in FILES:
        if name in files:
            storage.write_bytes(folder / name, files[name])


def _move_results(folder: Place, aside: Place) -> None:
    """All are copied before the first is removed."""
    results = _results_in(folder)
    for name, content in results.items():
        storage.write_bytes(aside / name, content)
    for name in reversed(FILES):
        if name in results:
            storage.remove(folder / name)
    if results and not storage.names(folder):
        storage.remove(folder)


def _results_in(folder: Place) -> dict[str, bytes]:
    return {name: storage.read_bytes(folder / name) for name in storage.names(folder) if name in FILES}
