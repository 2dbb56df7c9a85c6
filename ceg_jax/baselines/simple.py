"""Families that read a context and write an ending. docs/own-family.md walks through one."""

import dataclasses
import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ceg_jax.batching.batches import Division
from ceg_jax.batching.packing import NOTHING, round_up
from ceg_jax.batching.pairs import PairPacker, Pairs, padded, targets_of
from ceg_jax.batching.ragged import Ragged
from ceg_jax.batching.tokens import Tokenizer
from ceg_jax.batching.words import WordTokenizer
from ceg_jax.data.cache import Arrays
from ceg_jax.data.graphs import Graph
from ceg_jax.data.records import Likelihood, Story
from ceg_jax.decoding.search import Items, StepFunction, Strategy, recurrent, search
from ceg_jax.decoding.writer import (
    ENDING_LENGTH,
    Decoded,
    Devices,
    TokenLists,
    Written,
    ending_strategy,
    filler,
    in_groups,
    sampling_seeds,
    typical_lengths,
)
from ceg_jax.errors import Overlong, UserError
from ceg_jax.family.base import Family, stored_options
from ceg_jax.family.card import without_full_path
from ceg_jax.family.generation import prediction_of
from ceg_jax.nn.loss import token_nats
from ceg_jax.settings import Compute, DecodeOptions
from ceg_jax.storage import Place
from ceg_jax.storage.tensors import Params, read_tensors, write_tensors

GRAPH = "graph.safetensors"
ROUNDING = 16  # of lengths, so that a long job compiles only a few times


@dataclass(frozen=True, eq=False)
class SimpleFamily(Family):
    """A subclass writes `init`, `loss`, `start` and `step`. It gets padded batches of whole words."""

    @dataclass(frozen=True)
    class Options:
        pass

    PACKER: ClassVar[type[PairPacker]] = PairPacker
    WORDS: ClassVar[type[WordTokenizer]] = WordTokenizer
    VOCABULARY: ClassVar[int] = 10_000
    DECODING_SHARE: ClassVar[float] = 1 / 3  # of training's FLOP, for the same tokens

    options: Any
    tokenizer: Tokenizer
    dropout: float | None = None  # `model.dropout`
    compute: Compute = field(default=Compute())
    provenance: dict[str, Any] = field(default_factory=dict)
    conceptnet: Arrays = field(default_factory=dict)  # the part that it can use, if it owns `data.graph`

    @abstractmethod
    def init(self, key: Array) -> Params: ...

    def start(self, params: Params, contexts: Array) -> Any:
        """Returns the state before the first token, from contexts of [rows, length].

        Each of its arrays has a row for each context.
        """
        raise UserError(f"{type(self).__name__} needs the methods start and step.")

    def step(self, params: Params, state: Any, tokens: Array) -> tuple[Array, Any]:
        """The logits of what follows `tokens`, [rows, vocabulary], and the new state."""
        raise UserError(f"{type(self).__name__} needs the methods start and step.")

    def reading(self, stories: Sequence[Story], contexts: Ragged, table: np.ndarray) -> Any:
        """Returns what `continuation` reads of the stories that `table` lays out: arrays that start with its axes."""
        return padded(contexts, table, round_up(int(contexts.lengths().max(initial=1)), ROUNDING))

    def continuation(self, params: Params, reading: Any, beams: int, steps: int) -> tuple[StepFunction, Any]:
        """Returns the search's step function, and its cache with a row for each context."""
        return recurrent_continuation(functools.partial(self.step, params), self.start(params, reading), beams)

    def for_writing(self, cache: Any, seeds: Array) -> Any:
        """Readies a cache of [1, items] to write endings, not to score them. Each item has two random uint32."""
        return cache

    @classmethod
    def create(cls, options: Any, stories: Sequence[Story]) -> Self:
        """Returns a new model's spec, given its training stories."""
        texts = (text for story in stories for text in (*story.context, story.ending or ""))
        return cls(options, cls.WORDS.of(texts, getattr(options, "vocabulary", cls.VOCABULARY)))

    def pairs(self, stories: Sequence[Story]) -> Pairs:
        return Pairs.of(stories, self.tokenizer)

    @property
    def max_tokens(self) -> int:
        """The most tokens in a context, and in an ending."""
        return 4096

    def usable_part(self, graph: Graph, stories: Sequence[Story]) -> Arrays:
        """Returns what the model keeps of a graph, given its train and dev stories. `triples` holds the edges."""
        raise NotImplementedError

    def check_start(self) -> None:
        """Refuses early a file that a new model's weights could not start from."""

    def starting_points(self) -> dict[str, Callable[[], str]]:
        """Returns how to fingerprint what a new model's weights start from, by the key that names it."""
        return {}

    def describe(self) -> dict[str, Any]:
        options = {name: without_full_path(value) for name, value in dataclasses.asdict(self.options).items()}
        return {"options": options, "dropout": self.dropout}

    def save_files(self, folder: Path) -> None:
        super().save_files(folder)
        if self.conceptnet:
            write_tensors(folder / GRAPH, self.conceptnet)

    @classmethod
    def restore(cls, stored: dict[str, Any], folder: Place) -> Self:
        options = stored_options(cls.Options, stored["options"], folder)
        graph = read_tensors(folder / GRAPH) if cls.owns("data.graph") else {}
        return cls(
            options, cls.load_tokenizer(folder), stored["dropout"], provenance=stored["provenance"], conceptnet=graph
        )

    @classmethod
    def load_tokenizer(cls, folder: Place) -> Tokenizer:
        return cls.WORDS.load(folder)

    def with_compute(self, compute: Compute) -> Self:
        return replace(self, compute=compute)

    def param_shapes(self) -> Params:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def initial_params(self, seed: int) -> Params:
        return jax.device_get(jax.jit(self.init)(jax.random.key(seed)))

    def check(self, stories: Sequence[Story]) -> None:
        if stories:
            self.checked_pairs(stories)

    def checked_pairs(self, stories: Sequence[Story]) -> Pairs:
        pairs = self.pairs(stories)
        for what, lengths in (("story", pairs.contexts.lengths()), ("ending", pairs.endings.lengths())):
            for index in np.flatnonzero(lengths > self.max_tokens).tolist():
                raise Overlong(
                    f"{stories[index].origin}: the {what} has {lengths[index]} tokens, and this model reads "
                    f"{self.max_tokens}. Shorten it or leave it out."
                )
        return pairs

    def examples(self, stories: Sequence[Story]) -> Pairs:
        for story in stories:
            if story.ending is None:
                raise UserError(f"{story.origin} has no ending.")
        return self.checked_pairs(stories)

    def packer(self, examples: Pairs, batch_size: int, devices: int = 1, micro_batch_size: int = 0) -> PairPacker:
        return self.PACKER(examples, Division.of(batch_size, devices, micro_batch_size, self.PACKER.STORIES_PER_PACK))

    def flops(self, batch: Any) -> float:
        """Guesses that each of the endings' tokens meets every weight once."""
        return 6.0 * self._weight_count * np.count_nonzero(batch.targets != NOTHING)

    @functools.cached_property
    def _weight_count(self) -> int:
        return sum(array.size for array in jax.tree.leaves(self.param_shapes()))

    def writer(self, devices: Devices, options: DecodeOptions, batch_size: int) -> "SimpleWriter":
        return SimpleWriter(self, devices, options, batch_size)


def recurrent_continuation(step: Callable[..., Any], state: Any, beams: int) -> tuple[StepFunction, Any]:
    return recurrent(step), jax.tree.map(lambda array: array[:, None].repeat(beams, axis=1), state)


class SimpleWriter:
    def __init__(self, spec: SimpleFamily, devices: Devices, options: DecodeOptions, batch_size: int) -> None:
        self._spec, self._devices, self._options = spec, devices, options
        self._batch_size = round_up(batch_size, devices.mesh.size)

    def write(
        self,
        stories: Sequence[Story],
        decodings: Sequence[DecodeOptions],
        with_targets: bool = False,
        with_events: bool = True,
        kept: dict[str, Any] | None = None,
    ) -> list[Decoded]:
        read, decode = self._read(stories), self._spec.tokenizer.decode
        written = zip(*(map(decode, self._write_tokens(*read, options)) for options in decodings), strict=True)
        gold = self.likelihoods([(story, [story.ending or ""]) for story in stories]) if with_targets else None
        return [
            (list(map(functools.partial(prediction_of, stories[n]), endings, decodings)), gold[n][0] if gold else None)
            for n, endings in enumerate(written)
        ]

    def _write_tokens(
        self, contexts: Ragged, reading: Any, options: DecodeOptions, lengths: Any = None
    ) -> list[TokenLists]:
        """Returns each story's ending, or its samples. `lengths` caps each story's on its own."""
        tokenizer, copies = self._spec.tokenizer, max(options.samples, 1)
        steps = min(options.max_new_tokens, self._spec.max_tokens)
        limits = np.full(len(contexts), steps) if lengths is None else np.minimum(lengths, steps)
        table = self._table([copies] * len(contexts))
        arrays: dict[str, Any] = {
            "prompts": np.full((*table.shape, 1), tokenizer.start, np.int32),
            "limits": np.append(limits.repeat(copies), 0).astype(np.int32)[table],
            "seeds": sampling_seeds(contexts, options)[table],
        }
        strategy = ending_strategy(options, steps, tokenizer.end)
        strategy = replace(strategy, banned=tokenizer.never_written, min_new_tokens=1)
        written = self._devices.call(write_endings, reading, Items(**arrays), spec=self._spec, strategy=strategy)
        return in_groups(written.lists(table != NOTHING), [copies] * len(contexts))

    def likelihoods(self, items: Sequence[tuple[Story, Sequence[str]]]) -> list[list[Likelihood]]:
        counts = [len(endings) for _, endings in items]
        candidates = [replace(story, ending=ending) for story, endings in items for ending in endings]
        tokens, table = self._spec.checked_pairs(candidates).endings, self._table(counts)
        endings = padded(tokens, table, round_up(int(tokens.lengths().max()), ROUNDING))
        _, reading = self._read([story for story, _ in items])
        targets = targets_of(endings, self._spec.tokenizer.end)
        scores = np.asarray(self._devices.call(ending_log_probs, reading, endings, targets, spec=self._spec))
        nats, checksums = -scores[table != NOTHING], itertools.repeat(self._spec.tokenizer.checksum)
        return in_groups(map(Likelihood, nats.tolist(), tokens.lengths().tolist(), checksums), counts)

    def dry_run(self, stories: Sequence[Story]) -> float:
        spec, options = self._spec, self._options
        lengths = typical_lengths(ENDING_LENGTH, len(stories), options.max_new_tokens)
        self._write_tokens(*self._read(stories), options, lengths)
        pairs = spec.examples([replace(story, ending="") for story in stories])
        pairs = replace(pairs, endings=filler(lengths * max(options.beams, options.samples)))
        return spec.flops(spec.packer(pairs, len(pairs)).batch(np.arange(len(pairs)))) * spec.DECODING_SHARE

    def _read(self, stories: Sequence[Story]) -> tuple[Ragged, Any]:
        """Returns the contexts' tokens, and the model's input. No gold ending reaches either."""
        bare = [Story(story.context, origin=story.origin) for story in stories]
        contexts = self._spec.checked_pairs(bare).contexts
        return contexts, self._spec.reading(bare, contexts, self._table([1] * len(bare)))

    def _table(self, counts: Sequence[int]) -> np.ndarray:
        """Numbers the stories' sequences in turn as [packs, items], and gives every story as many places."""
        filled = np.arange(max(counts)) < np.pad(counts, (0, self._batch_size - len(counts)))[:, None]
        return np.where(filled.ravel(), filled.cumsum() - 1, NOTHING).reshape(self._devices.mesh.size, -1)


def write_endings(params: Params, reading: Any, items: Items, *, spec: SimpleFamily, strategy: Strategy) -> Written:
    step, cache = spec.continuation(
        params, jax.tree.map(lambda array: array[0], reading), strategy.beams, strategy.max_new_tokens
    )
    found = search(step, spec.for_writing(_for_each_item(cache, items.limits), items.seeds), items, strategy)
    return Written(found.tokens, found.lengths)


def ending_log_probs(params: Params, reading: Any, endings: Array, targets: Array, *, spec: SimpleFamily) -> Array:
    """Returns each ending's log-probability, [1, items], by feeding it to the step function."""
    steps = endings.shape[-1]
    step, cache = spec.continuation(params, jax.tree.map(lambda array: array[0], reading), 1, steps)
    lineage = jnp.zeros_like(endings[:, :, None])

    def feed(cache: Any, index: Array) -> tuple[Any, Array]:
        logits, _, cache = step(cache, jnp.maximum(endings[..., index, None], 0), lineage, index)
        return cache, token_nats(logits[:, :, 0], targets[..., index])

    return -jax.lax.scan(feed, _for_each_item(cache, endings), jnp.arange(steps))[1].sum(axis=0)


def _for_each_item(cache: Any, items: Array) -> Any:
    """A context is read once, however many items continue it."""
    return jax.tree.map(lambda array: array.repeat(items.shape[1] // len(array), axis=0)[None], cache)
