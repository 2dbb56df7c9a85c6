"""Whether to use the fused kernels: on a GPU, once they have matched the plain path on that very device."""

import functools
import logging
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ceg_jax.devices import hosts, runtime, sharding
from ceg_jax.nn.bart import DecoderLayer, StackConfig
from ceg_jax.nn.kernels import tiles

log = logging.getLogger(__name__)

Config = TypeVar("Config", bound=StackConfig)

TOLERANCE = 0.03  # of each tensor's norm: above the rounding of bfloat16 and TF32, far below a wrong mask or tile
HEAD_WIDTHS = (16, 32, 64, 128)


def planned_fusion(config: Config, mesh: Mesh) -> Config:
    """Returns what a run would use if the check passes. The kernels multiply at the default precision only."""
    bart = config.bart
    widths = (bart.d_model // heads for heads in (bart.encoder_attention_heads, bart.decoder_attention_heads))
    suited = config.compute.precision == "default" and all(width in HEAD_WIDTHS for width in widths)
    wanted = suited and sharding.platform_of(mesh) not in ("cpu", "tpu")
    if wanted and not tiles.HAS_TRITON:
        _say_that_triton_is_missing()
    return config.with_fused(wanted and tiles.HAS_TRITON)


def checked_fusion(config: Config, mesh: Mesh) -> Config:
    """With several hosts, all must call this, and all get the same answer."""
    if not planned_fusion(config, mesh).compute.fused:
        return config.with_fused(False)
    faults = [fault for fault in hosts.gather(_fault(config)) if fault]
    if faults:
        log.warning("The fused kernels are off, so the run is slower and takes more memory: %s", faults[0])
    return config.with_fused(not faults)


def fused_difference(config: StackConfig) -> float:
    """Returns the worst relative difference from the plain path, over a decoder layer's result and gradients, with
    dropout.
    """
    random = np.random.default_rng(0)
    # No length is a multiple of a tile's side, and cross-attention takes several tiles each way.
    x, memory, cotangent = (
        random.standard_normal((2, *shape, config.bart.d_model), np.float32).astype(config.compute.dtype)
        for shape in ((3, 45), (1, 150), (3, 45))
    )
    masks = np.broadcast_to(np.tri(45, dtype=bool), (2, 3, 45, 45)), random.random((2, 1, 135, 150)) < 0.3
    inputs = (x, memory, masks, random.integers(2**32, size=2, dtype=np.uint32))
    shapes = jax.eval_shape(functools.partial(DecoderLayer(config).init, method=_layer), jax.random.key(0), *inputs)
    params = jax.tree.map(lambda like: random.standard_normal(like.shape, np.float32) / len(like) ** 0.5, shapes)

    def run(fused: bool, params: Any, x: jax.Array, memory: jax.Array, cotangent: jax.Array, *rest: Any) -> list[Any]:
        layer = DecoderLayer(config.with_fused(fused))
        result, backward = jax.vjp(lambda *inputs: layer.apply(*inputs, *rest, method=_layer), params, x, memory)
        return [array.astype(jnp.float32) for array in jax.tree.leaves((result, backward(cotangent)))]

    params = jax.tree.map_with_path(lambda path, array: array + (path[-1].key == "scale"), params)
    compiled = jax.jit(run, static_argnums=0, compiler_options=runtime.compiler_options(jax.default_backend()))
    fused, plain = (jax.device_get(compiled(on, params, x, memory, cotangent, *inputs[2:])) for on in (True, False))
    pairs = zip(fused, plain, strict=True)
    return float(np.max([np.linalg.norm(ours - right) / (np.linalg.norm(right) or 1) for ours, right in pairs]))


@functools.cache
def _say_that_triton_is_missing() -> None:
    log.warning(
        "JAX %s cannot build the fused kernels, so a GPU is slower and takes more memory. Install JAX 0.10, as the "
        "cuda extras do.",
        jax.__version__,
    )


@functools.cache
def _fault(config: StackConfig) -> str | None:
    try:
        difference = fused_difference(config)
    except Exception as error:  # whatever this device's compiler or driver objects to
        return f"{type(error).__name__}: {str(error)[:300]}"
    return None if difference <= TOLERANCE else f"they differ from the plain path by {difference:.1%}."


def _layer(layer: DecoderLayer, x: jax.Array, memory: jax.Array, masks: Any, seed: jax.Array) -> jax.Array:
    return layer(x, masks[0], layer.read(memory), masks[1], None, None, seed)[0]
