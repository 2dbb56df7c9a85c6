"""Endings to be scored: predictions.jsonl, or one ending a line."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ceg_jax.data import limits
from ceg_jax.data.formats import Format, file_format
from ceg_jax.data.json_lines import read_records
from ceg_jax.data.leftovers import leftovers
from ceg_jax.data.lines import read_lines, tidy
from ceg_jax.data.records import Prediction, Story
from ceg_jax.data.sentences import text_key
from ceg_jax.data.story_fields import checked_sentences
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

logger = logging.getLogger(__name__)


def read_predictions(
    path: Place, stories: Sequence[Story], *, available: int | None = None, system: str = ""
) -> list[Prediction]:
    """One prediction for each story. Where `stories` are the first of `available`, a file of that many is cut too."""
    return _reviewed(_aligned(path, stories, available), path, system)


def _aligned(path: Place, stories: Sequence[Story], available: int | None) -> list[Prediction]:
    counts = {len(stories), available or len(stories)}
    format = file_format(path)
    if format in (Format.TABLE, Format.PARQUET):  # its quotes and other columns would be scored as words
        raise UserError(
            f"{path} is named as a table, or has a table's header. "
            "Save the endings as a .txt file, one a line, without quoting or a header."
        )
    if format is Format.JSON_LINES:
        found = list(_predictions(path))
        if not min(counts) < len(found) < max(counts):  # each line names its story, so none can have shifted
            _check_count(path, len(found), counts)
        return [_paired(*entry, story) for entry, story in zip(found, stories, strict=False)]
    endings = zip(stories, _plain_endings(path, counts), strict=False)
    return [Prediction(story.context, story.ending, ending) for story, ending in endings]


def read_prediction_lines(path: Place, *, system: str = "") -> list[Prediction]:
    """Predictions that bring their own stories."""
    if file_format(path) is not Format.JSON_LINES:
        raise UserError(f"{path} is read as one ending a line, so it needs its stories. Name them with --data.")
    predictions = [prediction for prediction, _ in _predictions(path)]
    if not predictions:
        raise UserError(f"{path} holds no predictions.")
    return _reviewed(predictions, path, system)


def read_targets(stories: Sequence[Story], files: Sequence[Place], available: int | None) -> list[list[str]]:
    """Each story's gold ending, and its line in each file of further references, unless that is empty."""
    further = [_aligned(file, stories, available) for file in files]
    for file, found in zip(files, further, strict=True):
        for warning in leftovers(str(file), found, may_be_empty=True):
            logger.warning(warning)
    return [
        [story.ending or "", *(own.ending for own in others if own.ending.strip())]
        for story, *others in zip(stories, *further, strict=True)
    ]


def prediction_line(prediction: Prediction, **more: Any) -> str:
    """One line of predictions.jsonl, without a line end."""
    always = {name: getattr(prediction, name) for name in ("story", "target", "ending", "relations", "events")}
    sometimes = {name: getattr(prediction, name) for name in ("samples", "event_scores", "kept_events")} | more
    return json.dumps(always | {name: value for name, value in sometimes.items() if value})


def _predictions(path: Place) -> Iterator[tuple[Prediction, str]]:
    for record in read_records(path):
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
        chosen = scores, tuple(map(int, kept))
        yield Prediction(story, target, record.text("ending"), relations, events, samples, *chosen), record.origin


def _reviewed(predictions: list[Prediction], path: Place, system: str) -> list[Prediction]:
    for warning in leftovers(f"{system} ({path})" if system else str(path), predictions):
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
