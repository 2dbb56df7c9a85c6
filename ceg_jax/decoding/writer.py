"""What a family needs in order to decode one batch of stories on this host's devices."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import jax
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from ceg_jax.batching.ragged import Ragged, offsets_of
from ceg_jax.data.records import Likelihood, Prediction, Story
from ceg_jax.decoding.search import Strategy
from ceg_jax.devices import runtime, sharding
from ceg_jax.settings import DecodeOptions
from ceg_jax.storage.tensors import Params

T = TypeVar("T")
TokenLists = list[list[int]]
Decoded = tuple[list[Prediction], Likelihood | None]  # of one story; the likelihood is its gold ending's

# Mean and standard deviation in tokens, of ROCStories' endings and of the events that BART-base labels them with.
ENDING_LENGTH = (11.4, 2.8)
EVENT_LENGTH = (6.5, 1.9)
FILLER = 4  # the first token that is not special


class Writer(Protocol):
    """Decodes one batch of stories. It never reads a gold ending to write one."""

    def write(
        self,
        stories: Sequence[Story],
        decodings: Sequence[DecodeOptions],
        with_targets: bool = False,
        with_events: bool = True,
        kept: dict[str, Any] | None = None,
    ) -> list[Decoded]:
        """Writes each story's ending once for each of `decodings`. The events' text is left out if it is not wanted.

        A caller that writes these stories again, with other weights, may pass the same `kept` to spare their packing.
        That does not hold for stories with shuffled events, which the weights wrote.
        """

    def likelihoods(self, items: Sequence[tuple[Story, Sequence[str]]]) -> list[list[Likelihood]]:
        """Scores each story's candidate endings."""

    def dry_run(self, stories: Sequence[Story]) -> float:
        """Writes to typical lengths whatever the weights, for an estimate. Returns the FLOP that this needs."""


@struct.dataclass
class Written:
    tokens: Array  # [packs, items, most new tokens]
    lengths: Array  # [packs, items]

    def lists(self, items: Any) -> TokenLists:
        """`items` indexes [packs, items]."""
        tokens, lengths = np.asarray(self.tokens)[items], np.asarray(self.lengths)[items]
        return in_groups(tokens[np.arange(tokens.shape[-1]) < lengths[:, None]].tolist(), lengths.tolist())


def ending_strategy(options: DecodeOptions, steps: int, end: int) -> Strategy:
    strategy = Strategy(steps, options.beams, options.length_penalty, options.no_repeat_ngram, end=end)
    return replace(strategy, top_p=options.top_p, temperature=options.temperature) if options.samples else strategy


def sampling_seeds(contexts: Ragged, options: DecodeOptions) -> np.ndarray:
    """Returns [stories x samples, 2] from each story itself, so that no sample depends on its place or the devices."""
    digests = [zlib.crc32(contexts[story].tobytes()) for story in range(len(contexts))]
    words = 2 * max(options.samples, 1)
    return np.reshape([np.random.SeedSequence([options.seed, each]).generate_state(words) for each in digests], (-1, 2))


def in_groups(values: Iterable[T], counts: Iterable[int]) -> list[list[T]]:
    remaining = iter(values)
    return [list(itertools.islice(remaining, count)) for count in counts]


class Devices:
    def __init__(self, params: Params, mesh: Mesh) -> None:
        """`params` must be whole on every device of `mesh`."""
        self.params, self.mesh = params, mesh

    def call(self, program: Callable[..., Any], *packed: Any, **static: Any) -> Any:
        """program(params, *packed, **static). Every array in and out starts with the packs' axis."""
        results = compiled(program, self.mesh, **static)(self.params, packed)
        # On a CPU, NumPy's view of a result that found no memory aborts the process. Waiting raises an error instead.
        return jax.block_until_ready(results) if sharding.platform_of(self.mesh) == "cpu" else results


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


def typical_lengths(length: tuple[float, float], count: int, most: np.ndarray | int) -> np.ndarray:
    """Returns the tokens that the search would write, the closing one included."""
    words = np.maximum(2, np.random.default_rng(0).normal(*length, count).round().astype(np.int64))
    return np.minimum(words + 1, most)


def filler(lengths: np.ndarray) -> Ragged:
    return Ragged(np.full(lengths.sum(), FILLER, np.int32), offsets_of(lengths))
