"""LayerNorm(x + dropout(branch + branch_bias)) in one pass over [tokens, width], and all its gradients in another."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ceg_jax.nn.dropout import Dropout
from ceg_jax.nn.kernels.tiles import Ref, Span, dropout_factor, launch, load, places, store, whole

EPSILON = 1e-5  # PyTorch's
ROWS = 4  # in a tile
BACKWARD_PROGRAMS = 512  # enough to fill a GPU; each writes its share of the vectors' gradients


@jax.custom_vjp
def fused_residual_norm(
    x: Array, branch: Array, branch_bias: Array, scale: Array, bias: Array, dropout: Dropout
) -> Array:
    return _forward(x, branch, branch_bias, scale, bias, dropout)[0]


def _forward(x: Array, branch: Array, branch_bias: Array, scale: Array, bias: Array, dropout: Dropout) -> tuple:
    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    y, standardised, inverse_deviation = launch(
        _forward_kernel,
        "residual_norm",
        warps=4,
        grid=(pl.cdiv(len(x), ROWS),),
        in_specs=[*[pl.no_block_spec] * 5, whole(dropout)],
        out_shape=[like_x, like_x, jax.ShapeDtypeStruct(x.shape[:1], jnp.float32)],
    )(x, branch, branch_bias, scale, bias, dropout)
    return y, (standardised, inverse_deviation, scale, dropout)


def _forward_kernel(
    x: Ref, branch: Ref, branch_bias: Ref, scale: Ref, bias: Ref, dropout: Dropout, *results: Ref
) -> None:
    y, standardised, inverse_deviations = results
    width = x.shape[1]
    rows, columns = (pl.program_id(0) * ROWS, ROWS), (0, pl.next_power_of_2(width))
    added = load(branch, rows, columns) + load(branch_bias, columns)[None]
    summed = load(x, rows, columns) + added * dropout_factor(dropout, _index(rows, columns, width))
    centred = jnp.where(places(columns)[None] < width, summed - _mean(summed, width), 0)
    inverse_deviation = jax.lax.rsqrt((centred * centred).sum(axis=1) / width + EPSILON)
    result = centred * inverse_deviation[:, None]
    store(y, result * load(scale, columns)[None] + load(bias, columns)[None], rows, columns)
    store(standardised, result, rows, columns)
    store(inverse_deviations, inverse_deviation, rows)


def _backward(saved: tuple, gradient: Array) -> tuple[Array, Array, Array, Array, Array, None]:
    tokens, width = gradient.shape
    tiles = pl.cdiv(tokens, ROWS * BACKWARD_PROGRAMS)
    programs, like_x = pl.cdiv(tokens, ROWS * tiles), jax.ShapeDtypeStruct(gradient.shape, gradient.dtype)
    d_x, d_branch, shares = launch(
        functools.partial(_backward_kernel, tiles=tiles),
        "residual_norm_backward",
        warps=8,
        grid=(programs,),
        in_specs=[*[pl.no_block_spec] * 4, whole(saved[-1])],
        out_specs=[*[pl.no_block_spec] * 2, pl.BlockSpec((None, 3, width), lambda program: (program, 0, 0))],
        out_shape=[like_x, like_x, jax.ShapeDtypeStruct((programs, 3, width), jnp.float32)],
    )(gradient, *saved)
    d_branch_bias, d_scale, d_bias = shares.sum(axis=0)
    return d_x, d_branch, d_branch_bias, d_scale, d_bias, None


def _backward_kernel(
    d_y: Ref, standardised: Ref, inverse_deviations: Ref, scale: Ref, dropout: Dropout, *results: Ref, tiles: int
) -> None:
    d_x, d_branch, shares = results
    width, first = d_y.shape[1], pl.program_id(0) * tiles
    columns = (0, pl.next_power_of_2(width))
    scales = load(scale, columns)[None]

    def add(tile: Array, totals: tuple[Array, ...]) -> tuple[Array, ...]:
        rows = ((first + tile) * ROWS, ROWS)
        gradient, result = (load(ref, rows, columns).astype(jnp.float32) for ref in (d_y, standardised))
        change = gradient * scales * load(inverse_deviations, rows)[:, None]
        d_summed = change - _mean(change, width) - result * _mean(change * result, width)
        d_added = d_summed * dropout_factor(dropout, _index(rows, columns, width))
        store(d_x, d_summed, rows, columns)
        store(d_branch, d_added, rows, columns)
        return totals[0] + d_added, totals[1] + gradient * result, totals[2] + gradient

    totals = jax.lax.fori_loop(0, tiles, add, (jnp.zeros((ROWS, columns[1])),) * 3)
    for number, total in enumerate(totals):
        store(shares, total.sum(axis=0)[None], (number, 1), columns)


fused_residual_norm.defvjp(_forward, _backward)


def _mean(tile: Array, width: int) -> Array:
    return tile.sum(axis=1)[:, None] / width


def _index(rows: Span, columns: Span, width: int) -> Array:
    return places(rows)[:, None] * width + places(columns)[None]
