"""likelihoods.jsonl: how likely a model found each story's gold ending."""

import dataclasses
import json
from collections.abc import Sequence

from ceg_jax.data.json_lines import read_records
from ceg_jax.data.records import Likelihood, Prediction
from ceg_jax.data.sentences import text_key
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

LIKELIHOODS = "likelihoods.jsonl"


def likelihood_line(prediction: Prediction, likelihood: Likelihood) -> str:
    return json.dumps({"story": prediction.story} | dataclasses.asdict(likelihood))


def read_likelihoods(path: Place, predictions: Sequence[Prediction]) -> list[Likelihood]:
    found = []
    for prediction, record in zip(predictions, read_records(path), strict=False):
        if text_key(record.texts("story")) != text_key(prediction.story):
            raise UserError(f"{record.origin}: this is not the story of that row's prediction. Evaluate afresh.")
        found.append(Likelihood(record.number("nats"), record.integer("tokens"), record.integer("vocabulary")))
    if len(found) < len(predictions):
        raise UserError(f"{path} has {len(found):,} lines for {len(predictions):,} predictions. Evaluate afresh.")
    return found
