"""Endings to be scored: predictions.jsonl, or one ending a line."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ceg_jax.data import limits
from ceg_jax.data.json_lines import is_json_lines, read_records
from ceg_jax.data.lines import read_lines, tidy
from ceg_jax.data.records import Prediction, Story
from ceg_jax.data.sentences import text_key
from ceg_jax.data.story_files import checked_sentences
from ceg_jax.data.tables import TABLE_SUFFIXES
from ceg_jax.errors import UserError


def read_predictions(path: Path, stories: Sequence[Story], *, available: int | None = None) -> list[Prediction]:
    """One prediction for each story. Where `stories` are the first of `available`, a file of that many is cut too."""
    counts = {len(stories), available or len(stories)}
    if is_json_lines(path):
        found = list(_predictions(path))
        if not min(counts) < len(found) < max(counts):  # each line names its story, so none can have shifted
            _check_count(path, len(found), counts)
        return [_paired(*entry, story) for entry, story in zip(found, stories, strict=False)]
    endings = _plain_endings(path)
    # Blank lines after a full set of endings cannot have shifted any. Anywhere else, one may be an empty ending.
    filled = sum(map(bool, endings))
    if len(endings) not in counts and filled in counts and all(endings[:filled]):
        del endings[filled:]
    _check_count(path, len(endings), counts, empty=len(endings) - filled)
    return [Prediction(story.context, story.ending, ending) for story, ending in zip(stories, endings, strict=False)]


def read_prediction_lines(path: Path) -> list[Prediction]:
    predictions = [prediction for prediction, _ in _predictions(path)]
    if not predictions:
        raise UserError(f"{path} holds no predictions.")
    return predictions


def prediction_line(prediction: Prediction) -> str:
    """One line of predictions.jsonl, without a line end."""
    fields = {
        "story": prediction.story,
        "target": prediction.target,
        "ending": prediction.ending,
        "relations": prediction.relations,
        "events": prediction.events,
    }
    if prediction.samples:
        fields["samples"] = prediction.samples
    return json.dumps(fields)


def _predictions(path: Path) -> Iterator[tuple[Prediction, str]]:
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
        yield Prediction(story, target, record.text("ending"), relations, events, samples), record.origin


def _plain_endings(path: Path) -> list[str]:
    if path.suffix.lower() in TABLE_SUFFIXES:  # its quotes and other columns would be scored as words
        raise UserError(f"{path} is named as a table. Save the endings as a .txt file, one a line, without quoting.")
    endings = []
    for number, line in enumerate(read_lines(path), start=1):
        endings.append(tidy(line))
        limits.check_length(endings[-1], limits.MAX_EVENT_CHARACTERS, "the ending", f"{path}, row {number}")
    return endings


def _check_count(path: Path, found: int, counts: set[int], empty: int = 0) -> None:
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
