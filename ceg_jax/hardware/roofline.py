"""The least time of a compiled program: an estimate, which real kernels fall short of.

Each kernel costs its arithmetic, its memory traffic or its traffic between devices, whichever is slowest, and at least
one launch. Caches, the overlap of kernels and the arithmetic of anything but products are left out.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ceg_jax.hardware.hlo import Computation, Module, Operation

LAUNCH_SECONDS = 2e-6  # assumed

_FREE = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("after-all", "partition-id", "replica-id", "opt-barrier"),
}
_PRODUCTS = ("dot", "convolution")  # a TPU has only the second
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # which operand is written
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


@dataclass(frozen=True)
class Rates:
    """What one device does in a second."""

    flops: float  # in bfloat16 products; float32 ones run at half of it, as TF32
    memory: float  # bytes read or written
    link: float  # bytes sent to other devices
    network: float = math.inf  # bytes sent to other hosts, where that takes a slower link


@dataclass(frozen=True)
class Kernel:
    operation: Operation
    runs: int
    flops: float  # weighted to bfloat16's rate
    moved: float
    sent: float
    sent_abroad: float  # to other hosts

    def seconds(self, rates: Rates) -> float:
        sending = max(self.sent / rates.link, self.sent_abroad / rates.network)
        once = max(self.flops / rates.flops, self.moved / rates.memory, sending, LAUNCH_SECONDS)
        return self.runs * once


def kernels(text: str, trips: Sequence[int] = (), hosts: int = 1) -> list[Kernel]:
    """`trips` are for the loops whose length the compiler does not know, in order. Others count once."""
    module = Module.parse(text)
    devices = re.search(r"num_partitions=(\d+)", text)

    def walk(body: Computation, runs: int, trips: Iterator[int]) -> Iterator[Kernel]:
        for operation in body.values():
            if operation.kind == "while":
                known = operation.attribute(r'known_trip_count":\{"n":"(\d+)')
                yield from walk(module.called(operation, "body"), runs * int(known or next(trips, 1)), trips)
            elif operation.kind == "call":
                yield from walk(module.called(operation, "to_apply"), runs, trips)
            elif operation.kind not in _FREE and not operation.kind.endswith("-done"):
                sent = _sent(operation, body, int(devices[1]) if devices else 1, hosts)
                yield Kernel(operation, runs, *_work(operation, body, module), *sent)

    return list(walk(module.entry, 1, iter(trips)))


def least_seconds(text: str, rates: Rates, trips: Sequence[int] = (), hosts: int = 1) -> float:
    return sum(kernel.seconds(rates) for kernel in kernels(text, trips, hosts))


def _work(operation: Operation, body: Computation, module: Module) -> tuple[float, float]:
    """Returns its arithmetic, and the bytes that it reads and writes."""
    if operation.kind == "fusion":
        inside = module.called(operation, "calls")
        flops = sum(_product_flops(part, inside) for part in inside.values() if part.kind in _PRODUCTS)
        traffic = sum(_traffic(part, inside) for part in inside.values() if part.kind == "parameter")
        return flops, max(operation.size + traffic, 0)
    read = sum(body[operand].size for operand in operation.operands)
    if operation.kind in _PRODUCTS or "cublas" in operation.attribute(r'custom_call_target="([^"]*)'):
        return _product_flops(operation, body), read + operation.results[0].size  # any other result is scratch space
    return 0, read + operation.size


def _product_flops(product: Operation, body: Computation) -> float:
    left = body[product.operands[0]].results[0]
    axes = re.findall(r"\d+", product.attribute(r'lhs_contracting_dim\w*"?[=:][{\[]([^}\]]*)'))
    inner = (
        _summed_over(product, body) if product.kind == "convolution" else math.prod(left.shape[int(a)] for a in axes)
    )
    return 2 * math.prod(product.results[0].shape) * inner * max(left.width / 2, 1)


def _summed_over(convolution: Operation, body: Computation) -> int:
    """Counts the terms in each of its results. A TPU writes a batch of products as a dilated or padded window."""
    left_axes, right_axes = convolution.attribute(r"dim_labels=(\w+)->").split("_")
    left, right = (body[name].results[0].shape for name in convolution.operands)
    dilations = convolution.attribute(r"lhs_dilate=([\dx]+)").split("x")
    terms = right[right_axes.index("i")]
    for axis in filter(str.isdecimal, right_axes):
        dilation = int(dilations[int(axis)]) if dilations[0] else 1
        terms *= min(math.ceil(right[right_axes.index(axis)] / dilation), left[left_axes.index(axis)])
    return terms


def _traffic(parameter: Operation, fusion: Computation) -> float:
    """Returns what a fusion's input adds to the size of its results."""
    users = [part for part in fusion.values() if parameter.name in part.operands]
    if users and all(user.operands[0] == parameter.name for user in users):
        if all(user.kind in _PARTIAL_READS for user in users):
            return min(parameter.size, sum(user.size for user in users))
        if all(user.kind in _UPDATES for user in users):  # in place, so the whole result is not written after all
            return 2 * fusion[users[0].operands[_UPDATES[users[0].kind]]].size - parameter.size
    return parameter.size


def _sent(operation: Operation, body: Computation, devices: int, hosts: int) -> tuple[float, float]:
    """Returns the bytes that each device sends round a ring, and its share of those that leave its host."""
    if not operation.kind.startswith(_COLLECTIVES):
        return 0, 0
    group = _first_group(operation, devices)
    share = sum(body[operand].size for operand in operation.operands) * (len(group) - 1) / len(group)
    sent = share * {"all-reduce": 2, "all-gather": len(group)}.get(operation.kind.removesuffix("-start"), 1)
    spanned = len({device // (devices // hosts) for device in group})
    return sent, sent * spanned / len(group) if spanned > 1 else 0


def _first_group(collective: Operation, devices: int) -> list[int]:
    if listed := collective.attribute(r"replica_groups=\{\{([\d,]+)"):
        return list(map(int, listed.split(",")))
    size = int(collective.attribute(r"replica_groups=\[\d+,(\d+)\]") or devices)
    is_strided = collective.attribute(r"replica_groups=\S*(T)\(")  # along the mesh's first axis
    return list(range(0, devices, devices // size) if is_strided else range(size))
