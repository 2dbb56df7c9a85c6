"""Packing sequences for a causal decoder so that what they start with in common is computed once.

A story's sequences are sorted, and each adds to its row only the tokens in which it differs from the one before. So a
row holds trees in depth-first order, and a token is seen by the run of slots that follows it.
"""

from collections.abc import Callable

import numpy as np
from flax import struct

from ceg_jax.batching.packing import NOTHING, Array, Segments
from ceg_jax.batching.ragged import Ragged


@struct.dataclass
class PrefixTrees:
    """All are [packs, rows, length]."""

    ids: Array
    positions: Array
    stories: Array
    last_reader: Array  # the last column of its row that attends to the slot


def pack_prefixes(
    segments: Segments, sequences: Ragged, packs: int, row_length: int, rounded: Callable[[int], int]
) -> tuple[PrefixTrees, np.ndarray]:
    """Also returns each token's slot in its pack's rows, as [sequences, the longest]. `rounded` chooses the rows."""
    lengths = sequences.lengths()
    positions = np.arange(lengths.max())
    tokens = np.full((len(lengths), len(positions)), NOTHING, np.int32)
    tokens[positions < lengths[:, None]] = sequences.values
    # Big-endian bytes sort as the numbers do, and far sooner than column by column.
    keys = (np.column_stack([segments.packs, segments.stories, tokens]) + 1).astype(">u4")
    order = np.argsort(keys.view(f"V{keys[0].nbytes}").ravel(), kind="stable")
    keys, tokens, lengths, pack = keys[order], tokens[order], lengths[order], segments.packs[order]
    common = np.logical_and.accumulate(keys[1:] == keys[:-1], axis=1)[:, 2:].sum(axis=1)
    starts, shared = _in_rows(pack, lengths, np.minimum([0, *common], lengths), row_length)

    shape = packs, rounded(-(-int((starts + lengths - shared).max()) // row_length)), row_length
    is_real, first = positions < lengths[:, None], (pack * shape[1] * row_length)[:, None]
    is_new = is_real & (positions >= shared[:, None])
    slots = np.maximum.accumulate(np.where(is_new, first + (starts - shared)[:, None] + positions, 0))

    def filled(values: np.ndarray, padding: int) -> np.ndarray:
        array = np.full(shape, padding, np.int32)
        array.flat[slots[is_new]] = np.broadcast_to(values, slots.shape)[is_new]
        return array

    last_reader = np.arange(np.prod(shape))
    np.maximum.at(last_reader, slots[is_real], slots[np.arange(len(slots)), lengths - 1].repeat(lengths))
    trees = PrefixTrees(
        ids=filled(tokens, 0),
        positions=filled(positions, 0),
        stories=filled(segments.stories[order, None], NOTHING),
        last_reader=(last_reader % row_length).reshape(shape).astype(np.int32),
    )
    return trees, np.where(is_real, slots - first, 0)[np.argsort(order)].astype(np.int32)


def _in_rows(packs: np.ndarray, lengths: np.ndarray, common: np.ndarray, row_length: int) -> tuple[Array, Array]:
    """Returns where each sequence's own tokens start in its pack, and how many it shares. A new row shares none."""
    placed, end, row_end, current = [], 0, 0, NOTHING
    for pack, length, shared in zip(packs.tolist(), lengths.tolist(), common.tolist(), strict=True):
        if pack != current:
            current, end, row_end = pack, 0, row_length
        elif end + length - shared > row_end:
            shared, end, row_end = 0, row_end, row_end + row_length
        placed.append((end, shared))
        end += length - shared
    starts, shares = np.array(placed).T
    return starts, shares
