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
_ROUNDING = 1e-3  # by which the nats of an ending that is certain may fall below 0


def likelihood_line(prediction: Prediction, likelihood: Likelihood) -> str:
    return json.dumps({"story": prediction.story} | dataclasses.asdict(likelihood))


def read_likelihoods(path: Place, predictions: Sequence[Prediction]) -> list[Likelihood]:
    found = []
    for prediction, record in zip(predictions, read_records(path), strict=False):
        if text_key(record.texts("story")) != text_key(prediction.story):
            raise UserError(f"{record.origin}: this is not the story of that row's ending. Write the file afresh.")
        nats, tokens = record.number("nats"), record.integer("tokens")
        if nats < -_ROUNDING or tokens < 1:
            raise UserError(
                f'{record.origin}: "nats" is minus the sum of the log-probabilities, so 0 or more, and "tokens" is '
                f"1 or more. They are {nats:g} and {tokens}."
            )
        found.append(Likelihood(nats, tokens, record.integer("vocabulary")))
    if len(found) < len(predictions):
        raise UserError(f"{path} has {len(found):,} lines for {len(predictions):,} endings. Write the file afresh.")
    return found
