"""Stories whose sentences we must find ourselves: plain text, a column of text, a typed story."""

import itertools
import logging
import re
from collections.abc import Sequence

from ceg_jax.data import limits
from ceg_jax.data.lines import read_lines, tidy
from ceg_jax.data.misreads import USUAL_CONTEXT, refuse_habits
from ceg_jax.data.records import Story
from ceg_jax.data.sentences import ends_with_stop, split_sentences
from ceg_jax.data.story_fields import checked_sentences, checked_story
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

logger = logging.getLogger(__name__)

_RULE = re.compile(r"[-=*_#~ ]+")
_ONE_A_LINE = "Put each whole story on one line, with a full stop and a space, or a tab, between its sentences."


def plain_stories(path: Place, with_endings: bool) -> list[Story]:
    blocks: list[list[Story]] = [[]]  # the lines between blank lines
    for number, line in enumerate(read_lines(path), start=1):
        origin = f"{path}, row {number}"
        if not line.strip():
            blocks.append([])
        elif _RULE.fullmatch(line.strip()):
            raise UserError(f"{origin}: {line.strip()[:20]!r} is a dividing line, not a story. {_ONE_A_LINE}")
        else:
            blocks[-1].append(whole_story(line, origin))
    stories = list(itertools.chain(*blocks))
    refuse_habits(stories)
    _refuse_broken_lines(list(filter(None, blocks)))
    return [with_last_as_ending(story) if with_endings else story for story in stories]


def whole_story(text: str, origin: str) -> Story:
    """Takes all of the text as context. A tab ends a sentence, with or without a full stop."""
    limits.check_length(text.strip(), limits.MAX_STORY_CHARACTERS, "the story", origin)
    fields = list(filter(None, map(tidy, text.split("\t"))))
    # With a tab for each boundary of a usual context, the writer has done the splitting.
    sentences = fields if len(fields) >= USUAL_CONTEXT else [s for field in fields for s in split_sentences(field)]
    limits.check_context_size(len(sentences) - 1, origin)
    return Story(checked_sentences(sentences, origin), origin=origin)


def with_last_as_ending(story: Story) -> Story:
    if len(story.context) == 1:
        raise UserError(f"{story.origin}: found one sentence, and a story needs a context and an ending. {_ONE_A_LINE}")
    return checked_story(story.context[:-1], story.context[-1], story.origin, with_endings=True)


def _refuse_broken_lines(blocks: Sequence[Sequence[Story]]) -> None:
    """Refuses stories that run over several lines, wrapped or a sentence a line."""
    lines = sum(map(len, blocks))
    cut = [pair for block in blocks for pair in itertools.pairwise(block) if not ends_with_stop(pair[0].context[-1])]
    # A few real stories lack their last full stop, and some files lack them all.
    is_habit = 4 * len(cut) >= lines > 0 and all(ends_with_stop(block[-1].context[-1]) for block in blocks)
    doubted = False
    for line, following in cut:
        carries_on = following.context[0][0].islower() and not "".join(line.context).islower()
        message = f"{line.origin}: the line stops at {line.context[-1][-40:]!r}, and seems to go on in the next."
        make_one_story = len(line.context) + len(following.context) - 1 <= USUAL_CONTEXT + 2
        if (carries_on and make_one_story) or (is_habit and 1 < len(line.context) <= USUAL_CONTEXT - 1):
            raise UserError(f"{message} {_ONE_A_LINE}")
        if carries_on and not doubted:
            doubted = True
            logger.warning(f"{message} Both are long enough, so they are read as two stories.")
    sizes = (sum(len(line.context) for line in block) if len(block) > 1 else 0 for block in blocks)
    if len(blocks) > 1 and all(USUAL_CONTEXT - 1 <= size <= USUAL_CONTEXT + 1 for size in sizes):
        raise UserError(
            f"{blocks[0][0].origin}: each group of lines between blank lines looks like one story. {_ONE_A_LINE}"
        )
