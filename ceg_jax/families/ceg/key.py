"""Asking a model for the events of GLUCOSE's test key."""

import itertools
from collections.abc import Sequence

from ceg_jax.data.answer_key import KeyItem
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.families.ceg.decoding.stories import EventGenerator
from ceg_jax.families.ceg.examples import Question, Text
from ceg_jax.families.ceg.family import CegFamily
from ceg_jax.nn.tensors import Params


def answerable(items: Sequence[KeyItem], spec: CegFamily) -> list[KeyItem]:
    """The items of the model's relations, about a sentence that it reads."""
    names = {relation.name for relation in spec.relations}
    return [i for i in items if i.relation in names and (spec.reads_ending or i.sentence < len(i.story) - 1)]


def key_texts(items: Sequence[KeyItem], spec: CegFamily) -> list[Text]:
    """Neighbouring items of one story share its encoding."""
    relations = {relation.name: relation for relation in spec.relations}
    found = []
    for story, group in itertools.groupby(items, lambda item: item.story):
        asked = list(group)
        questions = [Question(story[item.sentence], relations[item.relation]) for item in asked]
        found.append(Text(story if spec.reads_ending else story[:-1], questions, None, asked[0].origin))
    return found


def answer_key(asked: Sequence[Text], spec: CegFamily, params: Params, options: DecodeOptions) -> list[str]:
    generator = EventGenerator(spec, params, options, len(asked))
    return list(itertools.chain(*generator.events(asked, lambda text: text, "events")))
