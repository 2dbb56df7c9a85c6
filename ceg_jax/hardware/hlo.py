"""Reading the text of a compiled XLA program."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

_HEADING = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{$")
_OPERATION = re.compile(r"\s*(?:ROOT )?%?([\w.\-]+) = (\(.*?\)|\S+) ([\w\-]+)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Array(NamedTuple):
    width: float  # of an element, in bytes
    shape: tuple[int, ...]

    @property
    def size(self) -> float:
        return self.width * math.prod(self.shape)


@dataclass(frozen=True)
class Operation:
    name: str
    kind: str
    results: list[Array]
    operands: list[str]
    attributes: str

    @property
    def size(self) -> float:
        """The size of its results, in bytes."""
        return sum(array.size for array in self.results)

    def attribute(self, pattern: str) -> str:
        """Returns the pattern's group, or nothing."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


Computation = dict[str, Operation]  # by name, in the order that they run


@dataclass(frozen=True)
class Module:
    computations: dict[str, Computation]
    entry: Computation

    @classmethod
    def parse(cls, text: str) -> "Module":
        computations: dict[str, Computation] = {}
        entry: Computation = {}
        current: Computation = {}
        for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
            if heading := _HEADING.match(line):
                current = computations[heading[2]] = {}
                entry = current if heading[1] else entry
            elif found := _OPERATION.match(line):
                name, results, kind, operands, attributes = found.groups()
                current[name] = Operation(
                    name, kind, _arrays(results), re.findall(r"%([\w.\-]+)", operands), attributes
                )
        return cls(computations, entry)

    def called(self, operation: Operation, role: str) -> Computation:
        return self.computations[operation.attribute(rf"\b{role}=%?([\w.\-]+)")]


def _arrays(text: str) -> list[Array]:
    return [
        Array(int(bits or 8) / 8, tuple(int(size) for size in sizes.split(",") if size))
        for bits, sizes in _ARRAY.findall(text)
    ]
