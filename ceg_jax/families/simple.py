"""Families that read a context and write an ending, and need nothing prepared. docs/own-family.md walks through one."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ceg_jax.batching.batches import Division
from ceg_jax.batching.packing import NOTHING, round_up
from ceg_jax.batching.pairs import PaddedPacker, PairPacker, Pairs, padded
from ceg_jax.batching.ragged import Ragged
from ceg_jax.batching.tokens import Tokenizer
from ceg_jax.batching.words import WordTokenizer
from ceg_jax.data.records import Story
from ceg_jax.decoding.devices import Devices
from ceg_jax.decoding.options import DecodeOptions
from ceg_jax.decoding.search import StepFunction, recurrent
from ceg_jax.errors import Overlong, UserError
from ceg_jax.families.base import Family, Inputs, Plan, stored_options
from ceg_jax.families.card import without_full_path
from ceg_jax.families.registry import SHIPPED_FAMILIES, name_of
from ceg_jax.families.saved import load_spec
from ceg_jax.families.simple_writer import ROUNDING, SimpleWriter, score_endings
from ceg_jax.hub import locate_model
from ceg_jax.nn.compute import Compute
from ceg_jax.nn.loss import Term
from ceg_jax.nn.tensors import Params
from ceg_jax.settings import Settings
from ceg_jax.storage import Place


@dataclass(frozen=True, eq=False)
class SimpleFamily(Family):
    """A subclass writes `init`, `loss`, `start` and `step`. It gets padded batches of whole words."""

    @dataclass(frozen=True)
    class Options:
        pass

    PACKER: ClassVar[type[PairPacker]] = PaddedPacker
    WORDS: ClassVar[type[WordTokenizer]] = WordTokenizer
    VOCABULARY: ClassVar[int] = 10_000
    DECODING_SHARE: ClassVar[float] = 1 / 3  # of training's FLOP, for the same tokens

    options: Any
    tokenizer: Tokenizer
    dropout: float | None = None  # `model.dropout`
    compute: Compute = field(default=Compute())
    provenance: dict[str, Any] = field(default_factory=dict)

    @abstractmethod
    def init(self, key: Array) -> Params: ...

    def start(self, params: Params, contexts: Array) -> Any:
        """The state before the first token, from contexts of [rows, length]. Each of its arrays has a row for each."""
        raise UserError(f"{type(self).__name__} needs the methods start and step.")

    def step(self, params: Params, state: Any, tokens: Array) -> tuple[Array, Any]:
        """The logits of what follows `tokens`, [rows, vocabulary], and the new state."""
        raise UserError(f"{type(self).__name__} needs the methods start and step.")

    def reading(self, stories: Sequence[Story], contexts: Ragged, table: np.ndarray) -> Any:
        """What `continuation` reads of the stories that `table` lays out: arrays that start with its axes."""
        return padded(contexts, table, round_up(int(contexts.lengths().max(initial=1)), ROUNDING))

    def continuation(self, params: Params, reading: Any, beams: int, steps: int) -> tuple[StepFunction, Any]:
        """The search's step function, and its cache with a row for each context."""
        return recurrent_continuation(functools.partial(self.step, params), self.start(params, reading), beams)

    def for_writing(self, cache: Any, seeds: Array) -> Any:
        """Readies a cache of [1, items] to write endings, not to score them. Each item has two random uint32."""
        return cache

    @classmethod
    def create(cls, options: Any, stories: Sequence[Story]) -> Self:
        """A new model's spec, given its training stories."""
        texts = (text for story in stories for text in (*story.context, story.ending or ""))
        return cls(options, cls.WORDS.of(texts, getattr(options, "vocabulary", cls.VOCABULARY)))

    def pairs(self, stories: Sequence[Story]) -> Pairs:
        return Pairs.of(stories, self.tokenizer)

    @property
    def max_tokens(self) -> int:
        """In a context, and in an ending."""
        return 4096

    @classmethod
    def plan(cls, inputs: Inputs, *, estimate: bool = False) -> Plan:
        settings = inputs.settings
        spec = (
            cls._continuing(settings) if settings.joint.init else cls.create(settings.options, inputs.stories["train"])
        )
        spec = replace(
            spec, dropout=settings.model.dropout, compute=settings.model.compute, provenance=inputs.provenance
        )
        spec.check(inputs.all_stories)
        spec = spec.informed(inputs)
        spec._try_out(inputs.stories["train"][0])
        return _SimplePlan(settings, inputs.source, inputs.stories, spec)

    def informed(self, inputs: Inputs) -> Self:
        """With what it takes from a run's other files."""
        return self

    def fingerprints(self) -> dict[str, str]:
        """Of what it took from them, by the key that names each."""
        return {}

    def starting_points(self) -> dict[str, Callable[[], str]]:
        """How to fingerprint what a new model's weights start from, by the key that names it."""
        return {}

    def _try_out(self, story: Story) -> None:
        """Traces each method once, so that a mistake in it does not wait for the first dev pass, or for the save."""
        shapes, name = self.param_shapes(), type(self).__name__
        keys = [getattr(key, "key", None) for path, _ in jax.tree.leaves_with_path(shapes) for key in path]
        if not isinstance(shapes, dict) or not all(isinstance(key, str) and "/" not in key for key in keys):
            raise UserError(f"{name}.init must return nested dicts of arrays, under names without a slash.")
        terms = jax.eval_shape(self.loss, shapes, self.packer(self.examples([story]), 1).batch(np.arange(1)), None)
        if not isinstance(terms, dict) or not all(isinstance(term, Term) for term in terms.values()):
            raise UserError(f'{name}.loss must return a dict of terms, such as {{"ending": token_loss(...)}}.')
        tokens = jnp.zeros((1, 1, 1), jnp.int32)
        reading = self.reading([story], self.pairs([story]).contexts, np.zeros((1, 1), np.int64))
        jax.eval_shape(functools.partial(score_endings, spec=self), shapes, reading, tokens, tokens)

    @classmethod
    def _continuing(cls, settings: Settings) -> Self:
        start = load_spec(locate_model(settings.joint.init))
        may_extend = issubclass(cls, type(start)) and name_of(cls) not in SHIPPED_FAMILIES  # a user's own subclass
        if not (isinstance(start, SimpleFamily) and (type(start) is cls or may_extend)):
            raise UserError(f"joint.init is a model of {name_of(type(start))}, and model.family is {name_of(cls)}.")
        spec = cls(**vars(start) | {"options": settings.options})
        if spec.param_shapes() != start.param_shapes():
            raise UserError(
                f"joint.init has other sizes than the model.* keys give: {dataclasses.asdict(start.options)}."
            )
        return spec

    @classmethod
    def ignores(cls, values: Mapping[str, Any], labelled: bool) -> list[str]:
        is_random = values["decode.samples"] or cls.for_writing is not SimpleFamily.for_writing
        from_init = ["model.pretrained", "model.vocabulary", "model.word_vectors"] if values["joint.init"] else []
        return from_init if is_random else [*from_init, "decode.seed"]

    @classmethod
    def effect_of(cls, key: str, inputs: Inputs) -> Any:
        if key == "model.vocabulary":
            return len(cls.create(inputs.settings.options, inputs.stories["train"]).tokenizer)
        return super().effect_of(key, inputs)

    def describe(self) -> dict[str, Any]:
        options = {name: without_full_path(value) for name, value in dataclasses.asdict(self.options).items()}
        return {"options": options, "dropout": self.dropout}

    @classmethod
    def restore(cls, stored: dict[str, Any], folder: Place) -> Self:
        options = stored_options(cls.Options, stored["options"], folder)
        return cls(options, cls.WORDS.load(folder), stored["dropout"], provenance=stored["provenance"])

    def with_compute(self, compute: Compute) -> Self:
        return replace(self, compute=compute)

    def param_shapes(self) -> Params:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def initial_params(self, settings: Settings, start: Params | None) -> Params:
        return start or jax.device_get(jax.jit(self.init)(jax.random.key(settings.seed)))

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
        """A rough guess: that each of the endings' tokens meets every weight once."""
        return 6.0 * self._weight_count * np.count_nonzero(batch.targets != NOTHING)

    @functools.cached_property
    def _weight_count(self) -> int:
        return sum(array.size for array in jax.tree.leaves(self.param_shapes()))

    def writer(self, devices: Devices, options: DecodeOptions, batch_size: int) -> SimpleWriter:
        return SimpleWriter(self, devices, options, batch_size)


class _SimplePlan(Plan):
    joint: SimpleFamily

    def fingerprints(self) -> dict[str, str]:
        return self.joint.fingerprints()

    def starting_points(self) -> dict[str, Callable[[], str]]:
        return {} if self.settings.joint.init else self.joint.starting_points()


def recurrent_continuation(step: Callable[..., Any], state: Any, beams: int) -> tuple[StepFunction, Any]:
    return recurrent(step), jax.tree.map(lambda array: array[:, None].repeat(beams, axis=1), state)
