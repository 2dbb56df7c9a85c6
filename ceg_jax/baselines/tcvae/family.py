"""T-CVAE as a family. A batch has a story in each row, and one of its sentences is the target."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array
from pydantic import Field

from ceg_jax.baselines.tcvae.model import Gaussian, Tcvae, random_params
from ceg_jax.baselines.tcvae.words import CaselessTokenizer, start_with_capitals
from ceg_jax.baselines.word_vectors import VectorFamily
from ceg_jax.batching.batches import Division, stories_for_a_cpu
from ceg_jax.batching.packing import NOTHING, Labels, round_up
from ceg_jax.batching.pairs import Capacity, PairPacker, Pairs, padded, pooled_labels
from ceg_jax.batching.ragged import Ragged
from ceg_jax.data.records import Story
from ceg_jax.decoding.search import StepFunction, ancestors
from ceg_jax.errors import UserError
from ceg_jax.nn.layers import KeyValues
from ceg_jax.nn.loss import Term, token_nats
from ceg_jax.nn.ops import take_each
from ceg_jax.settings import Size
from ceg_jax.storage import Place
from ceg_jax.storage.tensors import Params

DROPOUT = 0.15
PADDED_STORY = 105  # by which the release divides its reconstruction


class TcvaeBatch(struct.PyTreeNode):
    ids: Any  # [stories, length]
    is_target: Any  # the same
    is_ending: Any  # [stories]: whether the target is
    labels: Labels
    seeds: Any  # [stories, 2], for the latent at a step of a run


class TcvaePacker(PairPacker):
    """The target is the ending, except at a step of a run."""

    def __init__(self, examples: Pairs, division: Division) -> None:
        closing = Ragged.repeated([examples.end], np.ones(len(examples), bool))
        self._stories = Ragged.zipped(examples.contexts, examples.endings, closing)
        self._step: tuple[int, ...] = ()
        super().__init__(examples, division)

    def at_step(self, seed: int, step: int) -> Self:
        packer = copy.copy(self)
        packer._step = seed, step
        return packer

    def measures(self) -> Sequence[np.ndarray]:
        ends = np.flatnonzero(self._stories.values == self.examples.end) + 1
        firsts = ends.searchsorted(self._stories.offsets[:-1], "right")
        return self._stories.lengths(), np.maximum.reduceat(np.diff(ends, prepend=0), firsts) - 1

    def needs(self, stories: np.ndarray, longest: np.ndarray) -> tuple[Any, Any, Any]:
        return round_up(stories.max(axis=(1, 2)), 4), 0, round_up(longest.max(axis=(1, 2)), 4)

    def fill(self, table: np.ndarray, capacity: Capacity) -> TcvaeBatch:
        ids, seeds = padded(self._stories, table[:, 0], capacity.context), None
        closes = ids == self.examples.end
        counts = closes.sum(axis=1)
        targets = counts - 1
        if self._step:
            draws = np.stack([np.random.SeedSequence([*self._step, n + 1]).generate_state(3) for n in table[:, 0]])
            seeds, targets = draws[:, :2], draws[:, 2] % np.maximum(counts, 1)
        is_target = (closes.cumsum(axis=1) - closes == targets[:, None]) & (ids != NOTHING)
        following = np.where(is_target & ~closes, np.roll(ids, -1, axis=1), NOTHING)
        return TcvaeBatch(ids, is_target, targets == counts - 1, pooled_labels(following, 1, capacity.labels), seeds)


class _Cache(NamedTuple):
    layers: list[KeyValues]
    is_real: Array
    prior: Gaussian
    latents: Array


@dataclass(frozen=True, eq=False)
class TcvaeFamily(VectorFamily):
    @dataclass(frozen=True)
    class Options:
        vocabulary: Annotated[int, Field(ge=5)] = 20_000
        word_width: Size = 300
        width: Size = 512
        layers: Size = 6
        heads: Size = 8
        latent: Size = 64
        kl_steps: Size = 20_000
        follows: Literal["paper", "code"] = "paper"
        word_vectors: str = ""

        def __post_init__(self) -> None:
            if self.width % self.heads:
                raise UserError(f"model.width is {self.width}; it must be a multiple of model.heads, {self.heads}.")

    PACKER = TcvaePacker
    WORDS = CaselessTokenizer
    OTHER_WORDS_START_AT_ZERO = False
    DECODING_SHARE = 1 / 6  # it has no posterior pass

    tokenizer: CaselessTokenizer

    @classmethod
    def create(cls, options: Options, stories: Sequence[Story]) -> Self:
        spec, capitalises = super().create(options, stories), start_with_capitals(s.ending or "" for s in stories)
        return replace(spec, tokenizer=spec.tokenizer.with_capitals(capitalises))

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"capitalises": self.tokenizer.capitalises}

    @classmethod
    def restore(cls, stored: dict[str, Any], folder: Place) -> Self:
        spec = super().restore(stored, folder)
        capitalises = stored.get("capitalises", spec.tokenizer.capitalises)  # in version 2, only its words tell
        return replace(spec, tokenizer=spec.tokenizer.with_capitals(capitalises))

    def init(self, key: Array) -> Params:
        sizes = (getattr(self.options, name) for name in ("word_width", "width", "layers", "latent"))
        return random_params(key, len(self.tokenizer), *sizes, as_code=self.options.follows == "code")

    def loss(self, params: Params, batch: TcvaeBatch, key: Array | None) -> dict[str, Term]:
        """Without a key the latent is the prior's mean, so that the ending's loss is not helped by the ending."""
        model = Tcvae(params, self.options.heads, self.compute, DROPOUT if self.dropout is None else self.dropout, key)
        ids, is_target, labels = batch.ids[None], batch.is_target[None], batch.labels
        x, is_real = self._embed(model, ids, missing=0), ids != NOTHING
        is_context = is_real & ~is_target
        own_past = is_target[..., None] & is_target[:, :, None] & jnp.tri(ids.shape[-1], dtype=bool)
        states, _ = model.stack(x, is_context[:, :, None] | own_past)
        prior, posterior = model.prior(states, is_context), model.posterior(x, is_real)
        if key is None:
            latents = prior.mean
        else:
            own = jax.random.bits(key, (ids.shape[1], 2), jnp.uint32)
            latents = posterior.draw(own if batch.seeds is None else batch.seeds)

        labelled = take_each(states[0], labels.slots)
        nats = token_nats(model.logits(labelled[None], latents)[0], labels.targets).sum(axis=1)
        tokens, is_story = jnp.sum(labels.targets != NOTHING, axis=1), is_real[0, :, 0]
        return {
            "reconstruction": Term(nats.sum(), is_story.sum()),
            "kl": Term(jnp.sum(posterior.divergence_from(prior)[0] * is_story), is_story.sum()),
            "ending": Term(jnp.sum(nats * batch.is_ending), jnp.sum(tokens * batch.is_ending)),
        }

    def weights(self, step: Any) -> dict[str, Any]:
        """`ending` is a part of `reconstruction`, and is only logged."""
        reconstruction = 1 / PADDED_STORY if self.options.follows == "code" else 1
        return {"reconstruction": reconstruction, "kl": jnp.minimum(step / self.options.kl_steps, 1), "ending": 0}

    def optimiser(self, rate: optax.Schedule, steps_per_epoch: int) -> optax.GradientTransformation:
        return optax.adam(rate, b1=0.9, b2=0.99, eps=1e-9)

    def continuation(self, params: Params, reading: Array, beams: int, steps: int) -> tuple[StepFunction, Any]:
        model, is_real = Tcvae(params, self.options.heads, self.compute), reading[None] != NOTHING
        states, read = model.stack(self._embed(model, reading[None], missing=1), is_real[:, :, None])
        prior = model.prior(states, is_real)
        layers = jax.tree.map(lambda array: jnp.pad(array, [*[(0, 0)] * 3, (0, steps * beams), (0, 0)]), read)

        def step(cache: _Cache, tokens: Array, lineage: Array, index: Array) -> tuple[Array, Array, _Cache]:
            mask = jnp.concatenate([cache.is_real[:, :, None].repeat(beams, axis=2), ancestors(lineage, index)], -1)
            x = model.embed(tokens, jnp.zeros_like(tokens), jnp.full_like(tokens, index))
            states, layers = model.stack(x, mask, cache=cache.layers, slot=reading.shape[-1] + index * beams)
            return model.logits(states, cache.latents), tokens, cache._replace(layers=layers)

        return step, jax.tree.map(lambda array: array[0], _Cache(layers, is_real, prior, prior.mean))

    def for_writing(self, cache: _Cache, seeds: Array) -> _Cache:
        return cache._replace(latents=cache.prior.draw(seeds))

    def _embed(self, model: Tcvae, ids: Array, missing: int) -> Array:
        """`ids` lacks the story's last `missing` sentences."""
        opens, slots = ids == self.tokenizer.start, jnp.arange(ids.shape[-1])
        before_ending = opens.sum(axis=-1, keepdims=True) - opens.cumsum(axis=-1) + missing
        return model.embed(ids, before_ending, slots - jax.lax.cummax(slots * opens, axis=ids.ndim - 1))

    def pairs(self, stories: Sequence[Story]) -> Pairs:
        return Pairs.of(stories, self.tokenizer, opening=[self.tokenizer.start], closing=[self.tokenizer.end])

    def cpu_micro_batch(self, examples: Pairs) -> int:
        return stories_for_a_cpu(len(examples), len(examples.contexts.values) + len(examples.endings.values))

    def flops(self, batch: TcvaeBatch) -> float:
        width, tokens = self.options.width, np.count_nonzero(batch.ids != NOTHING)
        passes = 2 * (8 * self.options.layers + 2) * width**2 + 2 * self.options.word_width * width
        output = width * (width + len(self.tokenizer))
        return 6.0 * (passes * tokens + output * np.count_nonzero(batch.labels.targets != NOTHING))
