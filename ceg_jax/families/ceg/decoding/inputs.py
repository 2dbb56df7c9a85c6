"""Packing for decoding. Sizes are rounded up coarsely, so that a long job compiles only a few times."""

from collections.abc import Sequence

import numpy as np

from ceg_jax.batching.packing import NOTHING, Array, Members, Placement, Tokens, round_up
from ceg_jax.batching.ragged import Ragged, offsets_of, spans
from ceg_jax.decoding.search import Items
from ceg_jax.families.ceg.decoding.continuation import Prompts
from ceg_jax.families.ceg.decoding.programs import Candidates
from ceg_jax.families.ceg.tokens import EOS, PAD

ROW_LENGTH = 128
CONTEXT_TOKENS_PER_STORY = 64


def next_size(needed: int) -> int:
    """The next of ... 16, 18, 20 ... 32, 36, 40 ...: eight sizes to each doubling."""
    return round_up(max(needed, 1), 2 ** max(needed.bit_length() - 4, 0))


def pack_contexts(members: Members, contexts: Ragged, packs: int, stories_per_pack: int) -> Tokens:
    lengths = contexts.lengths()
    length = round_up(int(np.bincount(members.packs, lengths).max()), CONTEXT_TOKENS_PER_STORY * stories_per_pack)
    return Placement.in_one_row(members, lengths, length).fill(contexts.values, packs, 1)


def pack_rows(members: Members, sequences: Ragged, packs: int) -> Tokens:
    placement = _place(members, sequences.lengths())
    return placement.fill(sequences.values, packs, next_size(placement.rows))


def pack_prompts(
    members: Members, prompts: Ragged, limits: np.ndarray, seeds: np.ndarray, shape: tuple[int, int]
) -> Prompts:
    """`shape` is the packs and the items in each. The other arguments have an entry for each member.

    A prompt whose limit is 0 is only read: the search keeps no room for it.
    """
    lengths = prompts.lengths()
    stems, continued = _place(members, lengths - 1), lengths * (limits > 0)
    longest = round_up(int(continued.max(initial=1)), 16)
    if lengths.max() == 2:  # endings: only the start tokens
        stems, longest = Placement.in_one_row(members, lengths - 1, shape[1]), 2
    aligned = np.full((len(prompts), longest), NOTHING, np.int32)
    aligned[np.arange(longest) >= longest - continued[:, None]] = prompts.values[(limits > 0).repeat(lengths)]
    return Prompts(
        items=Items(
            prompts=_by_item(members, aligned, shape, NOTHING),
            limits=_by_item(members, limits.astype(np.int32), shape, 0),
            seeds=_by_item(members, seeds.astype(np.uint32), shape, 0),
        ),
        stems=stems.fill(prompts.values[spans(prompts.offsets[:-1], lengths - 1)], shape[0], next_size(stems.rows)),
        starts=_by_item(members, stems.starts.astype(np.int32), shape, 0),
        stories=_by_item(members, members.stories.astype(np.int32), shape, NOTHING),
    )


def state_slots(members: Members, prompts: Prompts, counts: np.ndarray, steps: int) -> Ragged:
    """Where each event's states lie among those that `repack_states` takes: its stem, then the tokens fed in.

    `counts` is [events, 2]: how many there are of each.
    """
    item = (members.packs, members.numbers)
    first_steps = prompts.stems.ids[0].size + members.numbers * steps
    starts = np.stack([prompts.starts[item], first_steps], axis=1).ravel()
    return Ragged(spans(starts, counts.ravel()), offsets_of(counts.sum(axis=1)))


def pack_candidates(members: Members, endings: Ragged, hidden_events: Sequence[int], packs: int) -> Candidates:
    lengths = endings.lengths()
    filled = np.arange(round_up(int(lengths.max()), 16)) < lengths[:, None]
    ids = np.full(filled.shape, EOS, np.int32)
    ids[filled] = endings.values
    # The likelihood is of the ending and its closing </s>: not of <s>, nor of training's second </s>.
    scored = np.roll(filled, -1, axis=1)
    scored[:, [0, -1]] = False
    shape = (packs, next_size(int(members.numbers.max()) + 1))
    return Candidates(
        ids=_by_item(members, ids, shape, PAD),
        targets=_by_item(members, np.where(scored, np.roll(ids, -1, axis=1), NOTHING).astype(np.int32), shape, NOTHING),
        stories=_by_item(members, members.stories.astype(np.int32), shape, NOTHING),
        hidden_events=_by_item(members, np.array(hidden_events, np.int32), shape, NOTHING),
    )


def _place(members: Members, lengths: np.ndarray) -> Placement:
    return Placement.in_rows(members, lengths, round_up(int(lengths.max()), ROW_LENGTH))


def _by_item(members: Members, values: np.ndarray, shape: tuple[int, int], padding: int) -> Array:
    array = np.full((*shape, *values.shape[1:]), padding, values.dtype)
    array[members.packs, members.numbers] = values
    return array
