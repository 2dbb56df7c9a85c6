"""Attention with dropout that never writes its scores, and reads each head where the projection left it.

It is FlashAttention's method (Dao et al., 2022). A *group* is the queries that share their keys. Queries, keys and
values are [groups, length, heads, head width], and the mask is [groups, queries, keys].
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ceg_jax.nn.dropout import Dropout
from ceg_jax.nn.kernels.tiles import Ref, Span, dropout_factor, launch, load, places, store, whole
from ceg_jax.nn.ops import MASKED

# In a tile. With more, the backward pass overflows an H100's registers.
QUERIES, BACKWARD_QUERIES = 64, 32
KEYS = {"bfloat16": 128, "float32": 64}


@jax.custom_vjp
def fused_attention(queries: Array, keys: Array, values: Array, mask: Array, dropout: Dropout) -> Array:
    return _forward(queries, keys, values, mask, dropout)[0]


def _forward(queries: Array, keys: Array, values: Array, mask: Array, dropout: Dropout) -> tuple[Array, tuple]:
    groups, length, heads, _ = queries.shape
    inputs = (queries, keys, values, mask.astype(jnp.int8), dropout)
    mixed, log_totals = launch(
        _forward_kernel,
        "attention",
        warps=4,
        grid=(heads, pl.cdiv(length, QUERIES), groups),
        in_specs=_input_specs(*inputs),
        out_specs=[_one_head(queries), _totals_of_one_head(length)],
        out_shape=[
            jax.ShapeDtypeStruct(queries.shape, queries.dtype),
            jax.ShapeDtypeStruct((groups, heads, length), jnp.float32),
        ],
    )(*inputs)
    return mixed, (inputs, mixed, log_totals)


def _forward_kernel(q: Ref, k: Ref, v: Ref, mask: Ref, dropout: Dropout, mixed: Ref, log_totals: Ref) -> None:
    """Takes one tile of queries against each tile of keys in turn."""
    rows, width, matrix = (pl.program_id(1) * QUERIES, QUERIES), (0, q.shape[1]), _matrix_number()
    queries, keys = load(q, rows, width), KEYS[k.dtype.name]

    def add(tile: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, highest, total = running
        columns = (tile * keys, keys)
        scores = _scores(queries, load(k, columns, width), load(mask, rows, columns))
        higher = jnp.maximum(highest, scores.max(axis=1))
        weights, shrink = jnp.exp(scores - higher[:, None]), jnp.exp(highest - higher)
        dropped = weights * dropout_factor(dropout, _index(matrix, mask, rows, columns))
        result = result * shrink[:, None] + _dot("qk,kd", dropped.astype(v.dtype), load(v, columns, width))
        return result, higher, total * shrink + weights.sum(axis=1)

    start = jnp.zeros(queries.shape), jnp.full(QUERIES, MASKED, jnp.float32), jnp.zeros(QUERIES)
    result, highest, total = jax.lax.fori_loop(0, pl.cdiv(k.shape[0], keys), add, start)
    store(mixed, result / total[:, None], rows, width)
    store(log_totals, highest + jnp.log(total), rows)


def _backward(saved: tuple, gradient: Array) -> tuple[Array, Array, Array, None, None]:
    inputs, mixed, log_totals = saved
    queries, keys = inputs[:2]
    groups, length, heads, width = queries.shape
    tiles, like_keys = pl.cdiv(keys.shape[1], KEYS[keys.dtype.name]), jax.ShapeDtypeStruct(keys.shape, keys.dtype)
    share = pl.BlockSpec((None, None, length, None, width), lambda head, tile, group: (tile, group, 0, head, 0))
    query_shares, key_gradient, value_gradient = launch(
        _backward_kernel,
        "attention_backward",
        warps=8,
        grid=(heads, tiles, groups),
        in_specs=[*_input_specs(*inputs), _one_head(mixed), _totals_of_one_head(length), _one_head(gradient)],
        out_specs=[share, _one_head(keys), _one_head(keys)],
        out_shape=[jax.ShapeDtypeStruct((tiles, *queries.shape), queries.dtype), like_keys, like_keys],
    )(*inputs, mixed, log_totals, gradient)
    return query_shares.sum(axis=0), key_gradient, value_gradient, None, None


def _backward_kernel(
    q: Ref, k: Ref, v: Ref, mask: Ref, dropout: Dropout, mixed: Ref, log_totals: Ref, d_mixed: Ref, *results: Ref
) -> None:
    """Takes one tile of keys against each tile of queries in turn. It writes its own share of the queries' gradient."""
    d_q, d_k, d_v = results
    size = KEYS[k.dtype.name]
    columns, width, matrix = (pl.program_id(1) * size, size), (0, q.shape[1]), _matrix_number()
    keys, values = load(k, columns, width), load(v, columns, width)

    def add(tile: Array, running: tuple[Array, Array]) -> tuple[Array, Array]:
        d_keys, d_values = running
        rows = (tile * BACKWARD_QUERIES, BACKWARD_QUERIES)
        queries, gradient = load(q, rows, width), load(d_mixed, rows, width)
        weights = jnp.exp(_scores(queries, keys, load(mask, rows, columns)) - load(log_totals, rows)[:, None])
        factor = dropout_factor(dropout, _index(matrix, mask, rows, columns))
        expected = (gradient.astype(jnp.float32) * load(mixed, rows, width)).sum(axis=1)
        d_scores = weights * (_dot("qd,kd", gradient, values) * factor - expected[:, None])
        d_scores = (d_scores * (1 / math.sqrt(q.shape[1]))).astype(q.dtype)
        store(d_q, _dot("qk,kd", d_scores, keys), rows, width)
        dropped = (weights * factor).astype(q.dtype)
        return d_keys + _dot("qk,qd", d_scores, queries), d_values + _dot("qk,qd", dropped, gradient)

    start = jnp.zeros(keys.shape), jnp.zeros(keys.shape)
    d_keys, d_values = jax.lax.fori_loop(0, pl.cdiv(q.shape[0], BACKWARD_QUERIES), add, start)
    store(d_k, d_keys, columns, width)
    store(d_v, d_values, columns, width)


fused_attention.defvjp(_forward, _backward)


def _scores(queries: Array, keys: Array, mask: Array) -> Array:
    return jnp.where(mask != 0, _dot("qd,kd", queries, keys) * (1 / math.sqrt(queries.shape[1])), MASKED)


def _dot(axes: str, left: Array, right: Array) -> Array:
    """Sums over the axis that the two share."""
    left_axes, right_axes = axes.split(",")
    [shared] = set(left_axes) & set(right_axes)
    contracted = (left_axes.index(shared),), (right_axes.index(shared),)
    return jax.lax.dot_general(left, right, (contracted, ((), ())), preferred_element_type=jnp.float32)


def _matrix_number() -> Array:
    return pl.program_id(2) * pl.num_programs(0) + pl.program_id(0)


def _index(matrix: Array, mask: Ref, rows: Span, columns: Span) -> Array:
    """Into [groups, heads, queries, keys], flattened, so that the plain path drops the same weights."""
    return ((matrix * mask.shape[0] + places(rows)) * mask.shape[1])[:, None] + places(columns)[None, :]


def _input_specs(queries: Array, keys: Array, values: Array, mask: Array, dropout: Dropout) -> list:
    one_group = pl.BlockSpec((None, *mask.shape[1:]), lambda head, tile, group: (group, 0, 0))
    return [_one_head(queries), _one_head(keys), _one_head(values), one_group, whole(dropout)]


def _one_head(array: Array) -> pl.BlockSpec:
    return pl.BlockSpec((None, array.shape[1], None, array.shape[3]), lambda head, tile, group: (group, 0, head, 0))


def _totals_of_one_head(length: int) -> pl.BlockSpec:
    return pl.BlockSpec((None, None, length), lambda head, tile, group: (group, head, 0))
