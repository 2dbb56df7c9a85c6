"""Stand-ins for what is not at hand: text at typical lengths, and weights."""

import dataclasses

import jax
import numpy as np

from ceg_jax.data.examples import Examples
from ceg_jax.data.ragged import Ragged, offsets_of, spans
from ceg_jax.data.tokens import BOS, EOS
from ceg_jax.model.ceg import Params, param_shapes
from ceg_jax.model.config import ModelConfig

# Mean and standard deviation in tokens, of ROCStories as labelled by a BART-base teacher.
STORY_PACE = (10.4, 1.7)  # a story's own mean sentence length
SENTENCE_SPREAD = 2.4
ENDING_LENGTH = (11.4, 2.8)
EVENT_LENGTH = (6.5, 1.9)
PROMPT_WORDING = (5, 6, 5, 7, 5, 5, 6, 7, 7, 6)  # for each relation, the tokens around the sentence
FILLER = 4  # the first token that is not special


def synthetic(stories: int, vocab_size: int) -> Examples:
    """Random tokens, at the lengths of real stories."""
    random = np.random.default_rng(0)

    def words(length: tuple[float, float]) -> list[int]:
        return random.integers(4, vocab_size, max(2, round(random.normal(*length)))).tolist()

    contexts, endings, events = [], [], []
    prompt_lengths: list[int] = []
    for _ in range(stories):
        pace = random.normal(*STORY_PACE)
        sentences = [words((pace, SENTENCE_SPREAD)) for _ in range(4)]
        contexts.append([token for sentence in sentences for token in (*sentence, EOS)])
        endings.append([EOS, BOS, *words(ENDING_LENGTH), EOS])
        prompts = [[EOS, BOS, *sentence[:-1], *[4] * wording] for sentence in sentences for wording in PROMPT_WORDING]
        events += [[*prompt, *words(EVENT_LENGTH), EOS] for prompt in prompts]
        prompt_lengths += map(len, prompts)
    counts = np.full(stories, 4 * len(PROMPT_WORDING))
    return Examples(Ragged.of(contexts), Ragged.of(endings), Ragged.of(events), np.array(prompt_lengths), counts)


def random_weights(config: ModelConfig, scale: float = 0.02) -> Params:
    random = np.random.default_rng(0)
    return jax.tree.map_with_path(
        lambda path, shape: scale * random.standard_normal(shape.shape, np.float32) + (path[-1].key == "scale"),
        param_shapes(config),
    )


def typical_lengths(length: tuple[float, float], count: int, most: np.ndarray | int) -> np.ndarray:
    """The tokens that the search would write, the closing </s> included."""
    words = np.maximum(2, np.random.default_rng(0).normal(*length, count).round().astype(np.int64))
    return np.minimum(words + 1, most)


def filler(lengths: np.ndarray) -> Ragged:
    return Ragged(np.full(lengths.sum(), FILLER, np.int32), offsets_of(lengths))


def with_events(prompts: Examples, lengths: np.ndarray) -> Examples:
    """Continues each prompt with an event of the given length."""
    return dataclasses.replace(prompts, events=Ragged.zipped(prompts.events, filler(lengths)))


def prompts_of(examples: Examples, stories: np.ndarray) -> Examples:
    """The chosen stories, with each event cut back to its prompt."""
    counts = examples.event_counts[stories]
    events = spans(offsets_of(examples.event_counts)[stories], counts)
    lengths = examples.prompt_lengths[events]
    prompts = Ragged(examples.events.values[spans(examples.events.offsets[events], lengths)], offsets_of(lengths))
    return Examples(examples.contexts.take(stories), examples.endings.take(stories), prompts, lengths, counts)
