"""The layers of a Transformer. Activations are [packs, rows, length, width]."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from ceg_jax.nn.cpu import computed_once
from ceg_jax.nn.dropout import Dropout, Seed, dropout_of
from ceg_jax.nn.kernels.attention import fused_attention
from ceg_jax.nn.kernels.residual_norm import EPSILON, fused_residual_norm
from ceg_jax.nn.ops import MASKED, einsum
from ceg_jax.settings import Compute
from ceg_jax.storage.tensors import Params

INITIAL_WEIGHTS = nn.initializers.normal(0.02)
PROJECTED = "projected"  # names a layer's result, for jax.checkpoint


class Affine(NamedTuple):
    """A layer's result with its bias not yet added, so that the next kernel can add it, and sum its gradient."""

    product: Array  # [tokens, features]
    bias: Array

    def summed(self) -> Array:
        return checkpoint_name(_add_bias(*self), PROJECTED)


@jax.custom_jvp
def _add_bias(rows: Array, bias: Array) -> Array:
    """Adds in the rows' own type, as cuBLAS does for free. The bias's gradient is still summed in float32."""
    return rows + bias.astype(rows.dtype)


@_add_bias.defjvp
def _add_bias_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    rows, bias = tangents
    return _add_bias(*primals), (rows + bias).astype(rows.dtype)


class Dense(nn.Module):
    features: int
    compute: Compute

    @nn.compact
    def __call__(self, x: Array) -> Affine:
        kernel = self.param("kernel", INITIAL_WEIGHTS, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        rows = einsum("ti,io->to", x.reshape(-1, x.shape[-1]), kernel, self.compute)
        return Affine(checkpoint_name(rows, PROJECTED), bias)


def linear(layer: Params, x: Array, compute: Compute) -> Array:
    """Applies a linear layer outside a Flax module.

    `layer` has a kernel, and may have a bias. The result is float32.
    """
    rows = einsum("ti,io->to", x.reshape(-1, x.shape[-1]), layer["kernel"], compute, "float32")
    return (Affine(rows, layer["bias"]).summed() if "bias" in layer else rows).reshape(*x.shape[:-1], rows.shape[-1])


def new_linear(key: Array, inputs: int, outputs: int, *, bias: bool = False) -> Params:
    """Initialises a layer as TensorFlow does."""
    layer = {"kernel": nn.initializers.glorot_uniform()(key, (inputs, outputs))}
    return layer | {"bias": jax.numpy.zeros(outputs)} if bias else layer


class LayerNorm(nn.Module):
    width: int
    compute: Compute
    branch_dropout: float = 0.0

    def setup(self) -> None:
        self.scale = self.param("scale", nn.initializers.ones, (self.width,))
        self.bias = self.param("bias", nn.initializers.zeros, (self.width,))

    def __call__(self, x: Array) -> Array:
        return layer_norm(x, self.scale, self.bias, EPSILON, self.compute.dtype)

    def of_sum(self, x: Array, branch: Affine, seed: Seed) -> Array:
        """LayerNorm(x + dropout(branch)), which ends each part of a layer."""
        dropout = dropout_of(self, seed, self.branch_dropout)
        if self.compute.fused:
            rows = x.reshape(branch.product.shape)
            return fused_residual_norm(rows, *branch, self.scale, self.bias, dropout).reshape(x.shape)
        return self(residual(x, branch, dropout))


def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float, dtype: str = "float32") -> Array:
    """Takes the variance in two passes, as PyTorch does, and in float32 whatever the type of the result."""
    rows = standardise(x.reshape(-1, x.shape[-1]).astype(jnp.float32), epsilon)
    return computed_once((rows * scale + bias).astype(dtype)).reshape(x.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def standardise(x: Array, epsilon: float) -> Array:
    """Its derivative is written out to need the result and not `x`, which saves an eighth of a step's activations."""
    return _with_inverse_deviation(x, epsilon)[0]


@standardise.defjvp
def _standardise_jvp(epsilon: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y, inverse_deviation = _with_inverse_deviation(*primals, epsilon)
    change = computed_once(*tangents) * inverse_deviation
    return y, computed_once(change - change.mean(-1, keepdims=True) - y * (change * y).mean(-1, keepdims=True))


def _with_inverse_deviation(x: Array, epsilon: float) -> tuple[Array, Array]:
    x = computed_once(x)
    centred = x - x.mean(-1, keepdims=True)
    inverse_deviation = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)
    return computed_once(centred * inverse_deviation), inverse_deviation


def residual(x: Array, branch: Affine, dropout: Dropout) -> Array:
    return computed_once(x + dropout.drop(branch.summed()).reshape(x.shape))


def gelu(x: Array) -> Array:
    """Returns the exact GELU, not the tanh approximation that is JAX's default."""
    return 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2)))


# The backward pass needs only `hidden`, and none of the float32 steps.
@functools.partial(jax.checkpoint, static_argnums=0)
def _activate(name: str, hidden: Array, dropout: Dropout) -> Array:
    activations: dict[str, Callable[[Array], Array]] = {"gelu": gelu, "gelu_new": jax.nn.gelu, "relu": jax.nn.relu}
    return dropout.drop(activations[name](hidden.astype(jnp.float32))).astype(hidden.dtype)


class FeedForward(nn.Module):
    hidden: int
    activation: str  # as transformers names it
    dropout: float
    compute: Compute

    @nn.compact
    def __call__(self, x: Array, seed: Seed) -> Affine:
        hidden = Dense(self.hidden, self.compute, name="up")(x).summed()
        activated = _activate(self.activation, hidden, dropout_of(self, seed, self.dropout))
        return Dense(x.shape[-1], self.compute, name="down")(activated)


@struct.dataclass
class KeyValues:
    keys: Array  # [packs, rows, heads, length, head width]
    values: Array

    def write(self, new: "KeyValues", slot: Array) -> "KeyValues":
        written = jax.tree.map(lambda old, part: jax.lax.dynamic_update_slice_in_dim(old, part, slot, 3), self, new)
        return jax.tree.map(computed_once, written)  # a second write, for a second reader, would copy the cache


@struct.dataclass
class Unprojected:
    """A memory for few queries, which go through the keys' and values' matrices so that its many slots need not."""

    slots: KeyValues  # one head as wide as the model, which all the heads read
    key_kernel: Array  # [heads, head width, width]
    value_kernel: Array  # [heads, width, head width]
    value_bias: Array  # [heads, 1, head width]

    def attend(self, queries: Array, mask: Array, compute: Compute) -> Array:
        packs, rows, heads, count, _ = queries.shape
        # `attend` divides by the root of the width, which is now `heads` times as large.
        wide = einsum("prhqd,hdw->prhqw", queries * math.sqrt(heads), self.key_kernel, compute)
        wide, mask = wide.reshape(packs, rows, 1, heads * count, -1), jnp.tile(mask, (heads, 1))
        mixed = attend(wide, self.slots, mask, Dropout(), compute).reshape(packs, rows, heads, count, -1)
        return _add_bias(einsum("prhqw,hwd->prhqd", mixed, self.value_kernel, compute), self.value_bias)


Memory = KeyValues | Unprojected


class Attention(nn.Module):
    width: int
    heads: int
    dropout: float
    compute: Compute

    def setup(self) -> None:
        self.query, self.key, self.value, self.output = (Dense(self.width, self.compute) for _ in range(4))

    def project(self, x: Array) -> KeyValues:
        # The keys' bias moves all of a query's scores alike, so the softmax never sees it.
        return KeyValues(self._by_head(self.key(x).product, x), self._by_head(self.value(x).summed(), x))

    def unprojected(self, x: Array) -> Unprojected:
        key, value = (self.variables["params"][name] for name in ("key", "value"))
        keys, values = (layer["kernel"].reshape(self.width, self.heads, -1) for layer in (key, value))
        slots = x[:, :, None].astype(self.compute.dtype)
        bias = value["bias"].reshape(self.heads, 1, -1)
        return Unprojected(KeyValues(slots, slots), keys.transpose(1, 2, 0), values.swapaxes(0, 1), bias)

    def project_own(self, x: Array) -> tuple[Array, KeyValues]:
        """Also hands x on. Behind the barriers, cuBLAS adds each projection's gradient to x's within its product."""
        in_turn = jax.lax.optimization_barrier if self.compute.fused else lambda x: x
        keys = self._by_head(self.key(x).product, x)
        values = self._by_head(self.value(x := in_turn(x)).summed(), x)
        return in_turn(x), KeyValues(keys, values)

    def __call__(self, x: Array, attended: Memory, mask: Array, seed: Seed) -> Affine:
        """`mask` is [packs, rows, queries, keys]. Where it has one row, all the pack's rows share their keys."""
        queries = self._by_head(self.query(x).summed(), mask)
        if isinstance(attended, Unprojected):
            mixed = attended.attend(queries, mask, self.compute)
        else:
            mixed = attend(queries, attended, mask, dropout_of(self, seed, self.dropout), self.compute)
        return self.output(mixed.swapaxes(2, 3).reshape(x.shape))

    def _by_head(self, vectors: Array, like: Array) -> Array:
        return vectors.reshape(*like.shape[:3], self.heads, -1).swapaxes(2, 3)


def attend(queries: Array, attended: KeyValues, mask: Array, dropout: Dropout, compute: Compute) -> Array:
    """A mask of floats is added to the logits."""
    is_bias = jnp.issubdtype(mask.dtype, jnp.floating)
    if compute.fused and not is_bias:  # the compiler cancels these transposes against the caller's
        groups = (jax.lax.collapse(x.swapaxes(2, 3), 0, 2) for x in (queries, attended.keys, attended.values))
        mixed = fused_attention(*groups, jax.lax.collapse(mask, 0, 2), dropout)
        return mixed.reshape(*mask.shape[:2], *mixed.shape[1:]).swapaxes(2, 3)
    scores = einsum("prhqd,prhkd->prhqk", queries, attended.keys, compute, "float32")
    scores, mask = scores / math.sqrt(queries.shape[-1]), mask[:, :, None]
    weights = jax.nn.softmax(scores + mask if is_bias else jnp.where(mask, scores, MASKED))
    return einsum("prhqk,prhkd->prhqd", dropout.drop(weights).astype(queries.dtype), attended.values, compute)
