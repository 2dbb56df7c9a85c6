"""Writing the events and endings of one batch of stories, on this host's devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ceg_jax.batching.batches import Division
from ceg_jax.batching.packing import NOTHING, Members
from ceg_jax.batching.ragged import Ragged, offsets_of
from ceg_jax.decoding.devices import Devices
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.decoding.search import Strategy
from ceg_jax.decoding.writer import TokenLists, ending_strategy, in_groups, sampling_seeds
from ceg_jax.families.ceg.config import ModelConfig
from ceg_jax.families.ceg.decoding import inputs, programs
from ceg_jax.families.ceg.decoding.continuation import Prompts
from ceg_jax.families.ceg.examples import Examples
from ceg_jax.families.ceg.tokens import BOS, EOS
from ceg_jax.nn.bart.stacks import States


@dataclass(frozen=True)
class Reading:
    """A batch of stories, once its events are written."""

    examples: Examples
    stories: Members
    context: States
    events: TokenLists  # of all the stories, in order
    event_members: Members
    prompts: Prompts | None = None
    event_states: Any = None  # of the stems, and of the steps
    state_counts: Any = None  # each event's, of either kind


class TokenWriter:
    """Examples go in with prompts; tokens come out."""

    def __init__(self, config: ModelConfig, devices: Devices, options: DecodeOptions, batch_size: int) -> None:
        self._config, self._call, self._options = config, devices.call, options
        self._division = Division.of(batch_size, devices.mesh.size)
        self._steps = min(options.max_new_tokens, config.bart.max_position_embeddings - 1)

    def write_events(self, examples: Examples, lengths: np.ndarray | None = None) -> Reading:
        """An event that is there already is read, not written.

        `lengths` caps each event on its own, which lets a benchmark do real work with random weights.
        """
        packs, per_pack = self._division.packs, self._division.stories_per_pack
        table = np.pad(np.arange(len(examples)), (0, packs * per_pack - len(examples)), constant_values=NOTHING)
        stories = Members.of_stories(table.reshape(packs, per_pack))
        contexts = inputs.pack_contexts(stories, examples.contexts, packs, per_pack)
        context = self._call(programs.encode_context, contexts, config=self._config)
        members = stories.expand(offsets_of(examples.event_counts), examples.event_counts)
        if not len(examples.events):
            return Reading(examples, stories, context, [], members)

        # An event may not run off the end of the position table.
        room = self._config.bart.max_position_embeddings - examples.prompt_lengths + 1 - self._options.release_positions
        limits = np.clip(room, 1, self._steps if lengths is None else np.minimum(lengths, self._steps))
        given = examples.events.take(np.arange(len(limits)), skip=examples.prompt_lengths)
        limits = np.where(given.lengths(), 0, limits)
        items = inputs.next_size(per_pack * int(examples.event_counts.max()))
        prompts = inputs.pack_prompts(members, examples.events, limits, np.zeros((len(limits), 2)), (packs, items))
        strategy = Strategy(self._steps, self._options.event_beams, end=EOS)
        release = self._options.release_positions
        primed, stems = self._call(programs.read_prompts, context, prompts, config=self._config)
        written, steps = self._call(
            programs.write_events, primed, prompts.items, config=self._config, strategy=strategy, release=release
        )
        events = written.lists((members.packs, members.numbers))
        counts = np.stack([examples.events.lengths() - 1, list(map(len, events))], axis=1)
        events = [own or given[number].tolist() for number, own in enumerate(events)]
        return Reading(examples, stories, context, events, members, prompts, (stems, steps), counts)

    def remember(self, reading: Reading) -> States:
        """The memory that the generation decoder attends to."""
        if reading.prompts is None:
            return reading.context
        members, packs = reading.event_members, self._division.packs
        if self._config.reads_text:
            texts = inputs.pack_rows(members, Ragged.of(reading.events), packs)
            return self._call(programs.remember_texts, reading.context, texts, config=self._config)
        slots = inputs.pack_rows(
            members, inputs.state_slots(members, reading.prompts, reading.state_counts, self._steps), packs
        )
        states = self._call(programs.repack_states, reading.event_states, slots)
        return self._call(programs.remember_states, reading.context, states, config=self._config)

    def choices(self, reading: Reading, memory: States) -> list[list[list[Any]]]:
        """Each story's events' scores, and the places of those that were kept. Empty if the model scores none."""
        if memory.layout.bias is None:
            return []
        first, members = reading.context.vectors.shape[2], reading.event_members
        layout = jax.tree.map(lambda array: np.asarray(array)[:, 0, first:], memory.layout)
        packs, slots = np.nonzero(layout.sequences != NOTHING)
        slot_of = np.zeros_like(layout.sequences)
        slot_of[packs, layout.sequences[packs, slots]] = slots
        at, counts = (members.packs, slot_of[members.packs, members.numbers]), reading.examples.event_counts.tolist()
        kept = [np.flatnonzero(own).tolist() for own in in_groups(layout.stories[at] != NOTHING, counts)]
        return [in_groups(layout.bias[at].tolist(), counts), kept]

    def write_endings(
        self, reading: Reading, memory: States, lengths: np.ndarray | None = None, options: DecodeOptions | None = None
    ) -> list[TokenLists]:
        """Each story's ending, or its samples. `options` writes them another way, from the same events."""
        options, count = options or self._options, len(reading.examples)
        copies = max(options.samples, 1)
        members = reading.stories.expand(np.arange(count) * copies, np.full(count, copies))
        limits = np.minimum(np.full(count, self._steps) if lengths is None else lengths, self._steps)
        prompts = inputs.pack_prompts(
            members,
            Ragged.of([[EOS, BOS]] * (count * copies)),
            limits.repeat(copies),
            sampling_seeds(reading.examples.contexts, options),
            (self._division.packs, self._division.stories_per_pack * copies),
        )
        strategy = ending_strategy(options, self._steps, EOS)
        written = self._call(programs.write_endings, memory, prompts, config=self._config, strategy=strategy)
        return in_groups(written.lists((members.packs, members.numbers)), [copies] * count)

    def score_endings(
        self, reading: Reading, memory: States, stories: Sequence[int], endings: Ragged, hidden: Sequence[int]
    ) -> np.ndarray:
        """The log-probability of each ending for its story (in rising order), with one event hidden, or NOTHING."""
        chosen = np.array(stories)
        members = Members(np.arange(len(chosen)), reading.stories.packs[chosen], reading.stories.stories[chosen])
        firsts = offsets_of(reading.examples.event_counts)
        numbers = reading.event_members.numbers
        events = [
            NOTHING if event == NOTHING else numbers[firsts[story] + event]
            for story, event in zip(stories, hidden, strict=True)
        ]
        candidates = inputs.pack_candidates(members, endings, events, self._division.packs)
        first_event = reading.context.vectors.shape[2]
        scores = self._call(programs.score_endings, memory, candidates, config=self._config, first_event=first_event)
        return np.asarray(scores)[members.packs, members.numbers]
