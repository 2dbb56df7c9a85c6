"""The stories that a benchmark works on, as tokens."""

import argparse

import numpy as np

from ceg_jax.data.examples import Examples, Text, tokenise
from ceg_jax.data.ragged import Ragged
from ceg_jax.data.relations import PAPER_RELATIONS
from ceg_jax.data.stories import check_event_counts, read_stories
from ceg_jax.data.tokens import BOS, EOS
from ceg_jax.errors import UserError
from ceg_jax.model.config import BartConfig
from ceg_jax.model.pretrained import Pretrained

SIZES = {
    "tiny": BartConfig(512, 32, 1, 1, 2, 2, 64, 64),
    "base": BartConfig(),
    "large": BartConfig(50265, 1024, 12, 12, 16, 16, 4096, 4096),
}

SYNTHETIC_STORIES = 2048

# Mean and standard deviation in tokens, of ROCStories as labelled by a BART-base teacher.
STORY_PACE = (10.4, 1.7)  # a story's own mean sentence length
SENTENCE_SPREAD = 2.4
ENDING_LENGTH = (11.4, 2.8)
EVENT_LENGTH = (6.5, 1.9)
PROMPT_WORDING = (5, 6, 5, 7, 5, 5, 6, 7, 7, 6)  # for each relation, the tokens around the sentence


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", help="labelled stories (default: random tokens at the lengths of real stories)")
    parser.add_argument("--pretrained", default="facebook/bart-base", help="whose tokenizer reads --data")


def load(data: str | None, pretrained: str, bart: BartConfig) -> Examples:
    if data is None:
        return synthetic(SYNTHETIC_STORIES, bart.vocab_size)
    examples = from_file(data, pretrained)
    if np.ptp(examples.event_counts):
        raise UserError(f"The stories of {data} differ in their number of sentences, which the peers cannot pad.")
    for part in (examples.contexts, examples.endings, examples.events):
        part.values[:] %= bart.vocab_size  # the weights are random, so only the lengths matter
    return examples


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


def from_file(path: str, pretrained: str) -> Examples:
    source = read_stories(path)
    if not source.labelled:
        raise UserError(f"{path} has no events. A run writes stories that do into labelled/.")
    stories, bart = source.split("all"), Pretrained.open(pretrained)
    check_event_counts(stories, PAPER_RELATIONS)
    texts = (Text.of_story(story, PAPER_RELATIONS) for story in stories)
    return tokenise(texts, bart.tokenizer, bart.bart.max_position_embeddings)
