"""Writing and scoring the endings of one batch of stories with a SimpleFamily. Each device takes one pack."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ceg_jax.batching.packing import NOTHING, round_up
from ceg_jax.batching.pairs import padded, targets_of
from ceg_jax.batching.ragged import Ragged
from ceg_jax.batching.typical import ENDING_LENGTH, filler, typical_lengths
from ceg_jax.data.records import Story
from ceg_jax.decoding.devices import Devices
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.decoding.search import Items, Strategy, search
from ceg_jax.decoding.writer import Draft, Scored, TokenLists, Written, ending_strategy, in_groups, sampling_seeds
from ceg_jax.nn.loss import token_nats
from ceg_jax.nn.tensors import Params

if TYPE_CHECKING:
    from ceg_jax.families.simple import SimpleFamily

ROUNDING = 16  # of lengths, so that a long job compiles only a few times


class SimpleWriter:
    def __init__(self, spec: "SimpleFamily", devices: Devices, options: DecodeOptions, batch_size: int) -> None:
        self._spec, self._devices, self._options = spec, devices, options
        self._batch_size = round_up(batch_size, devices.mesh.size)

    def write(self, stories: Sequence[Story], ways: Sequence[DecodeOptions]) -> list[list[Draft]]:
        read, decode = self._read(stories), self._spec.tokenizer.decode
        return [[Draft(decode(endings), []) for endings in self._write_tokens(*read, way)] for way in ways]

    def test(self, stories: Sequence[Story], ways: Sequence[DecodeOptions]) -> tuple[list[list[Draft]], list[Scored]]:
        return self.write(stories, ways), [
            only for [only] in self.likelihoods([(s, [s.ending or ""]) for s in stories])
        ]

    def _write_tokens(
        self, contexts: Ragged, reading: Any, options: DecodeOptions, lengths: Any = None
    ) -> list[TokenLists]:
        """Each story's ending, or its samples. `lengths` caps each story's on its own."""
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

    def likelihoods(self, items: Sequence[tuple[Story, Sequence[str]]]) -> list[list[Scored]]:
        counts = [len(endings) for _, endings in items]
        candidates = [replace(story, ending=ending) for story, endings in items for ending in endings]
        tokens, table = self._spec.checked_pairs(candidates).endings, self._table(counts)
        endings = padded(tokens, table, round_up(int(tokens.lengths().max()), ROUNDING))
        _, reading = self._read([story for story, _ in items])
        targets = targets_of(endings, self._spec.tokenizer.end)
        scores = np.asarray(self._devices.call(score_endings, reading, endings, targets, spec=self._spec))
        return in_groups(zip(scores[table != NOTHING].tolist(), tokens.lengths().tolist(), strict=True), counts)

    def rehearse(self, stories: Sequence[Story]) -> float:
        spec, options = self._spec, self._options
        lengths = typical_lengths(ENDING_LENGTH, len(stories), options.max_new_tokens)
        self._write_tokens(*self._read(stories), options, lengths)
        pairs = spec.examples([replace(story, ending="") for story in stories])
        pairs = replace(pairs, endings=filler(lengths * max(options.beams, options.samples)))
        return spec.flops(spec.packer(pairs, len(pairs)).batch(np.arange(len(pairs)))) * spec.DECODING_SHARE

    def _read(self, stories: Sequence[Story]) -> tuple[Ragged, Any]:
        """The contexts' tokens, and the model's input. No gold ending reaches either."""
        bare = [Story(story.context, origin=story.origin) for story in stories]
        contexts = self._spec.checked_pairs(bare).contexts
        return contexts, self._spec.reading(bare, contexts, self._table([1] * len(bare)))

    def _table(self, counts: Sequence[int]) -> np.ndarray:
        """[packs, items]: numbers the stories' sequences in turn, and gives each story as many places as any needs."""
        filled = np.arange(max(counts)) < np.pad(counts, (0, self._batch_size - len(counts)))[:, None]
        return np.where(filled.ravel(), filled.cumsum() - 1, NOTHING).reshape(self._devices.mesh.size, -1)


def write_endings(params: Params, reading: Any, items: Items, *, spec: "SimpleFamily", strategy: Strategy) -> Written:
    step, cache = spec.continuation(
        params, jax.tree.map(lambda array: array[0], reading), strategy.beams, strategy.max_new_tokens
    )
    found = search(step, spec.for_writing(_for_each_item(cache, items.limits), items.seeds), items, strategy)
    return Written(found.tokens, found.lengths)


def score_endings(params: Params, reading: Any, endings: Array, targets: Array, *, spec: "SimpleFamily") -> Array:
    """Each ending's log-probability, [1, items], by feeding it to the step function."""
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
