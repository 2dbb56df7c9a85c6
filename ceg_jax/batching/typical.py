"""Stand-ins for text that is not written yet."""

import numpy as np

from ceg_jax.batching.ragged import Ragged, offsets_of

# Mean and standard deviation in tokens, of ROCStories as labelled by a BART-base teacher.
ENDING_LENGTH = (11.4, 2.8)
EVENT_LENGTH = (6.5, 1.9)
FILLER = 4  # the first token that is not special


def typical_lengths(length: tuple[float, float], count: int, most: np.ndarray | int) -> np.ndarray:
    """The tokens that the search would write, the closing one included."""
    words = np.maximum(2, np.random.default_rng(0).normal(*length, count).round().astype(np.int64))
    return np.minimum(words + 1, most)


def filler(lengths: np.ndarray) -> Ragged:
    return Ragged(np.full(lengths.sum(), FILLER, np.int32), offsets_of(lengths))
