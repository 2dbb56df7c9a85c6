"""Writing the events, and then the endings, of one batch of stories."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import jax
import numpy as np

from ceg_jax.batching.batches import Division
from ceg_jax.batching.packing import NOTHING, Array, Placement, Segments, Tokens, round_up
from ceg_jax.batching.prefixes import pack_prefixes
from ceg_jax.batching.ragged import Ragged, offsets_of, spans
from ceg_jax.ceg import decode
from ceg_jax.ceg.batch import EventPacker, training_flops
from ceg_jax.ceg.decode import Candidates, Prompts
from ceg_jax.ceg.examples import BOS, EOS, PAD, Examples, Preprocessor, Text
from ceg_jax.ceg.given_events import GivenEvents
from ceg_jax.ceg.relations import names_of
from ceg_jax.data.records import Likelihood, Prediction, Story
from ceg_jax.decoding.search import Items, Strategy
from ceg_jax.decoding.writer import (
    ENDING_LENGTH,
    EVENT_LENGTH,
    Decoded,
    Devices,
    TokenLists,
    ending_strategy,
    filler,
    in_groups,
    sampling_seeds,
    typical_lengths,
)
from ceg_jax.family.generation import Generator, prediction_of
from ceg_jax.nn.bart import States
from ceg_jax.settings import DecodeOptions

T = TypeVar("T")
ROW_LENGTH = 128
CONTEXT_TOKENS_PER_STORY = 64


@dataclass(frozen=True)
class Asked:
    """A batch of stories, packed for writing their events."""

    examples: Examples
    stories: Segments
    event_segments: Segments
    contexts: Tokens
    prompts: Prompts | None  # unless the model writes no events
    given: Sequence[str | None] = ()  # each event's text, or None where the model writes it

    @property
    def context_slots(self) -> int:
        """The number of the memory's slots that come before its events."""
        return int(self.contexts.ids.shape[2])


@dataclass(frozen=True)
class Inference:
    """A batch of stories whose events are written."""

    asked: Asked
    events: TokenLists  # of all the stories, in order
    memory: Callable[[], States]  # computed on first use, since labelling needs none
    event_slots: np.ndarray  # how many of the memory's each event has


class CegWriter:
    def __init__(self, preprocessor: Preprocessor, devices: Devices, options: DecodeOptions, batch_size: int) -> None:
        self._preprocessor, self._config, self._options = preprocessor, preprocessor.config, options
        self._call, self._division = devices.call, Division.of(batch_size, devices.mesh.size)
        self._steps = min(options.max_new_tokens, self._config.bart.max_position_embeddings - 1)

    # From text to text.

    def write(
        self,
        stories: Sequence[Story],
        decodings: Sequence[DecodeOptions],
        with_targets: bool = False,
        with_events: bool = True,
        kept: dict[str, Any] | None = None,
    ) -> list[Decoded]:
        kept = {} if kept is None else kept
        asked = kept["asked"] = kept.get("asked") or self._ask(self._texts(stories))
        inference = self._write_events(asked)
        events = self._as_text(inference) if with_events else [[] for _ in stories]
        predictions = zip(*(self._predict(stories, inference, events, options) for options in decodings), strict=True)
        gold = self._score(inference, [(story, [story.ending or ""]) for story in stories]) if with_targets else None
        return [(list(own), gold[number][0] if gold else None) for number, own in enumerate(predictions)]

    def likelihoods(self, items: Sequence[tuple[Story, Sequence[str]]]) -> list[list[Likelihood]]:
        return self._score(self._write_events(self._ask(self._texts([story for story, _ in items]))), items)

    def answer(self, texts: Sequence[Text]) -> list[list[str]]:
        """Writes an event for each question of each text."""
        return self._infer(texts)[1]

    def explain(self, stories: Sequence[Story]) -> list[tuple[Prediction, list[float]]]:
        """Adds to each prediction how far its ending's log-probability falls when each event in turn is hidden."""
        (inference, events), results = self._infer(self._texts(stories)), []
        for story, prediction in enumerate(self._predict(stories, inference, events, self._options)):
            ending = [EOS, BOS, *self._preprocessor.tokenizer.encode([prediction.ending])[0], EOS]
            hidden = [NOTHING, *range(len(prediction.events))]
            scores = self._log_probs(inference, [story] * len(hidden), Ragged.of([ending] * len(hidden)), hidden)
            results.append((prediction, (scores[0] - scores[1:]).tolist()))
        return results

    def _texts(self, stories: Sequence[Story]) -> list[Text]:
        """Returns what to ask of each story. Under `--events`, that includes the events that it was given."""
        given = [story for story in stories if isinstance(story, GivenEvents)]
        if not given:
            return list(map(self._preprocessor.for_generation, stories))
        if donors := [story.donor for story in given if story.donor]:
            donated: Sequence[Sequence[str | None]] = [donor.given for donor in donors]
            if any(None in events for events in donated):
                donated = self.answer(self._texts(donors))
            given = list(map(GivenEvents.receiving, given, donated))
        return [story.text(self._preprocessor.relations) for story in given]

    def _infer(self, texts: Sequence[Text]) -> tuple[Inference, list[list[str]]]:
        inference = self._write_events(self._ask(texts))
        return inference, self._as_text(inference)

    def _ask(self, texts: Sequence[Text]) -> Asked:
        examples = self._preprocessor.tokenise(texts)
        # A given event of the greatest length was cut off in writing, so it has no end.
        is_cut = examples.events.lengths() - examples.prompt_lengths == self._options.max_new_tokens + 1
        if is_cut.any():
            sequences = [examples.events[n][: -1 if cut else None].tolist() for n, cut in enumerate(is_cut)]
            examples = replace(examples, events=Ragged.of(sequences))
        return replace(self._pack(examples), given=[question.event for text in texts for question in text.questions])

    def _as_text(self, inference: Inference) -> list[list[str]]:
        pairs = zip(self._preprocessor.tokenizer.decode(inference.events), inference.asked.given, strict=True)
        events = (own if event is None else event for own, event in pairs)
        return in_groups(events, inference.asked.examples.event_counts.tolist())

    def _predict(
        self, stories: Sequence[Story], inference: Inference, events: list[list[str]], options: DecodeOptions
    ) -> list[Prediction]:
        endings = map(self._preprocessor.tokenizer.decode, self.write_endings(inference, options))
        names = names_of(self._preprocessor.relations)
        return [
            prediction_of(story, written, options, relations=names if own else (), events=tuple(own), **selected)
            for story, written, own, selected in zip(stories, endings, events, _selections(inference), strict=True)
        ]

    def _score(self, inference: Inference, items: Sequence[tuple[Story, Sequence[str]]]) -> list[list[Likelihood]]:
        counts = [len(endings) for _, endings in items]
        owners = np.arange(len(items)).repeat(counts).tolist()
        candidates = [Text((), (), ending, story.origin) for story, endings in items for ending in endings]
        endings = self._preprocessor.tokenise(candidates).endings
        nats = -self._log_probs(inference, owners, endings, [NOTHING] * len(owners))
        checksums = itertools.repeat(self._preprocessor.tokenizer.checksum)
        return in_groups(map(Likelihood, nats.tolist(), (endings.lengths() - 2).tolist(), checksums), counts)

    # From tokens to tokens.

    def write_events(self, examples: Examples, lengths: np.ndarray | None = None) -> Inference:
        """Continues each prompt, but only reads an event that is there already. `lengths` caps each event."""
        return self._write_events(self._pack(examples, lengths))

    def _pack(self, examples: Examples, lengths: np.ndarray | None = None) -> Asked:
        packs, per_pack = self._division.packs, self._division.stories_per_pack
        table = np.pad(np.arange(len(examples)), (0, packs * per_pack - len(examples)), constant_values=NOTHING)
        stories = Segments.of_stories(table.reshape(packs, per_pack))
        contexts = pack_contexts(stories, examples.contexts, packs, per_pack)
        segments = stories.expand(offsets_of(examples.event_counts), examples.event_counts)
        if not len(examples.events):
            return Asked(examples, stories, segments, contexts, None)

        # An event may not run off the end of the position table.
        room = self._config.bart.max_position_embeddings - examples.prompt_lengths + 1 - self._options.release_positions
        limits = np.clip(room, 1, self._steps if lengths is None else np.minimum(lengths, self._steps))
        limits = np.where(examples.events.lengths() > examples.prompt_lengths, 0, limits)
        items = next_size(per_pack * int(examples.event_counts.max()))
        prompts = pack_prompts(segments, examples.events, limits, np.zeros((len(limits), 2)), (packs, items))
        return Asked(examples, stories, segments, contexts, prompts)

    def _write_events(self, asked: Asked) -> Inference:
        config, packs, release = self._config, self._division.packs, self._options.release_positions
        examples, segments, prompts = asked.examples, asked.event_segments, asked.prompts
        context = self._call(decode.encode_context, asked.contexts, config=config)
        if prompts is None:
            return Inference(asked, [], lambda: context, np.zeros(0, int))

        strategy = Strategy(self._steps, self._options.event_beams, end=EOS)
        primed, stem_states = self._call(decode.read_prompts, context, prompts, config=config)
        written, step_states = self._call(
            decode.write_events, primed, prompts.items, config=config, strategy=strategy, release=release
        )
        new = written.lists((segments.packs, segments.numbers))
        events = [own or examples.events[n][examples.prompt_lengths[n] :].tolist() for n, own in enumerate(new)]
        counts = np.stack([examples.events.lengths() - 1, list(map(len, new))], axis=1)

        def memory() -> States:
            if config.reads_text:
                return self._call(
                    decode.remember, context, pack_rows(segments, Ragged.of(events), packs), config=config
                )
            slots = pack_rows(segments, state_slots(segments, prompts, counts, self._steps), packs)
            states = self._call(decode.repack_states, (stem_states, step_states), slots)
            return self._call(decode.remember, context, states, config=config)

        event_slots = np.array(list(map(len, events))) if config.reads_text else counts.sum(axis=1)
        return Inference(asked, events, functools.cache(memory), event_slots)

    def write_endings(
        self, inference: Inference, options: DecodeOptions, lengths: np.ndarray | None = None
    ) -> list[TokenLists]:
        """Returns each story's ending, or its samples. `lengths` caps each story's."""
        examples, per_pack = inference.asked.examples, self._division.stories_per_pack
        count, copies = len(examples), max(options.samples, 1)
        owners = np.arange(count).repeat(copies)
        segments = Segments(np.arange(len(owners)), owners, inference.asked.stories.stories[owners])
        limits = np.minimum(np.full(count, self._steps) if lengths is None else lengths, self._steps)
        prompts = pack_prompts(
            segments,
            Ragged.of([[EOS, BOS]] * (count * copies)),
            limits.repeat(copies),
            sampling_seeds(examples.contexts, options),
            (self._division.packs * per_pack, copies),
        )
        of_events = np.bincount(np.arange(count).repeat(examples.event_counts), inference.event_slots, count)
        slots = round_up(int((examples.contexts.lengths() + of_events).max()), ROW_LENGTH)
        memory = self._call(decode.by_story, inference.memory(), stories=per_pack, slots=slots)
        strategy = ending_strategy(options, self._steps, EOS)
        written = self._call(decode.write_endings, memory, prompts, config=self._config, strategy=strategy)
        return in_groups(written.lists((segments.packs, segments.numbers)), [copies] * count)

    def _log_probs(
        self, inference: Inference, stories: Sequence[int], endings: Ragged, hidden: Sequence[int]
    ) -> np.ndarray:
        """Scores each ending for its story, with one of its events hidden, or NOTHING. `stories` is sorted."""
        asked, chosen = inference.asked, np.array(stories)
        segments = Segments(np.arange(len(chosen)), asked.stories.packs[chosen], asked.stories.stories[chosen])
        firsts, numbers = offsets_of(asked.examples.event_counts), asked.event_segments.numbers
        pairs = zip(stories, hidden, strict=True)
        events = [NOTHING if event == NOTHING else numbers[firsts[story] + event] for story, event in pairs]
        candidates = pack_candidates(segments, endings, events, self._division.packs)
        static = {"config": self._config, "first_event": asked.context_slots}
        scores = self._call(decode.ending_log_probs, inference.memory(), candidates, **static)
        return np.asarray(scores)[segments.packs, segments.numbers]

    # To given lengths, whatever the weights would write, for estimates and timings.

    def dry_run(self, stories: Sequence[Story]) -> float:
        prompts = self._preprocessor.tokenise(map(self._preprocessor.for_labelling, stories))
        self.write_to_lengths(prompts, *self.typical_lengths(prompts))
        return self.typical_flops(prompts)

    def typical_lengths(self, prompts: Examples) -> tuple[np.ndarray, np.ndarray]:
        most = self._options.max_new_tokens
        return typical_lengths(EVENT_LENGTH, len(prompts.events), most), typical_lengths(
            ENDING_LENGTH, len(prompts), most
        )

    def write_to_lengths(
        self, prompts: Examples, events: np.ndarray, endings: np.ndarray
    ) -> tuple[TokenLists, list[TokenLists]]:
        inference = self.write_events(prompts, events)
        return inference.events, self.write_endings(
            inference, self._options, endings
        ) if self._config.writes_endings else []

    def typical_flops(self, prompts: Examples) -> float:
        (events, endings), config, options = self.typical_lengths(prompts), self._config, self._options

        def forward(event_copies: int, ending_copies: int) -> float:
            examples = replace(
                prompts.with_filler_events(events * event_copies), endings=filler(endings * ending_copies)
            )
            packer = EventPacker(examples, Division.of(len(examples)), with_text=config.reads_text)
            return training_flops(config, packer.batch(np.arange(len(examples)))) / 3

        # Only the best of an event's beams goes on to the encoder.
        other_beams = forward(options.event_beams, 0) - forward(1, 0)
        return forward(1, max(options.beams, options.samples) * config.writes_endings) + other_beams


def answers(generator: Generator, items: Sequence[T], as_text: Callable[[T], Text], title: str) -> Iterator[list[str]]:
    """Yields the events that answer each item's questions, from a generator of CEG."""
    writer = cast(CegWriter, generator.writer)
    return generator.each(items, lambda batch: writer.answer(list(map(as_text, batch))), list[list[str]], title)


def explained(generator: Generator, stories: Sequence[Story]) -> Iterator[tuple[Prediction, list[float]]]:
    writer = cast(CegWriter, generator.writer)
    return generator.each(stories, writer.explain, list[tuple[Prediction, list[float]]], "explaining")


def _selections(inference: Inference) -> list[dict[str, tuple[Any, ...]]]:
    """Returns each story's `event_scores` and `kept_events`, if the model scores its events."""
    asked = inference.asked
    memory, segments, counts = inference.memory(), asked.event_segments, asked.examples.event_counts.tolist()
    if memory.layout.bias is None:
        return [{} for _ in counts]
    layout = jax.tree.map(lambda array: np.asarray(array)[:, 0, asked.context_slots :], memory.layout)
    packs, slots = np.nonzero(layout.segment_ids != NOTHING)
    slot_of = np.zeros_like(layout.segment_ids)
    slot_of[packs, layout.segment_ids[packs, slots]] = slots
    at = segments.packs, slot_of[segments.packs, segments.numbers]
    scores, kept = in_groups(layout.bias[at].tolist(), counts), in_groups(layout.stories[at] != NOTHING, counts)
    return [
        {"event_scores": tuple(own), "kept_events": tuple(np.flatnonzero(is_kept).tolist())}
        for own, is_kept in zip(scores, kept, strict=True)
    ]


# Packing for decoding. Sizes are rounded up coarsely, so that a long job compiles only a few times.


def next_size(needed: int) -> int:
    """Rounds up to the next of ... 16, 18, 20 ... 32, 36, 40 ...: eight sizes to each doubling."""
    return round_up(max(needed, 1), 2 ** max(needed.bit_length() - 4, 0))


def pack_contexts(segments: Segments, contexts: Ragged, packs: int, stories_per_pack: int) -> Tokens:
    lengths = contexts.lengths()
    length = round_up(int(np.bincount(segments.packs, lengths).max()), CONTEXT_TOKENS_PER_STORY * stories_per_pack)
    return Placement.in_one_row(segments, lengths, length).fill(contexts.values, packs, 1)


def pack_rows(segments: Segments, sequences: Ragged, packs: int) -> Tokens:
    lengths = sequences.lengths()
    placement = Placement.in_rows(segments, lengths, round_up(int(lengths.max()), ROW_LENGTH))
    return placement.fill(sequences.values, packs, next_size(placement.rows))


def pack_prompts(
    segments: Segments, prompts: Ragged, limits: np.ndarray, seeds: np.ndarray, shape: tuple[int, int]
) -> Prompts:
    """`shape` is the packs and the items in each. The other arguments have an entry for each segment.

    A prompt whose limit is 0 is only read: the search keeps no room for it.
    """
    lengths = prompts.lengths()
    continued = lengths * (limits > 0)
    longest, row_length = round_up(int(continued.max(initial=1)), 16), round_up(int(lengths.max()) - 1, ROW_LENGTH)
    if lengths.max() == 2:  # endings: only the start tokens
        longest, row_length = 2, shape[1]
    stems = Ragged(prompts.values[spans(prompts.offsets[:-1], lengths - 1)], offsets_of(lengths - 1))
    trees, slots = pack_prefixes(segments, stems, shape[0], row_length, next_size)
    slots = np.pad(slots, [(0, 0), (0, round_up(int(lengths.max()), min(longest, 16)) - 1 - slots.shape[1])])
    aligned = np.full((len(prompts), longest), NOTHING, np.int32)
    aligned[np.arange(longest) >= longest - continued[:, None]] = prompts.values[(limits > 0).repeat(lengths)]
    return Prompts(
        items=Items(
            prompts=_by_item(segments, aligned, shape, NOTHING),
            limits=_by_item(segments, limits.astype(np.int32), shape, 0),
            seeds=_by_item(segments, seeds.astype(np.uint32), shape, 0),
        ),
        stems=trees,
        slots=_by_item(segments, slots, shape, 0),
        stories=_by_item(segments, segments.stories.astype(np.int32), shape, NOTHING),
    )


def state_slots(segments: Segments, prompts: Prompts, counts: np.ndarray, steps: int) -> Ragged:
    """Returns where each event's states lie among those that `repack_states` takes: its stem, then the tokens fed in.

    `counts` is [events, 2]: how many there are of each.
    """
    stems, first_steps = (
        np.asarray(prompts.slots)[segments.packs, segments.numbers],
        prompts.stems.ids[0].size + segments.numbers * steps,
    )
    return Ragged.zipped(
        Ragged(stems[np.arange(stems.shape[1]) < counts[:, :1]], offsets_of(counts[:, 0])),
        Ragged(spans(first_steps, counts[:, 1]), offsets_of(counts[:, 1])),
    )


def pack_candidates(segments: Segments, endings: Ragged, hidden_events: Sequence[int], packs: int) -> Candidates:
    lengths = endings.lengths()
    filled = np.arange(round_up(int(lengths.max()), 16)) < lengths[:, None]
    ids = np.full(filled.shape, EOS, np.int32)
    ids[filled] = endings.values
    # The likelihood is of the ending and its closing </s>: not of <s>, nor of training's second </s>.
    scored = np.roll(filled, -1, axis=1)
    scored[:, [0, -1]] = False
    shape = (packs, next_size(int(segments.numbers.max()) + 1))
    return Candidates(
        ids=_by_item(segments, ids, shape, PAD),
        targets=_by_item(
            segments, np.where(scored, np.roll(ids, -1, axis=1), NOTHING).astype(np.int32), shape, NOTHING
        ),
        stories=_by_item(segments, segments.stories.astype(np.int32), shape, NOTHING),
        hidden_events=_by_item(segments, np.array(hidden_events, np.int32), shape, NOTHING),
    )


def _by_item(segments: Segments, values: np.ndarray, shape: tuple[int, int], padding: int) -> Array:
    array = np.full((*shape, *values.shape[1:]), padding, values.dtype)
    array[segments.packs, segments.numbers] = values
    return array
