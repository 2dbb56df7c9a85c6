"""What a folder of labelled stories says beyond its lines: the usual order of relations, and its count of stories."""

from collections.abc import Mapping

from ceg_jax import storage
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

FORMAT_VERSION = 1
NAME = "label_counts.json"


# GLUCOSE's dimensions 1 to 10, which is the order of the events in the release's files.
PAPER_NAMES = tuple(
    f"{role}_{kind}"
    for role in ("cause", "effect")
    for kind in ("event", "emotion", "location", "possession", "attribute")
)


def write_counts(folder: Place, stories_by_file: Mapping[str, int]) -> None:
    storage.write_json(folder / NAME, {"format_version": FORMAT_VERSION, **stories_by_file})


def was_labelled_by_a_run(source: Place) -> bool:
    """`source` is a folder of labels, or one file in it."""
    return any(storage.exists(folder / NAME) for folder in (source, source.parent))


def require_all(file: Place, found: int) -> None:
    """A file that was cut at a line's end looks whole by itself."""
    if not storage.exists(counts := file.with_name(NAME)):
        return
    expected = storage.read_versioned_json(counts, FORMAT_VERSION).get(file.name)
    if isinstance(expected, int) and found < expected:
        raise UserError(
            f"{file} was cut short: it has {found:,} of the {expected:,} stories that were labelled. Copy it again, "
            f"or run its run's command again. If it was shortened on purpose, remove {counts}."
        )
