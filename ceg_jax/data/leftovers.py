"""What another program's decoding leaves in its endings, and other habits that lower their scores."""

import re
from collections.abc import Callable, Iterator, Sequence

from ceg_jax.data.misreads import CONTROL, SPREADSHEET_ERROR
from ceg_jax.data.records import Prediction
from ceg_jax.data.sentences import ends_with_stop, text_key
from ceg_jax.errors import UserError

_CURLY = "a curly quote that the stories lack"
# One ending is enough to show these.
_MARKS = {
    "a special token": r"</?\w+>|<\|[\w-]+\|>|< (?:/ )?(?:s|unk|pad|[bes]os) >|\[/?[A-Z]{3,}\]"
    r"|\[(?:[bes]os|unk|pad|sep|cls|unused\d+)\]|\b_?(?:EOS|UNK)\b|\b_(?:PAD|GO)\b|\b__[a-z]+__",
    "a mark of subword pieces": r"@@|[ĠĊ▁\uffed]|(?<!#)##\w+",
    "a tab or a bar between fields": r"\t|\|\|\|",
    "an escape or a wrong encoding": r"\\(?:[nt]|u[\da-f]{4})|&(?:apos|quot|amp|#\d+);|â€|\ufffd",
    "a control character": CONTROL,
    "a spreadsheet's error": SPREADSHEET_ERROR,
    _CURLY: r"[\u2018\u2019\u201c\u201d]",
}
_EMPTY = "are empty"
_NO_CAPITALS = "no capital letters"
# An ending may be like this by chance, so these count only where most are, and their gold endings are not.
_WRAPPINGS: dict[str, Callable[[str], object]] = {
    "a leading number or label": re.compile(
        r"[(\[#]?-?\d+(?:\.\d+)?(?:[)\].,:;|]?(?: |\"?[A-Z]|$)|[)\],:;|]\"?[a-z])|[\w-]+(?: \d+)?: "
    ).match,
    "a trailing number": re.compile(r"[.!?][\"']?[ ,;|]+[(\[]?-?\d+(?:\.\d+)?[)\]]?$").search,
    "quotes or brackets around them": re.compile(r"b?[\"'\[].*[\"'\]],?").fullmatch,
}
_STYLES: dict[str, Callable[[str], object]] = {
    _NO_CAPITALS: str.islower,
    "only capital letters": str.isupper,
    "no full stop at the end": lambda text: not ends_with_stop(text),
}

LOWERCASE_ADVICE = "Read the lowercased scores: the cased ones count each missing capital as a wrong word."


def refuse_leftovers(system: str, predictions: Sequence[Prediction]) -> None:
    """Refuses what is no part of an ending, and would be scored as words."""
    for what, rows, is_style in _findings(predictions):
        if rows and not is_style:
            raise UserError(
                f"{_described(system, predictions, what, rows)} That would be scored as part of the ending. "
                "Remove it, or pass --as_written if it is meant."
            )


def leftovers(system: str, predictions: Sequence[Prediction], *, may_be_empty: bool = False) -> list[str]:
    return [
        f"{_described(system, predictions, what, rows)} They are scored as written."
        + (f" {LOWERCASE_ADVICE}" if _NO_CAPITALS in what else "")
        for what, rows, _ in _findings(predictions)
        if rows and not (may_be_empty and what == _EMPTY)
    ]


def _described(system: str, predictions: Sequence[Prediction], what: str, rows: Sequence[int]) -> str:
    return (
        f"{system}: {len(rows):,} of {len(predictions):,} endings {what}, such as number {rows[0] + 1}: "
        f"{predictions[rows[0]].ending[:80]!r}."
    )


def _findings(predictions: Sequence[Prediction]) -> Iterator[tuple[str, list[int], bool]]:
    """Yields what was seen, in which endings, and whether it is only the system's way of writing."""
    yield _EMPTY, [row for row, line in enumerate(predictions) if not line.ending.strip()], True
    written = [(row, line) for row, line in enumerate(predictions) if line.ending.strip()]
    gold = "\n".join(text for line in predictions for text in (*line.story, line.target or ""))
    marked: set[int] = set()
    for what, pattern in _MARKS.items():
        known = set(re.findall(pattern, gold))  # such as the [MALE] of stories without names
        found = [(row, mark) for row, line in written for mark in re.findall(pattern, line.ending) if mark not in known]
        if found:
            rows = sorted({row for row, _ in found})
            marked.update(() if what == _CURLY else rows)
            yield f"have {what} ({found[0][1][:20]!r})", rows, what == _CURLY

    # A mark at either end would also pass for a habit.
    scored = [(row, line.ending.strip(), line.target) for row, line in written if line.target and row not in marked]
    habits = []
    for what, has in (_WRAPPINGS | _STYLES).items():
        rows = [row for row, ours, theirs in scored if has(ours) and not has(theirs)]
        habits.append((f"have {what}, unlike the gold endings", rows, what in _STYLES))
    capitalised = [row for row, ours, theirs in scored if theirs.islower() and ours != ours.lower()]
    habits.append(("have capital letters, unlike the gold endings", capitalised, True))
    habits.append(("hold their whole context", [row for row, line in written if _repeats_context(line)], False))
    yield from (habit for habit in habits if 2 * len(habit[1]) > len(written))


def _repeats_context(line: Prediction) -> bool:
    context, ending = text_key(line.story), text_key([line.ending])
    return 0 < len(context) < len(ending) and context in ending
