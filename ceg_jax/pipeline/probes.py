"""Two tests of a model beyond its endings: its events against GLUCOSE's key, and Story Cloze."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

from ceg_jax.data.answer_key import KeyItem
from ceg_jax.data.cloze import ClozeItem
from ceg_jax.data.examples import Question, Text
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.model.ceg import Params
from ceg_jax.model.saved import ModelSpec
from ceg_jax.pipeline import texts
from ceg_jax.pipeline.generation import Generator


def answerable(items: Sequence[KeyItem], spec: ModelSpec) -> list[KeyItem]:
    """The items of the model's relations, about a sentence that it reads."""
    names = {relation.name for relation in spec.relations}
    return [i for i in items if i.relation in names and (spec.reads_ending or i.sentence < len(i.story) - 1)]


def key_texts(items: Sequence[KeyItem], spec: ModelSpec) -> list[Text]:
    """Neighbouring items of one story share its encoding."""
    relations = {relation.name: relation for relation in spec.relations}
    found = []
    for story, group in itertools.groupby(items, lambda item: item.story):
        asked = list(group)
        questions = [Question(story[item.sentence], relations[item.relation]) for item in asked]
        found.append(Text(story if spec.reads_ending else story[:-1], questions, None, asked[0].origin))
    return found


def answer_key(asked: Sequence[Text], spec: ModelSpec, params: Params, options: DecodeOptions) -> list[str]:
    generator = Generator(spec, params, options, len(asked))
    return list(itertools.chain(*generator.events(asked, lambda text: text, "events")))


@dataclass(frozen=True)
class Accuracy:
    """In percent, with its 95% Wilson interval. A tie counts as wrong."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, right: Sequence[bool]) -> "Accuracy":
        count, share, z = len(right), sum(right) / len(right), NormalDist().inv_cdf(0.975)
        centre = (share + z**2 / (2 * count)) / (1 + z**2 / count)
        half = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
        return cls(100 * share, 100 * max(centre - half, 0), 100 * min(centre + half, 1))


def check_cloze(items: Sequence[ClozeItem], spec: ModelSpec) -> None:
    texts.check_fit((texts.for_generation(item.story, spec) for item in items), spec)
    texts.check_fit((Text((), (), end, item.story.origin) for item in items for end in item.endings), spec)


def cloze_accuracy(
    items: Sequence[ClozeItem], spec: ModelSpec, params: Params, options: DecodeOptions
) -> dict[str, Accuracy]:
    """By each ending's log-probability for each token (`mean`), and in all (`sum`), which favours the shorter."""
    generator = Generator(spec, params, options, len(items))
    by_mean, by_sum = [], []
    for item, scores in zip(items, generator.likelihoods([(i.story, i.endings) for i in items]), strict=True):
        (right, right_tokens), (wrong, wrong_tokens) = scores[item.right], scores[1 - item.right]
        by_mean.append(right / right_tokens > wrong / wrong_tokens)
        by_sum.append(right > wrong)
    return {"mean": Accuracy.of(by_mean), "sum": Accuracy.of(by_sum)}
