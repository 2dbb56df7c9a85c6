"""Stand-ins for what is not at hand: text at typical lengths, and weights."""

import jax
import numpy as np
import tokenizers
from jax.sharding import Mesh

from ceg_jax.batching.ragged import Ragged, offsets_of, spans
from ceg_jax.ceg.config import ModelConfig
from ceg_jax.ceg.examples import BOS, EOS, BartTokenizer, Examples
from ceg_jax.ceg.family import CegFamily
from ceg_jax.ceg.writer import CegWriter
from ceg_jax.decoding.writer import ENDING_LENGTH, EVENT_LENGTH, Devices
from ceg_jax.family.base import Family
from ceg_jax.nn.ops import rounded_weights
from ceg_jax.settings import DecodeOptions
from ceg_jax.storage.tensors import Params

# Mean and standard deviation in tokens, of ROCStories.
STORY_PACE = (10.4, 1.7)  # a story's own mean sentence length
SENTENCE_SPREAD = 2.4
PROMPT_WORDING = (5, 6, 5, 7, 5, 5, 6, 7, 7, 6)  # for each relation, the tokens around the sentence


def synthetic(stories: int, vocab_size: int) -> Examples:
    """Draws random tokens, at the lengths of real stories."""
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


def untokenised(config: ModelConfig) -> CegFamily:
    """Makes a spec for examples that are tokens already."""
    return CegFamily(config, BartTokenizer(tokenizers.Tokenizer(tokenizers.models.BPE())))


def random_weights(spec: Family, scale: float = 0.02) -> Params:
    random = np.random.default_rng(0)
    return jax.tree.map_with_path(
        lambda path, shape: scale * random.standard_normal(shape.shape, np.float32) + (path[-1].key == "scale"),
        spec.param_shapes(),
    )


def prompts_of(examples: Examples, stories: np.ndarray) -> Examples:
    """Returns the chosen stories, with each event cut back to its prompt."""
    counts = examples.event_counts[stories]
    events = spans(offsets_of(examples.event_counts)[stories], counts)
    lengths = examples.prompt_lengths[events]
    prompts = Ragged(examples.events.values[spans(examples.events.offsets[events], lengths)], offsets_of(lengths))
    return Examples(examples.contexts.take(stories), examples.endings.take(stories), prompts, lengths, counts)


def writer_on(mesh: Mesh, config: ModelConfig, params: Params, options: DecodeOptions, stories: int) -> CegWriter:
    params = jax.device_put(params, jax.NamedSharding(mesh, jax.P()))
    return untokenised(config).writer(Devices(rounded_weights(params, config.compute), mesh), options, stories)
