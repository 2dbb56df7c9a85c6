"""BLEU and DISTINCT as the paper computes them: cased, on spaCy's English tokens, with no smoothing."""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache, reduce
from itertools import zip_longest
from typing import Any

import numpy as np

from ceg_jax.errors import UserError, public

ORDERS = (1, 2, 3, 4)
BLEU_KEYS = tuple(f"bleu_{n}" for n in ORDERS)
DISTINCT_KEYS = tuple(f"distinct_{n}" for n in ORDERS)
SCORE_KEYS = BLEU_KEYS + DISTINCT_KEYS
LOWERCASE = "lowercase_"  # starts the key of a score that lowercases endings and targets first
USUAL_KEYS = (*SCORE_KEYS, *(LOWERCASE + key for key in SCORE_KEYS))  # every comparison has these

Tokens = tuple[str, ...]
Target = str | Sequence[str]  # a story's gold ending, or several

# The columns of a story's BLEU statistics. Their sums over any set of stories determine that set's BLEU.
_MATCHES, _TOTALS, _TARGET_LENGTH = slice(0, 4), slice(4, 8), 8
_STATISTICS = 9


@public
def score_endings(endings: Iterable[str], targets: Iterable[Target]) -> dict[str, float]:
    """Returns `bleu_1` to `bleu_4` and `distinct_1` to `distinct_4`, from 0 to 100, reading each argument once."""
    sums = np.zeros(_STATISTICS, np.int64)
    seen: list[set[Tokens]] = [set() for _ in ORDERS]
    for ending, target in _token_pairs(endings, targets):
        sums += _statistics(ending, target)
        for n, distinct in zip(ORDERS, seen, strict=True):
            distinct.update(ngrams(ending, n))
    shares = [100 * len(distinct) / max(total, 1) for distinct, total in zip(seen, sums[_TOTALS], strict=True)]
    return {key: float(score) for key, score in zip(SCORE_KEYS, [*bleu(sums), *shares], strict=True)}


def bleu_statistics(endings: Iterable[str], targets: Iterable[Target]) -> np.ndarray:
    """Returns [stories, 9] counts: clipped matches and n-grams for each order, then the nearest target's length."""
    return np.array([_statistics(ending, target) for ending, target in _token_pairs(endings, targets)], np.int64)


def bleu(sums: np.ndarray) -> np.ndarray:
    """Turns summed statistics [..., 9] into BLEU-1 to BLEU-4 [..., 4].

    sacreBLEU has the same formula for one corpus at a time; the bootstrap needs it for thousands at once.
    """
    matches, totals = sums[..., _MATCHES], np.maximum(sums[..., _TOTALS], 1)
    brevity = np.minimum(0, 1 - sums[..., _TARGET_LENGTH, None] / totals[..., :1])
    with np.errstate(divide="ignore"):  # an order without a match makes the score 0
        precision = np.cumsum(np.log(matches / totals), axis=-1) / ORDERS
    return 100 * np.exp(brevity + precision)


@lru_cache(maxsize=2**15)  # every dev pass has the same targets
def tokenize(text: str) -> Tokens:
    """Splits as the paper's scorer does. A run of spaces inside the text is a token too."""
    return tuple(token.text for token in _tokenizer()(text.strip()))


def ngrams(tokens: Tokens, n: int) -> Counter[Tokens]:
    return Counter(zip(*(tokens[start:] for start in range(n)), strict=False))


def score_title(key: str) -> str:
    """`bleu_1` is headed BLEU-1."""
    return key if key == "loss" else key.upper().replace("_", "-")


def _statistics(ending: Tokens, targets: Sequence[Tokens]) -> list[int]:
    most = (reduce(operator.or_, (ngrams(target, n) for target in targets)) for n in ORDERS)
    matches = [(ngrams(ending, n) & allowed).total() for n, allowed in zip(ORDERS, most, strict=True)]
    totals = [max(len(ending) - n + 1, 0) for n in ORDERS]
    return [*matches, *totals, min(map(len, targets), key=lambda length: (abs(length - len(ending)), length))]


def _token_pairs(endings: Iterable[str], targets: Iterable[Target]) -> Iterator[tuple[Tokens, list[Tokens]]]:
    if any(isinstance(side, str) or not isinstance(side, Iterable) for side in (endings, targets)):
        raise UserError("score_endings takes a list of endings and a list of targets, not single strings or values.")
    ending_count = target_count = 0
    for ending, target in zip_longest(endings, targets):
        ending_count += ending is not None
        target_count += target is not None
        if ending is not None and target is not None:
            own: Sequence[Any] = target if isinstance(target, list | tuple) else [target]
            if not own or not all(isinstance(text, str) for text in (ending, *own)):
                raise UserError(f"Story {ending_count}: an ending is a text, and a target a text or a list of texts.")
            yield tokenize(ending), list(map(tokenize, own))
        elif ending_count == target_count:
            raise UserError("An ending or a target is None. Every story needs both to be scored.")
    if ending_count != target_count:
        raise UserError(f"There are {ending_count:,} endings for {target_count:,} targets. Each story needs one.")
    if not ending_count:
        raise UserError("There are no endings to score.")


@cache
def _tokenizer() -> Any:
    import spacy  # takes seconds, so only once something is scored

    return spacy.blank("en").tokenizer
