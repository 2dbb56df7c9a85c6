"""Weights that are split over devices. Each is gathered when a layer reads it, and its gradient is reduce-scattered."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax import struct
from jax import Array

from ceg_jax.nn.dense import PROJECTED
from ceg_jax.sharding import FSDP


class Shard(struct.PyTreeNode, nn.meta.AxisMetadata):
    """This device's part of a weight, under `shard_map`. Flax unboxes it when a module asks for the parameter."""

    part: Array
    axis: int = struct.field(pytree_node=False)
    sent_as: str = struct.field(pytree_node=False, default="float32")

    def unbox(self) -> Array:
        return _whole(self.part, self.axis, self.sent_as)

    def replace_boxed(self, val: Any) -> "Shard":
        return self.replace(part=val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> "Shard":
        return self.replace(axis=self.axis + (index <= self.axis))

    def remove_axis(self, index: int, params: dict[Any, Any]) -> "Shard":
        return self.replace(axis=self.axis - (index < self.axis))


def as_shards(params: Any, specs: Any) -> Any:
    return jax.tree.map(lambda x, spec: Shard(x, tuple(spec).index(FSDP)) if FSDP in spec else x, params, specs)


def sent_as(dtype: str, params: Any) -> Any:
    """A layer reads its matrices only in the compute type, so they may travel in it."""
    return jax.tree.map(lambda x: x.replace(sent_as=dtype) if _is_shard(x) else x, params, is_leaf=_is_shard)


def is_split(params: Any) -> bool:
    return any(map(_is_shard, jax.tree.leaves(params, _is_shard)))


def gathering_again(layer: Callable[..., Any]) -> Callable[..., Any]:
    """The backward pass gathers the weights anew. It keeps what the products and fused kernels made of them."""
    policies = jax.checkpoint_policies
    kept = policies.save_only_these_names(PROJECTED), lambda step, *_, **__: step.name == "pallas_call"
    return jax.checkpoint(layer, policy=policies.save_from_both_policies(*kept))


def _is_shard(node: Any) -> bool:
    return isinstance(node, Shard)


def _gather(part: Array, axis: int, sent_as: str) -> Array:
    return jax.lax.all_gather(part.astype(sent_as), FSDP, axis=axis, tiled=True).astype(part.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _whole(part: Array, axis: int, sent_as: str) -> Array:
    """Its gradient is summed in float32, whatever it was sent as."""
    return _gather(part, axis, sent_as)


_whole.defvjp(
    lambda *arguments: (_gather(*arguments), None),
    lambda axis, _, __, gradient: (jax.lax.psum_scatter(gradient, FSDP, scatter_dimension=axis, tiled=True),),
)
