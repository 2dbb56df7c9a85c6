"""What an evaluation leaves behind: metrics.json, predictions.jsonl and the table on the screen."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from ceg_jax.data.endings import read_targets
from ceg_jax.data.fingerprints import count_seen
from ceg_jax.data.preview import printable
from ceg_jax.data.records import Likelihood, Prediction, Story
from ceg_jax.evaluation import extra_metrics
from ceg_jax.evaluation.bertscore import BertScorer
from ceg_jax.evaluation.extra_metrics import BERTSCORE, OF_TEXT, PERPLEXITY, Measured, Texts
from ceg_jax.evaluation.metrics import LOWERCASE, SCORE_KEYS, score_endings, score_title
from ceg_jax.evaluation.tables import render_table
from ceg_jax.storage import Place

METRICS = "metrics.json"
PREDICTIONS = "predictions.jsonl"
SEEN = "seen_in_training"

SAMPLE_NOTICE = (
    "This is the bundled sample: a few hundred model-written stories. It shows the method at work; its scores mean "
    "nothing. For real ones, get ROCStories (cs.rochester.edu/nlp/rocstories) and GLUCOSE "
    "(github.com/ElementalCognition/glucose), and set data.stories and data.knowledge: see docs/data.md."
)


@dataclass(frozen=True)
class Scoring:
    """What is added to the usual scores."""

    shown: Sequence[str] = ()  # further metrics
    references: Sequence[Place] = ()
    available: int | None = None  # stories before --limit, which a file of references may cover
    bert: BertScorer | None = None
    as_written: bool = False  # whether leftovers in the references are meant
    seen: Set[str] | None = None  # the digests of the stories that the model was trained on, if they are known
    _read: dict[tuple[Story, ...], list[list[str]]] = field(default_factory=dict)  # so that each file warns once

    def targets(self, lines: Sequence[Prediction]) -> list[list[str]]:
        stories = tuple(Story(line.story, line.target, origin=f"story {n}") for n, line in enumerate(lines, 1))
        if stories not in self._read:
            self._read[stories] = read_targets(stories, self.references, self.available, self.as_written)
        return self._read[stories]

    def measure(self, key: str, lines: Sequence[Prediction], targets: Sequence[Sequence[str]]) -> Measured:
        texts = Texts([line.story for line in lines], [line.ending for line in lines], targets)
        return self.bert.measure(texts) if self.bert and key == BERTSCORE else extra_metrics.measure(key, texts)

    def scores(self, lines: Sequence[Prediction], likelihoods: Sequence[Likelihood] = ()) -> dict[str, Any]:
        endings, targets = [line.ending for line in lines], self.targets(lines)
        lowercased = score_endings(map(str.lower, endings), ([text.lower() for text in own] for own in targets))
        scores: dict[str, Any] = {"stories": len(lines)} | score_endings(endings, targets)
        scores |= {LOWERCASE + key: lowercased[key] for key in SCORE_KEYS}
        scores[SEEN] = count_seen((Story(line.story, line.target) for line in lines), self.seen)
        for key in (*OF_TEXT, BERTSCORE) if self.bert else OF_TEXT:
            measured = self.measure(key, lines, targets)
            scores |= {key: measured.value} | ({f"{key}_signature": measured.signature} if measured.signature else {})
        return scores | {PERPLEXITY: extra_metrics.perplexity(likelihoods).value if likelihoods else None}


def describe(metrics: dict[str, Any], shown: Sequence[str] = ()) -> str:
    rows = [*_counts(metrics), *([score_title(key), f"{metrics[key]:.4f}"] for key in SCORE_KEYS)]
    for key in SCORE_KEYS:
        if LOWERCASE + key in metrics:  # a run of an earlier release has none
            rows.append([f"{score_title(key)}, lowercased", f"{metrics[LOWERCASE + key]:.4f}"])
    rows += [[extra_metrics.TITLES[key], "" if metrics[key] is None else f"{metrics[key]:.4f}"] for key in shown]
    for key in ("event_loss", "ending_loss"):
        if metrics.get(key) is not None:
            rows.append([f"{key.replace('_', ' ')} (for parity only)", f"{metrics[key]:.6f}"])
    notes = [f"{extra_metrics.TITLES[key]}: {signed}" for key in shown if (signed := metrics.get(f"{key}_signature"))]
    notice = [SAMPLE_NOTICE] if metrics["settings"].get("sample") else []
    return "\n".join([render_table(["metric", "value"], rows), *notes, *notice])


def describe_briefly(metrics: dict[str, Any]) -> str:
    """Describes a run on the sample, where more figures would say no more."""
    titles = {
        key: extra_metrics.TITLES.get(key, score_title(key)) for key in ("bleu_1", "bleu_2", "distinct_2", PERPLEXITY)
    }
    rows = [[title, f"{metrics[key]:.2f}"] for key, title in titles.items() if metrics.get(key) is not None]
    return "\n".join([render_table(["metric", "value"], [*_counts(metrics), *rows]), SAMPLE_NOTICE])


def _counts(metrics: dict[str, Any]) -> list[list[str]]:
    count = metrics.get(SEEN, 0) if "model" in metrics["settings"] else metrics.get(SEEN) or 0
    seen = [] if count == 0 else [["of them seen in training", "unknown" if count is None else str(count)]]
    faults = metrics["settings"].get("served", {}).get("unusable", {})
    unusable = [[f"answers {fault}, scored as empty", str(number)] for fault, number in faults.items()]
    return [["stories", str(metrics["stories"])], *seen, *unusable]


def describe_story(prediction: Prediction, drops: Sequence[float] | None = None) -> str:
    lines = [f"{number}. {printable(sentence)}" for number, sentence in enumerate(prediction.story, 1)]
    places = [[str(number), name] for number in range(1, len(prediction.story) + 1) for name in prediction.relations]
    rows = [[*place, event] for place, event in zip(places, prediction.events, strict=True)]
    header = ["sentence", "relation", "event"]
    if scores := prediction.event_scores:
        header = ["score", "read", *header]
        rows = [[f"{scores[n]:+.3f}", "yes" * (n in prediction.kept_events), *row] for n, row in enumerate(rows)]
    if drops:
        header = ["nats lost without it", *header]
        rows = [[f"{drops[n]:+.4f}", *rows[n]] for n in sorted(range(len(rows)), key=lambda n: -drops[n])]
    if rows:
        lines += ["", render_table(header, rows)]
    lines += ["", *(f"Sample: {printable(sample)}" for sample in prediction.samples)]
    return "\n".join([*lines, f"Ending: {printable(prediction.ending)}"])
