"""Figures for the paper's test set that are shown beside ours and never rerun."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ceg_jax.data.records import Prediction
from ceg_jax.data.sentences import ends_with_stop, text_key

TEST_STORIES = 4081
# Of the letters and digits, in any order of the stories: copies of ROCStories differ in spacing and a little in case.
_CONTEXTS_DIGEST = "149f2525cbe29293"
_STORIES_DIGEST = "7f5ade13d90c8742"


@dataclass(frozen=True, slots=True)
class Published:
    name: str
    scores: tuple[float | None, ...]  # BLEU-1 to BLEU-4, then DISTINCT-1 to DISTINCT-4
    provenance: str
    mark: str
    is_lowercased: bool = False
    stories: int = TEST_STORIES


_OURS = f"our protocol, on the paper's {TEST_STORIES:,} test stories"
_DERIVED, _UNCHECKED = "derived, not rerun", "unchecked, not rerun"
_RECALLED = "quoted without a check against that paper; our protocol and test stories"
_WRONG_CASE = "but probably lowercase endings against cased targets, which costs about 4 BLEU-1"
_CORRECTED = "its authors' corrected table, by a script that is not released"

PUBLISHED = (
    Published(
        "GRF (Ji et al. 2020)",
        (26.1, 10.9, 6.0, 3.6, 9.0, 37.8, 62.2, 76.9),
        f"derived by scoring the endings that its authors published; {_OURS}",
        _DERIVED,
    ),
    Published(
        "CEG (Zhang et al. 2023)",
        (26.9, 11.6, 6.6, 4.1, 7.0, 36.2, 65.2, 82.0),
        f"derived by adding the margins that the paper states to GRF's row; {_OURS}",
        _DERIVED,
    ),
    Published("GPT-2 (Ji et al. 2020)", (25.5, 10.2, None, None, None, 30.4, 50.5, None), _RECALLED, _UNCHECKED),
    Published(
        "Seq2Seq (Ji et al. 2020)",
        (19.1, 5.5, None, None, None, 18.1, 36.0, None),
        f"{_RECALLED}, {_WRONG_CASE}",
        _UNCHECKED,
    ),
    Published(
        "IE+GA (Ji et al. 2020)",
        (20.8, 6.4, *[None] * 6),
        f"from their table; {_OURS}, {_WRONG_CASE}",
        "wrong case, not rerun",
    ),
    Published("Seq2Seq (Guan et al. 2019)", (18.64, 4.1, *[None] * 6), _CORRECTED, "other script, not rerun"),
    Published("IE+GA (Guan et al. 2019)", (25.66, 8.54, *[None] * 6), _CORRECTED, "other script, not rerun"),
    Published(
        "T-CVAE (Wang and Wan 2019)",
        (25.74, 9.87, 4.8, 2.61, 3.05, 18.86, None, None),
        "their Table 3: lowercased, by a script that is not released, on 9,816 test stories of their own split",
        "other stories, not rerun",
        is_lowercased=True,
        stories=9816,
    ),
)


def difference_from_test_set(predictions: Sequence[Prediction]) -> str:
    """Returns how these stories and gold endings differ from the paper's test set, or "" if they are that set."""
    if len(predictions) != TEST_STORIES:
        return "DISTINCT above all is higher on fewer stories."
    if _digest(text_key(line.story) for line in predictions) != _CONTEXTS_DIGEST:
        return "Their number is the same, but their contexts differ."
    if _digest(f"{text_key(line.story)} {text_key([line.target or ''])}" for line in predictions) != _STORIES_DIGEST:
        return "Their contexts are the same, but their gold endings differ."
    # BLEU counts case and punctuation. All but a few of the paper's endings have a capital and a full stop.
    targets = (line.target or "" for line in predictions)
    usual = sum(text[:1].isupper() and not text.isupper() and ends_with_stop(text) for text in targets)
    if usual < 0.95 * TEST_STORIES:
        return "Their words are the same, but the gold endings have lost their case or punctuation."
    return ""


def _digest(keys: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(keys)).encode()).hexdigest()[:16]
