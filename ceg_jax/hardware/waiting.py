"""How long the devices wait for the host in a stage, with a warm compile cache.

These are estimates. The rates, in seconds, are fitted to `benchmarks.waiting`: CEG on BART-base and two Zen 3 cores.
"""

from collections.abc import Sequence

import jax

from ceg_jax.data.records import Story
from ceg_jax.training.loop import SECONDS_BETWEEN_CHECKPOINTS
from ceg_jax.training.step import Stage

READING_AN_EXAMPLE = 1.5e-4
TOKENISING_A_TOKEN = 2.5e-7
TRACING_A_STEP = 1.5
TRACING_A_DECODER = 4.0  # all its programs, at all their shapes
LOADING_A_BYTE, COPYING_A_BYTE, WRITING_A_BYTE = 1e-8, 2e-10, 5e-9
DECODING_AN_EVENT, DECODING_AN_ENDING = 1e-5, 2e-4  # tokenising, packing, turning into text, and scoring


def training_wait(stage: Stage, least_seconds: float, dev_passes: int) -> float:
    """Only the last checkpoint and the model are waited for whole. The others and the best weights are only copied."""
    batches, state = stage.batches, stage.abstract_state()
    weights, whole = (sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) for tree in (state.params, state))
    by_step = batches.steps // (stage.settings.checkpoint_every or batches.steps)
    saves = max(by_step, least_seconds // SECONDS_BETWEEN_CHECKPOINTS)
    return (
        len(batches.packer.examples) * READING_AN_EXAMPLE
        + batches.packer.tokens * TOKENISING_A_TOKEN
        + len(batches.shapes) * TRACING_A_STEP
        + weights * LOADING_A_BYTE
        + (saves * whole + dev_passes * weights) * COPYING_A_BYTE
        + (whole + weights) * WRITING_A_BYTE
    )


def decoding_wait(stories: Sequence[Story], relations: int, *, with_endings: bool) -> float:
    events = relations * sum(len(story.context) for story in stories)
    return TRACING_A_DECODER + events * DECODING_AN_EVENT + with_endings * len(stories) * DECODING_AN_ENDING
