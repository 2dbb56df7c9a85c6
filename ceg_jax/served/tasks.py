"""What the served model is asked for: endings, events and ratings."""

import itertools
import random
import re
from collections.abc import Callable, Iterator, Sequence

from ceg_jax.data.records import SENTENCE_SLOT, Relation, Story, sentence_in_prompt
from ceg_jax.data.sentences import text_key
from ceg_jax.data.splits import HeldOut
from ceg_jax.errors import UserError
from ceg_jax.evaluation.sheets import SCALES
from ceg_jax.served.client import Answer, ServedModel
from ceg_jax.served.prompt import Chat
from ceg_jax.storage import Place


def draw_shots(train: Sequence[Story], scored: Sequence[Story], count: int, seed: int) -> list[Story]:
    """Draws training stories that are not among the scored stories, and hold none of their gold endings."""
    held_out, gold = HeldOut(scored), {text_key([story.ending or ""]) for story in scored}
    shuffled = random.Random(seed).sample(train, len(train))
    apart = (story for story in shuffled if not held_out.match(story))
    fair = (s for s in apart if gold.isdisjoint(text_key([sentence or ""]) for sentence in (*s.context, s.ending)))
    if len(shots := list(itertools.islice(fair, count))) < count:
        raise UserError(
            f"--shots={count} needs that many training stories apart from those that the model is asked about, and "
            f"there are {len(shots)}. Choose --split=test, or name other stories with --shots_from."
        )
    return shots


def ask_endings(model: ServedModel, stories: Sequence[Story], shots: Sequence[Story], folder: Place) -> list[Answer]:
    examples = [({"story": " ".join(shot.context)}, shot.ending or "") for shot in shots]
    chats = (model.prompt.chat({"story": " ".join(story.context)}, examples) for story in stories)
    return model.ask(chats, len(stories), folder)


def ask_events(
    model: ServedModel,
    stories: Sequence[Story],
    relations: Sequence[Relation],
    drawn: Callable[[Story], list[bool]],
    sees_ending: bool,
    folder: Place,
) -> list[Answer]:
    """Asks for the events that are `drawn`: by story, then sentence, then relation."""

    def chats() -> Iterator[Chat]:
        for story in stories:
            told = " ".join([*story.context, story.ending] if sees_ending and story.ending else story.context)
            for sentence, relation in itertools.compress(itertools.product(story.context, relations), drawn(story)):
                question = relation.prompt.replace(SENTENCE_SLOT, f'"{sentence_in_prompt(sentence)}"')
                yield model.prompt.chat({"story": told, "question": question})

    return model.ask(chats(), sum(sum(drawn(story)) for story in stories), folder)


def ask_ratings(model: ServedModel, items: Sequence[tuple[str, str]], folder: Place) -> list[Answer]:
    """Each item is a context and an ending. The text of a usable answer is one digit for each of SCALES."""
    chats = (model.prompt.chat({"story": context, "ending": ending}) for context, ending in items)
    return [answer if answer.fault else _ratings(answer.text) for answer in model.ask(chats, len(items), folder)]


def _ratings(text: str) -> Answer:
    """Each scale needs one rating, which is not part of 2.5, 1-3, 3/5 or "2 or 3"."""
    number = r"[\s*\"]*[:=][\s*\"]*(\d+(?:(?:[.,]| ?[/\u2013-] ?| (?:or|to|out of) )\d+)*)"
    found = [set(re.findall(scale + number, text, re.IGNORECASE)) for scale in SCALES]
    if all(len(own) == 1 and re.fullmatch(r"[123]( ?/ ?3| out of 3)?", min(own)) for own in found):
        return Answer("".join(min(own)[0] for own in found))
    return Answer("", "unreadable")
