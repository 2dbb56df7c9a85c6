"""The Story Cloze test: a context and two endings, one of them right."""

from dataclasses import dataclass
from pathlib import Path

from ceg_jax.data.records import Story
from ceg_jax.data.story_files import checked_story
from ceg_jax.data.tables import Row, read_table, whole_number
from ceg_jax.errors import UserError

_CONTEXT = ("InputSentence1", "InputSentence2", "InputSentence3", "InputSentence4")
_ENDINGS = ("RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2")
_ANSWER = "AnswerRightEnding"


@dataclass(frozen=True, slots=True)
class ClozeItem:
    story: Story  # its ending is the right one
    endings: tuple[str, str]
    right: int  # 0 or 1


def read_cloze(path: Path) -> list[ClozeItem]:
    items = [_item(row) for row in read_table(path, (*_CONTEXT, *_ENDINGS, _ANSWER))]
    if not items:
        raise UserError(f"{path} holds no Story Cloze items.")
    return items


def _item(row: Row) -> ClozeItem:
    answer = whole_number(row, _ANSWER)
    if answer not in (1, 2):
        raise UserError(f"{row.origin}: {_ANSWER} must be 1 or 2, not {answer}.")
    context = [row[column] for column in _CONTEXT]
    stories = [checked_story(context, row[column], row.origin, with_endings=True) for column in _ENDINGS]
    return ClozeItem(stories[answer - 1], (row[_ENDINGS[0]], row[_ENDINGS[1]]), answer - 1)
