"""Decoding to given lengths, whatever the weights would write: for estimates and timings."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from ceg_jax.batching.batches import Division
from ceg_jax.batching.ragged import Ragged
from ceg_jax.batching.typical import ENDING_LENGTH, EVENT_LENGTH, filler, typical_lengths
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.decoding.writer import TokenLists
from ceg_jax.families.ceg.config import ModelConfig
from ceg_jax.families.ceg.decoding.writer import TokenWriter
from ceg_jax.families.ceg.examples import Examples
from ceg_jax.families.ceg.flops import training_flops
from ceg_jax.families.ceg.packer import EventPacker


@dataclass(frozen=True)
class Workload:
    """A batch of prompts, and the tokens that each event and ending is taken to have."""

    prompts: Examples
    event_lengths: np.ndarray
    ending_lengths: np.ndarray

    @classmethod
    def typical(cls, prompts: Examples, options: DecodeOptions) -> "Workload":
        events = typical_lengths(EVENT_LENGTH, len(prompts.events), options.max_new_tokens)
        return cls(prompts, events, typical_lengths(ENDING_LENGTH, len(prompts), options.max_new_tokens))

    def write(self, with_writer: TokenWriter, config: ModelConfig) -> tuple[TokenLists, list[Any]]:
        """Returns the events, and each story's endings."""
        reading = with_writer.write_events(self.prompts, self.event_lengths)
        if not config.writes_endings:
            return reading.events, []
        return reading.events, with_writer.write_endings(reading, with_writer.remember(reading), self.ending_lengths)

    def flop(self, config: ModelConfig, options: DecodeOptions) -> float:
        def forward(event_copies: int, ending_copies: int) -> float:
            examples = with_events(self.prompts, self.event_lengths * event_copies)
            examples = dataclasses.replace(examples, endings=filler(self.ending_lengths * ending_copies))
            packer = EventPacker(examples, Division.of(len(examples)), with_text=config.reads_text)
            return training_flops(config, packer.batch(np.arange(len(examples)))) / 3

        # Only the best of an event's beams goes on to the encoder.
        other_beams = forward(options.event_beams, 0) - forward(1, 0)
        return forward(1, max(options.beams, options.samples) * config.writes_endings) + other_beams


def with_events(prompts: Examples, lengths: np.ndarray) -> Examples:
    """Continues each prompt with an event of the given length."""
    return dataclasses.replace(prompts, events=Ragged.zipped(prompts.events, filler(lengths)))
