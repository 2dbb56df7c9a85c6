"""Corpus sacreBLEU, with its default settings, of events against the event halves of reference statements."""

from collections.abc import Sequence
from itertools import zip_longest

from sacrebleu.metrics import BLEU

from ceg_jax.errors import UserError

NOT_COMPARABLE = (
    "These figures are not comparable with GLUCOSE's published ones. They score the event half of each statement, "
    "where the key has one. GLUCOSE scores whole statements, connective and restated sentence included, over all rows."
)


def event_bleu(events: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Returns sacreBLEU, from 0 to 100. `references[i]` holds event i's references, however many."""
    if len(events) != len(references):
        raise UserError(f"There are {len(events):,} events for {len(references):,} sets of references.")
    if not events:
        raise UserError("There are no events to score.")
    for number, item in enumerate(references, 1):
        if isinstance(item, str) or not item:
            raise UserError(f"Event {number} needs a list of one or more references.")
    # A missing reference must be None: an empty string counts as a reference of length 0 in the brevity penalty.
    streams = list(zip_longest(*references))
    return BLEU(force=True).corpus_score(list(events), streams).score
