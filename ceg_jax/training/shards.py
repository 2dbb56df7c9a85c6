"""A train state as named shards, of which each host holds and stores its own. They join again for any mesh."""

import collections
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from ceg_jax.devices import sharding

Shards = dict[str, np.ndarray]  # a name is its array's path, with "@" and the shard's corner if the array is split


def own_shards(tree: Any) -> Shards:
    """Copies this host's share from its devices. Of the hosts that hold a shard, the least loaded takes it."""
    mine, load = {}, collections.Counter[int]()
    for name, array in named(tree).items():
        holders = collections.defaultdict(list)
        for device, index in array.sharding.devices_indices_map(array.shape).items():
            holders[tuple(span.start or 0 for span in index)].append(device)
        local = {shard.device: shard.data for shard in array.addressable_shards}
        for corner, devices in sorted(holders.items()):
            device = min(devices, key=lambda device: (load[device.process_index], device.id))
            load[device.process_index] += array.nbytes // len(holders)
            if device in local:
                local[device].copy_to_host_async()
                mine[name if len(holders) == 1 else f"{name}@{'_'.join(map(str, corner))}"] = local[device]
    return sharding.copy_to_host(mine)


def joined(shards: Iterable[tuple[str, np.ndarray]], like: Any) -> Any:
    """Returns a tree of whole arrays in this host's memory. The shards must fill those of `like` exactly."""
    arrays = {name: np.empty(array.shape, array.dtype) for name, array in named(like).items()}
    missing = {name: array.size for name, array in arrays.items()}
    for full_name, shard in shards:
        name, _, corner = full_name.partition("@")
        starts = map(int, corner.split("_")) if corner else [0] * shard.ndim
        place: Any = (*(slice(start, start + size) for start, size in zip(starts, shard.shape, strict=True)), ...)
        if name not in arrays or arrays[name].ndim != shard.ndim or arrays[name][place].shape != shard.shape:
            raise ValueError("it holds a model of another size")
        arrays[name][place] = shard
        missing[name] -= shard.size
    if any(missing.values()):
        raise ValueError("it holds a model of another size")
    return jax.tree.unflatten(jax.tree.structure(like), arrays.values())


def named(tree: Any) -> dict[str, Any]:
    """Names each leaf by its path, as orbax does."""
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}
