"""What an evaluation leaves behind: metrics.json, predictions.jsonl and the table on the screen."""

from collections.abc import Iterable, Sequence
from typing import Any

from ceg_jax.data.records import Story
from ceg_jax.evaluation.metrics import LOWERCASE, SCORE_KEYS, score_endings, score_title
from ceg_jax.evaluation.tables import render_table

METRICS = "metrics.json"
PREDICTIONS = "predictions.jsonl"

SAMPLE_NOTICE = (
    "This is the bundled sample: a few dozen model-written stories. It shows that the code runs; its scores mean "
    "nothing. For real ones, get ROCStories (cs.rochester.edu/nlp/rocstories) and GLUCOSE "
    "(github.com/ElementalCognition/glucose), and set data.stories and data.knowledge: see docs/data.md."
)


def scores_of(endings: Iterable[str], stories: Sequence[Story]) -> dict[str, Any]:
    texts = list(endings), [story.ending or "" for story in stories]
    lowercased = score_endings(*(map(str.lower, side) for side in texts))
    return {"stories": len(stories)} | score_endings(*texts) | {LOWERCASE + key: lowercased[key] for key in SCORE_KEYS}


def describe(metrics: dict[str, Any]) -> str:
    rows = [["stories", str(metrics["stories"])], *([score_title(key), f"{metrics[key]:.4f}"] for key in SCORE_KEYS)]
    for key in SCORE_KEYS:
        if LOWERCASE + key in metrics:  # a run of an earlier release has none
            rows.append([f"{score_title(key)}, lowercased", f"{metrics[LOWERCASE + key]:.4f}"])
    for key in ("event_loss", "ending_loss"):
        if metrics.get(key) is not None:
            rows.append([f"{key.replace('_', ' ')} (for parity only)", f"{metrics[key]:.6f}"])
    table = render_table(["metric", "value"], rows)
    return f"{table}\n{SAMPLE_NOTICE}" if metrics["settings"].get("sample") else table
