"""Calling a layer as a pure function of its weights: all layers of a kind are then traced once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from ceg_jax.nn import fsdp


def through_all(layers: Sequence[nn.Module], x: Array, inputs: Sequence[tuple[Any, ...]]) -> tuple[Array, list[Any]]:
    """Each layer takes x and its own other inputs. Returns the last x, and every layer's second result."""
    weights, results = [layer.variables.get("params") for layer in layers], []
    for index, layer in enumerate(layers):
        if fsdp.is_split(following := weights[index + 1 : index + 2]):
            # The next layer's weights arrive while this one runs, and going back, their gradients leave. Left to
            # itself, the compiler would hold every whole gradient until the end.
            x, [weights[index + 1]] = jax.lax.optimization_barrier((x, following))
        x, result = through(layer, "__call__", x, *inputs[index], weights=weights[index])
        results.append(result)
    return x, results


def through(layer: nn.Module, method: str, *inputs: Any, weights: Any = None) -> Any:
    if layer.is_initializing():
        return getattr(layer, method)(*inputs)
    return _apply(layer.clone(parent=None, name=None), method, weights or layer.variables["params"], *inputs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(layer: nn.Module, method: str, weights: Any, *inputs: Any) -> Any:
    compute = layer.compute
    run: Callable[..., Any] = functools.partial(layer.apply, method=method)
    if compute.remat:
        run = jax.checkpoint(run)
    elif fsdp.is_split(weights):
        run = fsdp.gathering_again(run)
    return run({"params": fsdp.sent_as(compute.dtype, weights)}, *inputs)
