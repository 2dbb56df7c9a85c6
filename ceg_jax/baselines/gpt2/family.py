"""GPT-2 reads the context, and after a start token writes the ending, at positions that restart from 0."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from ceg_jax.baselines.gpt2.model import Gpt2, Gpt2Config
from ceg_jax.baselines.gpt2.pretrained import Gpt2Tokenizer, gpt2_params, open_gpt2
from ceg_jax.baselines.simple import SimpleFamily
from ceg_jax.batching.batches import MAX_STORIES_PER_PACK, stories_for_a_cpu
from ceg_jax.batching.packing import NOTHING, Labels, Placement, Segments, Tokens, round_up
from ceg_jax.batching.pairs import Capacity, PairPacker, Pairs
from ceg_jax.batching.ragged import Ragged
from ceg_jax.data.records import Story
from ceg_jax.decoding.search import StepFunction, ancestors
from ceg_jax.family.pretrained import pretrained_fingerprint
from ceg_jax.nn.loss import Term, labelled_logits, logits_of, token_loss
from ceg_jax.storage import Place
from ceg_jax.storage.tensors import Params


class Gpt2Batch(struct.PyTreeNode):
    tokens: Tokens  # contexts are the even sequences, and endings the odd
    labels: Labels


class Gpt2Packer(PairPacker):
    STORIES_PER_PACK = MAX_STORIES_PER_PACK

    def needs(self, contexts: np.ndarray, endings: np.ndarray) -> tuple[Any, Any, Any]:
        return (
            round_up((contexts + endings).sum(axis=2).max(axis=1), 8),
            0,
            round_up(endings.sum(axis=2).max(axis=1), 4),
        )

    def fill(self, table: np.ndarray, capacity: Capacity) -> Gpt2Batch:
        chosen = table[table != NOTHING]
        parts = [part.take(chosen) for part in (self.examples.contexts, self.examples.endings)]
        return in_one_row(table, parts, 1, capacity, self.examples.end)


def in_one_row(table: np.ndarray, parts: Sequence[Ragged], labelled: int, capacity: Capacity, end: int) -> Gpt2Batch:
    """Each part has a sequence for each story in `table`, and a story's follow one another. One part is labelled."""
    stories, count = Segments.of_stories(table), len(parts)
    in_turn = np.arange(count * len(parts[0])).reshape(count, -1).T.ravel()
    sequences = Ragged.concatenate(parts).take(in_turn)
    segments = Segments(in_turn, stories.packs.repeat(count), stories.stories.repeat(count))
    placement = Placement.in_one_row(segments, sequences.lengths(), capacity.context)
    unlabelled = np.where(np.arange(len(in_turn)) % count == labelled, 0, sequences.lengths())
    return Gpt2Batch(
        placement.fill(sequences.values, len(table), 1),
        placement.labels(sequences, unlabelled, len(table), capacity.labels, end),
    )


@dataclass(frozen=True, eq=False)
class Gpt2Family(SimpleFamily):
    @dataclass(frozen=True)
    class Options:
        pretrained: str = "openai-community/gpt2"
        mask: Literal["prefix", "causal"] = "prefix"  # under `prefix`, every token sees the whole context

    PACKER: ClassVar[type[PairPacker]] = Gpt2Packer
    GATHERS_WEIGHTS = True

    sizes: Gpt2Config = field(default_factory=Gpt2Config)

    def loss(self, params: Params, batch: Any, key: Array | None) -> dict[str, Term]:
        return {"ending": token_loss(self.logits(params, batch, key), batch.labels.targets)}

    def logits(self, params: Params, batch: Gpt2Batch, key: Array | None = None) -> Array:
        """Returns the logits at the labelled slots: [packs, labels, vocabulary]."""
        layout = batch.tokens.layout
        states, embedding = self._states(
            params, batch.tokens, self._mask(layout.stories, layout.segment_ids % 2 == 0), key
        )
        return labelled_logits(states, batch.labels, embedding, self.compute)

    def _states(self, params: Params, tokens: Tokens, mask: Array, key: Array | None) -> tuple[Array, Array]:
        """Returns the last states with the embedding, which FSDP gathers once."""

        def run(stack: Gpt2) -> tuple[Array, Array]:
            return stack(tokens.ids, tokens.layout.positions, mask, train=key is not None)[0], stack.embedding

        return nn.apply(run, self._stack)({"params": params}, rngs=None if key is None else {"dropout": key})

    def continuation(self, params: Params, contexts: Any, beams: int, steps: int) -> tuple[StepFunction, Any]:
        run: Any = functools.partial(self._stack.apply, {"params": params})
        length, real = contexts.shape[-1], contexts != NOTHING
        _, read = run(contexts[None], jnp.arange(length), self._mask(real, is_context=real)[None])
        layers = jax.tree.map(lambda array: jnp.pad(array[0], [(0, 0), (0, 0), (0, steps * beams), (0, 0)]), read)
        output_matrix = params["embedding"].astype(self.compute.dtype)  # once, not at every token

        def step(cache: Any, tokens: Array, lineage: Array, index: Array) -> tuple[Array, Array, Any]:
            layers, real = cache
            mask = jnp.concatenate([real[:, :, None].repeat(beams, axis=2), ancestors(lineage, index)], axis=-1)
            states, layers = run(tokens, index, mask, layers, length + index * beams)
            return logits_of(states, output_matrix, self.compute), states, (layers, real)

        return step, (layers, real)

    def _mask(self, stories: Array, is_context: Array) -> Array:
        """Builds a mask of [..., queries, keys] from two arrays of [..., length]."""
        earlier = jnp.tri(stories.shape[-1], dtype=bool)
        visible = earlier | is_context[..., None, :] if self.options.mask == "prefix" else earlier
        return (stories[..., :, None] == stories[..., None, :]) & visible

    @property
    def _stack(self) -> Gpt2:
        rate = self.dropout
        sizes = self.sizes if rate is None else replace(self.sizes, embd_pdrop=rate, attn_pdrop=rate, resid_pdrop=rate)
        return Gpt2(sizes, self.compute)

    @classmethod
    def create(cls, options: Options, stories: Sequence[Story]) -> Self:
        sizes, tokenizer = open_gpt2(options.pretrained)
        return cls(options, tokenizer, sizes=sizes)

    def init(self, key: Array) -> Params:
        slot = jnp.zeros((1, 1, 1), jnp.int32)
        return self._stack.init(key, slot, slot, slot[None] == 0)["params"]

    def initial_params(self, seed: int) -> Params:
        return gpt2_params(self.options.pretrained, self.param_shapes())

    def starting_points(self) -> dict[str, Callable[[], str]]:
        name = self.options.pretrained
        return {"model.pretrained": lambda: pretrained_fingerprint(name, open_gpt2(name)[1])}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"gpt2": dataclasses.asdict(self.sizes)}

    @classmethod
    def restore(cls, stored: dict[str, Any], folder: Place) -> Self:
        return replace(super().restore(stored, folder), sizes=Gpt2Config(**stored["gpt2"]))

    @classmethod
    def load_tokenizer(cls, folder: Place) -> Gpt2Tokenizer:
        return Gpt2Tokenizer.load(folder, as_trained=True)

    def pairs(self, stories: Sequence[Story]) -> Pairs:
        return Pairs.of(stories, self.tokenizer, lead=" ", closing=[self.tokenizer.end])

    @property
    def max_tokens(self) -> int:
        return self.sizes.n_positions

    def cpu_micro_batch(self, examples: Pairs) -> int:
        return stories_for_a_cpu(len(examples), len(examples.contexts.values) + len(examples.endings.values))

    def flops(self, batch: Any) -> float:
        width, tokens = self.sizes.n_embd, np.count_nonzero(batch.tokens.layout.stories != NOTHING)
        stack = self.sizes.n_layer * (4 * width**2 + 2 * width * self.sizes.hidden)
        return 6.0 * (
            stack * tokens + width * self.sizes.vocab_size * np.count_nonzero(batch.labels.targets != NOTHING)
        )
