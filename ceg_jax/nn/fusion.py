"""Whether to use the fused kernels: on a GPU, once they have matched the plain path on that very device."""

import functools
import logging
import re
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ceg_jax.devices import hosts, runtime, sharding
from ceg_jax.nn.bart import DecoderLayer, StackConfig
from ceg_jax.nn.kernels import tiles
from ceg_jax.nn.kernels.residual_norm import BACKWARD_PROGRAMS, ROWS

log = logging.getLogger(__name__)

Config = TypeVar("Config", bound=StackConfig)

TOLERANCE = 0.03  # of each tensor's norm: above the rounding of bfloat16 and TF32, far below a wrong mask or tile
HEAD_WIDTHS = (16, 32, 64, 128)
OLDEST_CAPABILITY = 8.0  # Ampere


def planned_fusion(config: Config, mesh: Mesh) -> Config:
    """Returns what a run would use if the check passes. The kernels multiply at the default precision only."""
    bart = config.bart
    widths = (bart.d_model // heads for heads in (bart.encoder_attention_heads, bart.decoder_attention_heads))
    suited = config.compute.precision == "default" and all(width in HEAD_WIDTHS for width in widths)
    wanted = suited and sharding.platform_of(mesh) not in ("cpu", "tpu") and _is_new_enough(mesh)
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
    """Returns the worst relative difference from the plain path, over a decoder layer's result and gradients.

    The layer runs as in a run: under `shard_map`, with dropout and without, and with rows that may see nothing.
    """
    random = np.random.default_rng(0)
    # No length is a multiple of a tile's side, cross-attention takes several tiles each way, and there are so many
    # tokens that each program of the norm's backward kernel takes several tiles too.
    rows, length, remembered = ROWS * BACKWARD_PROGRAMS // 90 + 1, 45, 150
    x, memory, cotangent = (
        random.standard_normal((2, *shape, config.bart.d_model), np.float32).astype(config.compute.dtype)
        for shape in ((rows, length), (1, remembered), (rows, length))
    )
    is_real = np.arange(length) < length - 2  # what padding computes is never read, but it must be finite
    visible = (random.random((2, 1, rows * length, remembered)) < 0.3) & np.tile(is_real, rows)[:, None]
    masks = np.broadcast_to(np.tri(length, dtype=bool), (2, rows, length, length)), visible
    seed = random.integers(2**32, size=2, dtype=np.uint32)
    init = functools.partial(DecoderLayer(config).init, method=_layer)
    shapes = jax.eval_shape(init, jax.random.key(0), x, memory, masks, seed)
    params = jax.tree.map(lambda like: random.standard_normal(like.shape, np.float32) / len(like) ** 0.5, shapes)
    params = jax.tree.map_with_path(lambda path, array: array + (path[-1].key == "scale"), params)

    def run(fused: bool, params: Any, x: Any, memory: Any, cotangent: Any, masks: Any, seed: Any) -> list[Any]:
        def apply(params: Any, x: Any, memory: Any, seed: Any) -> Any:
            layer: Any = DecoderLayer(config.with_fused(fused))
            return layer.apply(params, x, memory, masks, seed, method=_layer) * is_real[:, None]

        result, backward = jax.vjp(functools.partial(apply, seed=seed), params, x, memory)
        found = result, backward(cotangent), apply(params, x, memory, None)
        return [array.astype(jnp.float32) for array in jax.tree.leaves(found)]

    def results(fused: bool) -> list[np.ndarray]:
        mesh, whole = sharding.make_mesh(devices=jax.local_devices()[:1]), jax.P()
        mapped = jax.shard_map(
            functools.partial(run, fused), mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
        )
        compiled = jax.jit(mapped, compiler_options=runtime.compiler_options(jax.default_backend()))
        return jax.device_get(compiled(params, x, memory, cotangent, masks, seed))

    pairs = zip(results(True), results(False), strict=True)
    return float(np.max([np.linalg.norm(ours - right) / (np.linalg.norm(right) or 1) for ours, right in pairs]))


def _is_new_enough(mesh: Mesh) -> bool:
    """A GPU that does not say, such as AMD's, is left to the trial."""
    capability = str(getattr(mesh.devices.flat[0], "compute_capability", ""))
    return not re.fullmatch(r"\d+\.\d", capability) or float(capability) >= OLDEST_CAPABILITY


@functools.cache
def _say_that_triton_is_missing() -> None:
    log.warning(
        "JAX %s cannot build the fused kernels, so a GPU is slower and takes more memory. Install JAX 0.11, as the "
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
