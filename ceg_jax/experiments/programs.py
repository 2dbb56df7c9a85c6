"""Compiling programs without running them, and what a stage made of them costs."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax

from ceg_jax import runtime


@dataclass(frozen=True)
class Program:
    """The compiler's own plan. Bytes are for one device."""

    text: str
    argument_bytes: int
    output_bytes: int  # less those that take an argument's place
    scratch_bytes: int

    @classmethod
    def of(cls, compiled: Any) -> "Program":
        memory = compiled.memory_analysis()
        outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return cls(compiled.as_text(), memory.argument_size_in_bytes, outputs, memory.temp_size_in_bytes)

    @property
    def peak_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes + self.scratch_bytes


@dataclass(frozen=True)
class Cost:
    """Of a whole stage."""

    steps: int  # updates, or batches decoded
    flop: float  # that the model needs: no padding, and nothing computed twice
    least_seconds: float
    peak_bytes: int  # of one device
    fixed_bytes: int  # the part of the peak that a smaller batch would not lower
    stories_at_once: int  # on a device in training, and on a host in decoding
    main: Program  # at its commonest shape
    main_seconds: float


def compile_all(lowered: Sequence[Any]) -> list[Program]:
    """Side by side, since most of a compilation uses one core."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        programs = list(threads.map(lambda one: Program.of(one.compile()), lowered))
    runtime.release_freed_memory()
    return programs


def abstract(tree: Any, sharding: Any) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), tree)


def bytes_on_a_device(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
