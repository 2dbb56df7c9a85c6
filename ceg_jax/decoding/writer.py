"""Writing the events and endings of one batch of stories, on this host's devices."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from ceg_jax import runtime, sharding
from ceg_jax.data.batches import Division
from ceg_jax.data.examples import Examples
from ceg_jax.data.packing import NOTHING, Members
from ceg_jax.data.ragged import Ragged, offsets_of
from ceg_jax.data.tokens import BOS, EOS
from ceg_jax.decoding import inputs, programs
from ceg_jax.decoding.continuation import Prompts
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.decoding.search import Strategy
from ceg_jax.model.ceg import Params
from ceg_jax.model.config import ModelConfig
from ceg_jax.model.stacks import States

TokenLists = list[list[int]]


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


class Writer:
    """Examples go in with prompts and no events; tokens come out. `params` must be whole on every device of `mesh`."""

    def __init__(
        self, config: ModelConfig, params: Params, options: DecodeOptions, mesh: Mesh, batch_size: int
    ) -> None:
        self._config, self._params, self._options, self._mesh = config, params, options, mesh
        self._division = Division.of(batch_size, mesh.size)
        self._steps = min(options.max_new_tokens, config.bart.max_position_embeddings - 1)

    def write_events(self, examples: Examples, lengths: np.ndarray | None = None) -> Reading:
        """`lengths` caps each event on its own, which lets a benchmark do real work with random weights."""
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
        items = inputs.next_size(per_pack * int(examples.event_counts.max()))
        prompts = inputs.pack_prompts(members, examples.events, limits, np.zeros((len(limits), 2)), (packs, items))
        strategy = Strategy(self._steps, self._options.event_beams)
        release = self._options.release_positions
        primed, stems = self._call(programs.read_prompts, context, prompts, config=self._config)
        written, steps = self._call(
            programs.write_events, primed, prompts.items, config=self._config, strategy=strategy, release=release
        )
        return Reading(examples, stories, context, _token_lists(written, members), members, prompts, (stems, steps))

    def remember(self, reading: Reading) -> States:
        """The memory that the generation decoder attends to."""
        if reading.prompts is None:
            return reading.context
        members, packs, events = reading.event_members, self._division.packs, Ragged.of(reading.events)
        if self._config.reads_text:
            texts = inputs.pack_rows(members, events, packs)
            return self._call(programs.remember_texts, reading.context, texts, config=self._config)
        slots = inputs.pack_rows(
            members, inputs.state_slots(members, reading.prompts, events.lengths(), self._steps), packs
        )
        states = self._call(programs.repack_states, reading.event_states, slots)
        return self._call(programs.remember_states, reading.context, states, config=self._config)

    def write_endings(
        self, reading: Reading, memory: States, lengths: np.ndarray | None = None, options: DecodeOptions | None = None
    ) -> list[TokenLists]:
        """Each story's ending, or its samples. `options` writes them another way, from the same events."""
        options, count = options or self._options, len(reading.examples)
        copies = max(options.samples, 1)
        members = reading.stories.expand(np.arange(count) * copies, np.full(count, copies))
        # Seeded by the story itself, so that its samples do not depend on its place in the data or on the devices.
        digests = [zlib.crc32(reading.examples.contexts[story].tobytes()) for story in range(count)]
        seeds = [np.random.SeedSequence([options.seed, digest]).generate_state(2 * copies) for digest in digests]
        limits = np.minimum(np.full(count, self._steps) if lengths is None else lengths, self._steps)
        prompts = inputs.pack_prompts(
            members,
            Ragged.of([[EOS, BOS]] * (count * copies)),
            limits.repeat(copies),
            np.reshape(seeds, (-1, 2)),
            (self._division.packs, self._division.stories_per_pack * copies),
        )
        strategy = Strategy(self._steps, options.beams, options.length_penalty, options.no_repeat_ngram)
        if options.samples:
            strategy = dataclasses.replace(strategy, top_p=options.top_p, temperature=options.temperature)
        written = self._call(programs.write_endings, memory, prompts, config=self._config, strategy=strategy)
        endings = _token_lists(written, members)
        return [endings[start : start + copies] for start in range(0, len(endings), copies)]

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

    def _call(self, program: Callable[..., Any], *packed: Any, **static: Any) -> Any:
        return compiled(program, self._mesh, **static)(self._params, packed)


@functools.cache
def compiled(program: Callable[..., Any], mesh: Mesh, **static: Any) -> Any:
    """Each device runs `program` on its own packs, with nothing to exchange and no other device to wait for."""

    def on_device(params: Params, packed: tuple[Any, ...]) -> Any:
        return program(params, *packed, **static)

    on_device.__name__ = program.__name__
    by_pack = sharding.BY_PACK
    return jax.jit(
        jax.shard_map(on_device, mesh=mesh, in_specs=(PartitionSpec(), by_pack), out_specs=by_pack, check_vma=False),
        compiler_options=runtime.compiler_options(sharding.platform_of(mesh)),
    )


def _token_lists(written: programs.Written, members: Members) -> TokenLists:
    item = (members.packs, members.numbers)
    tokens, lengths = np.asarray(written.tokens)[item], np.asarray(written.lengths)[item]
    return [row[:length] for row, length in zip(tokens.tolist(), lengths.tolist(), strict=True)]
