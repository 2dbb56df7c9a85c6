"""Endings to be scored: predictions.jsonl, or one ending a line."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ceg_jax import storage
from ceg_jax.data import limits
from ceg_jax.data.formats import Format, file_format, place_of
from ceg_jax.data.json_lines import read_records
from ceg_jax.data.leftovers import leftovers, refuse_leftovers
from ceg_jax.data.lines import read_lines, tidy
from ceg_jax.data.records import Prediction, Story
from ceg_jax.data.sentences import text_key
from ceg_jax.data.story_fields import checked_sentences
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

logger = logging.getLogger(__name__)

ENDINGS = "endings.txt"  # in an outside system's folder, in place of predictions.jsonl
GENERATION = "generation.json"  # the settings of `ceg generate`, beside its predictions

# Some readers take these for line ends, and UTF-8 has no surrogates.
_STAYS_ESCAPED = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def read_predictions(
    path: Place, stories: Sequence[Story], *, available: int | None = None, system: str = "", as_written: bool = False
) -> list[Prediction]:
    """Returns one prediction for each story.

    Where `stories` are the first of `available`, a file of that many is cut too.
    """
    return _reviewed(_aligned(path, stories, available, as_written), path, system, as_written)


def _aligned(path: Place, stories: Sequence[Story], available: int | None, as_written: bool) -> list[Prediction]:
    counts = {len(stories), available or len(stories)}
    format = file_format(path)
    if format in (Format.TABLE, Format.PARQUET):  # its quotes and other columns would be scored as words
        raise UserError(
            f"{path} is named as a table, or has a table's header. "
            "Save the endings as a .txt file, one a line, without quoting or a header."
        )
    if format is Format.JSON_LINES:
        found = list(_predictions(path, as_written))
        if not min(counts) < len(found) < max(counts):  # each line names its story, so none can have shifted
            _check_count(path, len(found), counts)
        return [_paired(*entry, story) for entry, story in zip(found, stories, strict=False)]
    endings = zip(stories, _plain_endings(path, counts), strict=False)
    return [Prediction(story.context, story.ending, ending) for story, ending in endings]


def read_prediction_lines(path: Place, *, system: str = "", as_written: bool = False) -> list[Prediction]:
    """Predictions that bring their own stories."""
    if file_format(path) is not Format.JSON_LINES:
        raise UserError(f"{path} is read as one ending a line, so it needs its stories. Name them with --data.")
    predictions = [prediction for prediction, _ in _predictions(path, as_written)]
    if not predictions:
        raise UserError(f"{path} holds no predictions.")
    return _reviewed(predictions, path, system, as_written)


def read_targets(
    stories: Sequence[Story], files: Sequence[Place], available: int | None, as_written: bool
) -> list[list[str]]:
    """Returns each story's gold ending, and its line in each file of further references, unless that is empty."""
    further = [
        _reviewed(_aligned(file, stories, available, as_written), file, "", as_written, may_be_empty=True)
        for file in files
    ]
    return [
        [story.ending or "", *(own.ending for own in others if own.ending.strip())]
        for story, *others in zip(stories, *further, strict=True)
    ]


def prediction_line(prediction: Prediction, **more: Any) -> str:
    """Returns one line of predictions.jsonl, without a line end."""
    always = {name: getattr(prediction, name) for name in ("story", "target", "ending", "relations", "events")}
    sometimes = {name: getattr(prediction, name) for name in ("samples", "event_scores", "kept_events", "scores")}
    sometimes |= more
    line = json.dumps(always | {name: value for name, value in sometimes.items() if value}, ensure_ascii=False)
    return _STAYS_ESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def is_vouched_for(path: Place) -> bool:
    """Tells whether a record beside these endings says that a model of ours wrote them, or that they are meant."""
    if path.name != "predictions.jsonl":
        return False
    folder = path.resolve().parent
    of_run = [folder.parent / "config.json"] if folder.name == "test" else []
    for record in (folder / "metrics.json", folder / GENERATION, *of_run):
        match storage.read_json(record) if storage.exists(record) else None:
            case {"settings": {"model": str()} | {"as_written": True}} | {"format_version": int()}:
                return True
    return False


def has_predicted_events(source: str) -> bool:
    """Tells whether --data names a file of predictions that have events."""
    path = place_of(source)
    if not storage.exists(path) or path.is_dir() or file_format(path) is not Format.JSON_LINES:
        return False
    return any(record.fields.get("events") for record in read_records(path))


def _predictions(path: Place, as_written: bool) -> Iterator[tuple[Prediction, str]]:
    is_limited = not is_vouched_for(path)
    for record in read_records(path):
        if "skipped" in record and not (as_written or record.text("ending")):
            raise UserError(
                f"{record.origin}: this story was skipped, so it has no ending. Leave it out of the data, "
                "or pass --as_written to score it as an empty ending."
            )
        for key in ("ending", "target"):
            if is_limited and key in record:
                limits.check_length(record.text(key), limits.MAX_EVENT_CHARACTERS, f"the {key}", record.origin)
        story = checked_sentences(record.texts("story"), record.origin)
        target = record.text("target") if "target" in record else None
        relations, events, samples = (
            record.texts(key) if key in record else () for key in ("relations", "events", "samples")
        )
        if events and len(events) != len(story) * len(relations):
            raise UserError(
                f"{record.origin}: found {len(events)} events, but {len(story)} sentences and {len(relations)} "
                f"relations need {len(story) * len(relations)}."
            )
        scores, kept = (record.numbers(key) if key in record else () for key in ("event_scores", "kept_events"))
        if (scores and len(scores) != len(events)) or not set(kept) <= set(range(len(scores))):
            raise UserError(f"{record.origin}: its event_scores or kept_events do not fit its {len(events)} events.")
        rest = relations, events, samples, scores, tuple(map(int, kept)), record.named_numbers("scores")
        yield Prediction(story, target, record.text("ending"), *rest), record.origin


def _reviewed(
    predictions: list[Prediction], path: Place, system: str, as_written: bool, *, may_be_empty: bool = False
) -> list[Prediction]:
    name = f"{system} ({path})" if system else str(path)
    if not (as_written or is_vouched_for(path)):
        refuse_leftovers(name, predictions)
    for warning in leftovers(name, predictions, may_be_empty=may_be_empty):
        logger.warning(warning)
    return predictions


def _plain_endings(path: Place, counts: set[int]) -> list[str]:
    endings = []
    for number, line in enumerate(read_lines(path), start=1):
        endings.append(tidy(line))
        limits.check_length(endings[-1], limits.MAX_EVENT_CHARACTERS, "the ending", f"{path}, row {number}")
    # Blank lines after a full set of endings cannot have shifted any. Anywhere else, one may be an empty ending.
    filled = sum(map(bool, endings))
    if len(endings) not in counts and filled in counts and all(endings[:filled]):
        del endings[filled:]
    _check_count(path, len(endings), counts, empty=len(endings) - filled)
    return endings


def _check_count(path: Place, found: int, counts: set[int], empty: int = 0) -> None:
    if found in counts:
        return
    wanted, available = min(counts), max(counts)
    before_limit = f" ({available:,} before --limit)" if available > wanted else ""
    empty_lines = f" Each empty line counts as an empty ending, and it has {empty:,}." if empty else ""
    raise UserError(
        f"{path} has {found:,} endings for {wanted:,} stories{before_limit}.{empty_lines} "
        "Check --data, --split and --limit."
    )


def _paired(prediction: Prediction, origin: str, story: Story) -> Prediction:
    same_context = text_key(prediction.story) == text_key(story.context)
    same_target = not (prediction.target and story.ending) or text_key([prediction.target]) == text_key([story.ending])
    if not (same_context and same_target):
        raise UserError(
            f"{origin}: its {'target' if same_context else 'story'} is not the one at {story.origin}. "
            "Check --data and --split, and that the order is the same."
        )
    return replace(prediction, story=story.context, target=story.ending)
