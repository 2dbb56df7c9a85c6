"""What the kernels share. Triton works on tiles whose sides are powers of two, so the edges of arrays are masked."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ceg_jax.nn.cpu import on_cpu
from ceg_jax.nn.dropout import Dropout

HAS_TRITON = importlib.util.find_spec("jax.experimental.pallas.triton") is not None  # until JAX 0.12
if HAS_TRITON:
    from jax.experimental.pallas import triton

Ref = Any  # a kernel's view of an array
Span = tuple[Any, int]  # where a tile starts on one axis, and its size


def launch(kernel: Callable[..., None], name: str, warps: int, **layout: Any) -> Callable[..., Any]:
    """A CPU interprets the kernel, which is how the tests run it."""
    options = triton.CompilerParams(num_warps=warps, num_stages=1)
    return pl.pallas_call(kernel, name=name, compiler_params=options, interpret=on_cpu(), **layout)


def load(ref: Ref, *spans: Span) -> Array:
    """Reads zero outside the array."""
    return triton.load(_view(ref, spans), mask=_inside(ref, spans), other=0)


def store(ref: Ref, tile: Array, *spans: Span) -> None:
    triton.store(_view(ref, spans), tile.astype(ref.dtype), mask=_inside(ref, spans))


def places(span: Span) -> Array:
    return span[0] + jnp.arange(span[1], dtype=jnp.int32)


def dropout_factor(dropout: Dropout, index: Array) -> Array | float:
    """Returns what `dropout.drop` multiplies by, at these places of the flattened array."""
    if dropout.seed is None:
        return 1.0
    return jnp.where(dropout.keeps(index), jnp.float32(1 / (1 - dropout.rate)), 0)


def whole(dropout: Dropout) -> Dropout:
    """Returns the block specification that shows every program the seed."""
    return jax.tree.map(lambda _: pl.BlockSpec((2,), lambda *_: (0,)), dropout)


def _view(ref: Ref, spans: tuple[Span, ...]) -> Ref:
    return ref.at[tuple(pl.ds(*span) for span in spans)]


def _inside(ref: Ref, spans: tuple[Span, ...]) -> Array:
    inside = [places(span) < size for span, size in zip(spans, ref.shape, strict=True)]
    return inside[0] if len(inside) == 1 else inside[0][:, None] & inside[1][None, :]
