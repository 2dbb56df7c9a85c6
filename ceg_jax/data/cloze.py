"""The Story Cloze test: a context and two endings, one of them right."""

from dataclasses import dataclass, replace

from ceg_jax.data.misreads import review
from ceg_jax.data.records import Story
from ceg_jax.data.story_fields import checked_story
from ceg_jax.data.tables import Row, read_table, whole_number
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

CONTEXT = ("InputSentence1", "InputSentence2", "InputSentence3", "InputSentence4")
ENDINGS = ("RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2")
_ANSWER = "AnswerRightEnding"


@dataclass(frozen=True, slots=True)
class ClozeItem:
    story: Story  # its ending is the right one
    endings: tuple[str, str]
    right: int  # 0 or 1


def read_cloze(path: Place) -> list[ClozeItem]:
    items = [_item(row) for row in read_table(path, (*CONTEXT, *ENDINGS, _ANSWER))]
    if not items:
        raise UserError(f"{path} holds no Story Cloze items.")
    review([replace(item.story, ending=ending) for item in items for ending in item.endings], with_endings=True)
    return items


def cloze_story(row: Row, with_endings: bool) -> Story:
    """Returns the row's context, with the right ending as the gold one.

    A test set without answers has contexts only.
    """
    if with_endings or _ANSWER in row:
        return _item(row).story
    return checked_story([row[column] for column in CONTEXT], None, row.origin, with_endings=False)


def _item(row: Row) -> ClozeItem:
    answer = whole_number(row, _ANSWER)
    if answer not in (1, 2):
        raise UserError(f"{row.origin}: {_ANSWER} must be 1 or 2, not {answer}.")
    context = [row[column] for column in CONTEXT]
    stories = [checked_story(context, row[column], row.origin, with_endings=True) for column in ENDINGS]
    return ClozeItem(stories[answer - 1], (row[ENDINGS[0]], row[ENDINGS[1]]), answer - 1)
