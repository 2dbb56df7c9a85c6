"""What another program's decoding leaves in its endings. It is scored as written, so the user is told."""

import re
from collections.abc import Callable, Iterator, Sequence

from ceg_jax.data.misreads import CONTROL, SPREADSHEET_ERROR
from ceg_jax.data.records import Prediction
from ceg_jax.data.sentences import ends_with_stop, text_key

# One ending is enough to show these.
_MARKS = {
    "a special token": r"</?[A-Za-z_]\w*>|<\|\w+\|>|\[[A-Z]{3,}\]|\b_(?:EOS|UNK|PAD|GO)\b|\b__[a-z]+__",
    "a mark of subword pieces": r"@@|[ĠĊ▁]|(?<!\S)##\w+",
    "a tab or a bar between fields": r"\t|\|\|\|",
    "an escape or a wrong encoding": r"\\(?:[nt]|u[\da-f]{4})|&(?:apos|quot|amp|#\d+);|â€|\ufffd",
    "a control character": CONTROL,
    "a curly quote that the stories lack": r"[\u2018\u2019\u201c\u201d]",
    "a spreadsheet's error": SPREADSHEET_ERROR,
}
_EMPTY = "are empty"
_NO_CAPITALS = "no capital letters"
# An ending may be like this by chance, so these count only where most are, and their gold endings are not.
_HABITS: dict[str, Callable[[str], object]] = {
    "a leading number or label": re.compile(r"[(\[]?-?\d+(?:\.\d+)?[)\].,:;]?(?: |\"?[A-Z])|\w+(?: \d+)?: ").match,
    "quotes or brackets around them": re.compile(r"b?[\"'\[].*[\"'\]],?").fullmatch,
    _NO_CAPITALS: str.islower,
    "only capital letters": str.isupper,
    "no full stop at the end": lambda text: not ends_with_stop(text),
}


LOWERCASE_ADVICE = "Read the lowercased scores: the cased ones count each missing capital as a wrong word."


def leftovers(system: str, predictions: Sequence[Prediction], *, may_be_empty: bool = False) -> list[str]:
    return [
        f"{system}: {len(rows):,} of {len(predictions):,} endings {what}, such as number {rows[0] + 1}: "
        f"{predictions[rows[0]].ending[:80]!r}. They are scored as written."
        + (f" {LOWERCASE_ADVICE}" if _NO_CAPITALS in what else "")
        for what, rows in _findings(predictions)
        if rows and not (may_be_empty and what == _EMPTY)
    ]


def _findings(predictions: Sequence[Prediction]) -> Iterator[tuple[str, list[int]]]:
    """What was seen, and in which endings."""
    yield _EMPTY, [row for row, line in enumerate(predictions) if not line.ending.strip()]
    written = [(row, line) for row, line in enumerate(predictions) if line.ending.strip()]
    gold = "\n".join(text for line in predictions for text in (*line.story, line.target or ""))
    marked: set[int] = set()
    for what, pattern in _MARKS.items():
        known = set(re.findall(pattern, gold))  # such as the [MALE] of stories without names
        found = [(row, mark) for row, line in written for mark in re.findall(pattern, line.ending) if mark not in known]
        if found:
            marked.update(rows := sorted({row for row, _ in found}))
            yield f"have {what} ({found[0][1][:20]!r})", rows

    # A mark at either end would also pass for a habit.
    scored = [(row, line.ending.strip(), line.target) for row, line in written if line.target and row not in marked]
    habits = {
        f"have {what}, unlike the gold endings": [row for row, ours, theirs in scored if has(ours) and not has(theirs)]
        for what, has in _HABITS.items()
    }
    habits["have capital letters, unlike the gold endings"] = [
        row for row, ours, theirs in scored if theirs.islower() and ours != ours.lower()
    ]
    habits["hold their whole context"] = [row for row, line in written if _repeats_context(line)]
    yield from ((what, rows) for what, rows in habits.items() if 2 * len(rows) > len(predictions))


def _repeats_context(line: Prediction) -> bool:
    context, ending = text_key(line.story), text_key([line.ending])
    return 0 < len(context) < len(ending) and context in ending
