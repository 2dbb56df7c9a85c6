"""Figures for the paper's test set that are shown beside ours and never rerun."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from ceg_jax.data.records import Prediction

TEST_STORIES = 4081
# The dev set is as large as the test set, so the count alone cannot tell them apart.
_FIRST_SENTENCE_DIGEST = "2d1b875fc54cb520"


@dataclass(frozen=True, slots=True)
class Published:
    name: str
    scores: tuple[float, ...]  # BLEU-1 to BLEU-4, then DISTINCT-1 to DISTINCT-4
    provenance: str
    mark: str = "derived, not rerun"


PUBLISHED = (
    Published(
        "GRF (Ji et al. 2020)",
        (26.1, 10.9, 6.0, 3.6, 9.0, 37.8, 62.2, 76.9),
        "derived by scoring the endings that its authors published",
    ),
    Published(
        "CEG (Zhang et al. 2023)",
        (26.9, 11.6, 6.6, 4.1, 7.0, 36.2, 65.2, 82.0),
        "derived by adding the margins that the paper states to GRF's row",
    ),
)


def is_paper_test_set(predictions: Sequence[Prediction]) -> bool:
    """Goes by the size and the first sentence's letters, since copies of ROCStories differ in case and spacing."""
    letters = "".join(filter(str.isalnum, predictions[0].story[0].casefold()))
    digest = hashlib.sha256(letters.encode()).hexdigest()
    return len(predictions) == TEST_STORIES and digest.startswith(_FIRST_SENTENCE_DIGEST)
