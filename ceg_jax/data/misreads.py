"""Checks on the stories that were read, whatever their format, for signs that they are not what the user meant."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ceg_jax.data.records import Story
from ceg_jax.data.sentences import text_key
from ceg_jax.errors import UserError

logger = logging.getLogger(__name__)

USUAL_CONTEXT = 4  # sentences, in ROCStories
SPREADSHEET_ERROR = r"^(?:#(?:NAME|NOME?|¿NOMBRE|VALUE|WERT|REF|BEZUG|DIV/0|NUM|NULL|SPILL|ERROR)[?!]|#N/A|Err:\d{3})"
CONTROL = r"[\x00-\x08\x0e-\x1f]"

_NUMBER_OR_ID = r"(?=(?:[^\w\n]|\d)++$|\S++(?<![.!?\"'\u201d\u2019])$).*\d"
_CLOSED = r"(?<=[.!?\"'\u201d\u2019])"
_NEXT_CELL = r"(?<=\w{3}.)[\"']?[,;] [\"']?[A-Z]"
_LAST_MARKS = " .!?…"


@dataclass(frozen=True, slots=True)
class _Sign:
    pattern: str  # is searched for in a story, written a sentence a line
    cause: str
    habit_from: int | None = 1  # in this many stories, and most of them, it is the file's layout and no accident
    in_real_stories: bool = False  # so it is worth a word only as a habit


# A pattern that starts with a set of rare characters is several times as quick.
_SIGNS = (
    _Sign(
        r"[|*](?:(?<=[|.!?]\|)|(?<=\s\|) |(?<=\*)\*{3})",
        "has bars or stars between fields. Keep only the sentences, with a space or a tab between them",
    ),
    _Sign(
        rf"[.!?](?:[\"']*+[,;][\"']?[A-Z\d](?<!\.[A-Z]\.,.)|{_NEXT_CELL}.*[.!?]{_NEXT_CELL})",
        "looks like cells of a table. Give the table a header that names every column, such as sentence1 to sentence5",
    ),
    _Sign(
        rf"\A(?:{_NUMBER_OR_ID}|(?i:story |id )?#?[(\[]?\d+(?:[)\]:.](?!\d)| - )|\w*\d[,;](?=[\"A-Z]))",
        "starts the story with a number or an id. Remove that, or give it a column of its own in a table",
    ),
    _Sign(
        r"\A(?:#?\d+|[\da-f-]{8,}) [A-Z]\w*",
        "starts the story with a number or an id. Remove that, or give it a column of its own in a table",
        habit_from=2,
        in_real_stories=True,
    ),
    _Sign(
        rf"\A.*\w(?=(?:\n.*+{_CLOSED}){{4,}}\Z)",
        "looks like a title, and is read as a sentence. Remove it, or give it a column of its own in a table",
        habit_from=2,
        in_real_stories=True,
    ),
    _Sign(
        rf"\A(?:.*+\n){{5,}}+\S++(?: \S++)?+(?!{_CLOSED})\Z",
        "looks like a label or a rating, and is read as the story's end. Remove it, or give it a column in a table",
        in_real_stories=True,
    ),
    _Sign(
        r"\A[-*•] |^(?i:story|context|ending|title|input|output|sentence ?\d):",
        "starts with a bullet or a label, which is read as story text. Keep only the sentences",
        habit_from=2,
        in_real_stories=True,
    ),
    _Sign(
        r'\A(?:".*+(?<=")\n){3}".*+(?<=")',
        "is quoted as a table's cell is, like the sentences before it. Remove the quotes, or add a table's header",
        habit_from=None,
        in_real_stories=True,
    ),
    _Sign(rf"^{_NUMBER_OR_ID}", "is a number or an id, and is read as a sentence", habit_from=2),
    _Sign(
        r"(?i)^(?:(?:input)?sentence[ _]?\d+|story[ _]?(?:id|title)?|stories|text|context|ending|target)$",
        "is a column's name, and is read as a sentence",
        habit_from=2,
    ),
    _Sign(r"(?i)^(?:nan|null|none|n/?a)$", "often stands for a missing value, and is read as a sentence", None),
    _Sign(CONTROL, "has a control character, such as a terminal's colour code", None),
    _Sign(r"â€|Ã[\x80-\xbf]|\ufffd", "has what a wrong encoding leaves. Save the original again as UTF-8", None),
    _Sign(
        r"</?\w+>|<\|\w+\|>|\[(?:SEP|CLS|EOS)\]|__[a-z]++__|@@ ",
        "holds another program's marker, which is read as plain text",
        habit_from=None,
        in_real_stories=True,
    ),
    _Sign(
        r"\A(.{12,}+)\n(?:.*+\n)*+\1",
        "starts as its context does. An ending should not hold the story that leads to it",
        habit_from=None,
        in_real_stories=True,
    ),
)


def refuse_habits(stories: Sequence[Story]) -> None:
    """Checks running text, where nothing but our splitting says that all of a line is the story."""
    for sign, found in _found(stories):
        if sign.habit_from and len(found) >= sign.habit_from and _most(len(found), stories):
            raise UserError(_describe(sign, found, stories))


def review(stories: Sequence[Story], *, with_endings: bool, is_a_runs: bool = False) -> None:
    """Refuses what cannot be a story, and warns of what probably is none."""
    for story, text in _matches(SPREADSHEET_ERROR, stories, list(map(_lines, stories))):
        message = (
            f"{story.origin}: {text!r} is a spreadsheet's error, not a sentence. It took the text for a formula. "
            "Restore the text, and format the column as text."
        )
        if story.events is None or not is_a_runs:
            raise UserError(message)
        logger.warning(message)  # what a run has stored must open
        break
    for sign, found in _found(stories):
        if not sign.in_real_stories or (len(found) > 1 and _most(len(found), stories)):
            logger.warning(_describe(sign, found, stories))
    _review_lengths(stories, with_endings)


def without_repeated_endings(stories: Sequence[Story], *, is_a_runs: bool, mends_labelled: bool) -> list[Story]:
    """Many files hold the whole story beside its ending. Takes the ending, and its events, out of each such context.

    A rare story among others of its length may really say a thing twice, so it stays. Labelled, it stays only where
    a run has stored it.
    """
    contexts = {place: found for place, story in enumerate(stories) if (found := _before_ending(story)) is not None}
    is_layout, usual = _most(len(contexts), stories), commonest_length(stories)
    mended, kept, shortened = list(stories), [], []
    for place, context in contexts.items():
        story = stories[place]
        may_mend = context and (story.events is None or mends_labelled)
        if may_mend and (is_layout or len(story.context) > usual == len(context)):
            events = story.events and story.events[: len(story.events) * len(context) // len(story.context)]
            mended[place] = replace(story, context=context, events=events)
            if not is_layout:
                shortened.append(story)
        else:
            kept.append(story)
    is_rare = len(kept) <= max(1, len(stories) // 1000)
    if kept and not is_a_runs and (not is_rare or any(story.events is not None for story in kept)):
        raise UserError(
            f"{kept[0].origin}: the context ends with the gold ending{_share(kept, stories)}, so a model would be "
            "given its answer. Take the ending out of the context, with any events of its own."
        )
    if shortened:
        logger.warning(
            f"{shortened[0].origin}: the context ended with the gold ending, which is taken out of it"
            f"{_share(shortened, stories)}."
        )
    if kept:
        logger.warning(f"{kept[0].origin}: the context ends with the gold ending{_share(kept, stories)}.")
    return mended


def _before_ending(story: Story) -> tuple[str, ...] | None:
    """Returns the context less the ending, if it closes with the ending in any spelling."""
    if not story.ending or not (key := text_key([story.ending])):
        return None
    tail, start = "", len(story.context)
    while start and len(tail) < len(key):
        start -= 1
        tail = text_key([story.context[start]]) + tail
    if tail == key:
        return story.context[:start]
    # Where a full stop is missing, the ending is the last part of a longer sentence.
    last, ending = story.context[-1].rstrip(_LAST_MARKS), story.ending.rstrip(_LAST_MARKS)
    if " " in ending and last.endswith(ending) and not last.removesuffix(ending)[-1:].isalnum():
        return (*story.context[:-1], last.removesuffix(ending).rstrip())
    return None


def _review_lengths(stories: Sequence[Story], with_endings: bool) -> None:
    usual = commonest_length(stories)
    same = [story for story in stories if len(story.context) == usual]
    if not _most(len(same), stories):
        return
    start = f"{same[0].origin}: the context has {usual} sentences{_share(same, stories)}, where ROCStories' have 4."
    if usual == USUAL_CONTEXT - 1 and with_endings:
        logger.warning(f"{start} If these are contexts without endings, sentence 4 is being taken for the gold ending.")
    elif usual == USUAL_CONTEXT + 1:
        logger.warning(f"{start} If sentence 5 is the ending, or sentence 1 a title, the model reads it as context.")
    elif usual == 1 and not with_endings and len(same) > 1 and not same[0].ending:
        logger.warning(
            f"{same[0].origin}: the story is one sentence{_share(same, stories)}. "
            "If these sentences belong together, put each whole story on one line."
        )
    elif usual == USUAL_CONTEXT and (others := [story for story in stories if len(story.context) != usual]):
        logger.warning(
            f"{others[0].origin}: the context has {len(others[0].context)} sentences, where most have 4"
            f"{_share(others, stories)}. If that is not meant, look for a missing or an extra full stop."
        )


def _found(stories: Sequence[Story]) -> Iterator[tuple[_Sign, list[tuple[Story, str]]]]:
    texts = list(map(_lines, stories))
    return ((sign, found) for sign in _SIGNS if (found := list(_matches(sign.pattern, stories, texts))))


def _matches(pattern: str, stories: Sequence[Story], texts: Sequence[str]) -> Iterator[tuple[Story, str]]:
    """Yields each story that matches, with the sentence in which the match ends."""
    matches = map(re.compile(pattern, re.MULTILINE).search, texts)
    for story, match in zip(stories, matches, strict=True):
        if match:
            yield story, match.string.split("\n")[match.string.count("\n", 0, match.end())]


def _lines(story: Story) -> str:
    return "\n".join((*story.context, story.ending) if story.ending else story.context)


def _describe(sign: _Sign, found: Sequence[tuple[Story, str]], stories: Sequence[Story]) -> str:
    story, text = found[0]
    return f"{story.origin}: {text[:60]!r}{_share(found, stories)} {sign.cause}."


def _share(some: Sequence[object], stories: Sequence[Story]) -> str:
    return f" (likewise in {len(some):,} of {len(stories):,} stories)" if len(some) > 1 else ""


def _most(count: int, stories: Sequence[Story]) -> bool:
    return 2 * count > len(stories)


def commonest_length(stories: Sequence[Story]) -> int:
    counts = Counter(len(story.context) for story in stories)
    return max(sorted(counts), key=counts.__getitem__, default=0)
