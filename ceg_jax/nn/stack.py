"""Running the layers of a stack, each as a pure function of its weights, so that all layers of a kind are traced once.

Under FSDP a layer's weights are gathered when it reads them, and their gradients are reduce-scattered.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax import struct
from jax import Array

from ceg_jax.devices.sharding import FSDP
from ceg_jax.nn.layers import PROJECTED


def apply_layers(layers: Sequence[nn.Module], x: Array, inputs: Sequence[tuple[Any, ...]]) -> tuple[Array, list[Any]]:
    """Each layer takes x and its own other inputs. Returns the last x, and every layer's second result."""
    weights, results = [layer.variables.get("params") for layer in layers], []
    for index, layer in enumerate(layers):
        if _is_split(following := weights[index + 1 : index + 2]):
            # The next layer's weights arrive while this one runs, and going back, their gradients leave. Left to
            # itself, the compiler would hold every whole gradient until the end.
            x, [weights[index + 1]] = jax.lax.optimization_barrier((x, following))
        x, result = apply_layer(layer, "__call__", x, *inputs[index], weights=weights[index])
        results.append(result)
    return x, results


def apply_layer(layer: nn.Module, method: str, *inputs: Any, weights: Any = None) -> Any:
    if layer.is_initializing():
        return getattr(layer, method)(*inputs)
    return _apply(layer.clone(parent=None, name=None), method, weights or layer.variables["params"], *inputs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(layer: nn.Module, method: str, weights: Any, *inputs: Any) -> Any:
    compute = layer.compute
    run: Callable[..., Any] = functools.partial(layer.apply, method=method)
    if compute.remat:
        run = jax.checkpoint(run)
    elif _is_split(weights):
        run = _gathering_again(run)
    return run({"params": _sent_as(compute.dtype, weights)}, *inputs)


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


def _sent_as(dtype: str, params: Any) -> Any:
    """A layer reads its matrices only in the compute type, so they may travel in it."""
    return jax.tree.map(lambda x: x.replace(sent_as=dtype) if _is_shard(x) else x, params, is_leaf=_is_shard)


def _is_split(params: Any) -> bool:
    return any(map(_is_shard, jax.tree.leaves(params, _is_shard)))


def _gathering_again(layer: Callable[..., Any]) -> Callable[..., Any]:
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
