"""The stories that a benchmark works on, as tokens."""

import argparse
import dataclasses

import numpy as np

from ceg_jax.ceg.examples import Examples, Text, tokenise
from ceg_jax.ceg.pretrained import Pretrained
from ceg_jax.ceg.relations import PAPER_RELATIONS, events_for
from ceg_jax.data.labels import PAPER_NAMES
from ceg_jax.data.stories import read_stories
from ceg_jax.errors import UserError
from ceg_jax.hardware.workload import synthetic
from ceg_jax.nn.bart import BartConfig

SIZES = {
    "tiny": BartConfig(512, 32, 1, 1, 2, 2, 64, 64),
    "base": BartConfig(),
    "large": BartConfig(50265, 1024, 12, 12, 16, 16, 4096, 4096),
}

SYNTHETIC_STORIES = 2048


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


def from_file(path: str, pretrained: str) -> Examples:
    source = read_stories(path)
    if not source.labelled:
        raise UserError(f"{path} has no events. A run writes stories that do into labelled/.")
    stories, bart = source.split("all"), Pretrained.open(pretrained)
    if not (labelled := [story for story in stories if story.is_labelled]):
        raise UserError(f"No story of {path} has all its events. Label some without data.max_events_per_story.")
    ordered = (dataclasses.replace(story, events=events_for(story, PAPER_NAMES, PAPER_NAMES)) for story in labelled)
    texts = (Text.of_story(story, PAPER_RELATIONS) for story in ordered)
    return tokenise(texts, bart.tokenizer, bart.bart.max_position_embeddings)
