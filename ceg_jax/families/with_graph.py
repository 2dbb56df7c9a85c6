"""Families that read ConceptNet. A model keeps the part that it can use, so it needs no graph once it is saved."""

import hashlib
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ceg_jax.data.cache import Arrays
from ceg_jax.data.graphs import Graph, read_graph
from ceg_jax.errors import UserError
from ceg_jax.families.base import Inputs
from ceg_jax.families.simple import SimpleFamily
from ceg_jax.nn.tensors import read_tensors, write_tensors
from ceg_jax.storage import Place

GRAPH = "graph.safetensors"


@dataclass(frozen=True, eq=False)
class GraphFamily(SimpleFamily):
    OTHER_KEYS = ("data.graph",)

    graph: Arrays = field(default_factory=dict)

    @abstractmethod
    def usable_part(self, graph: Graph, inputs: Inputs) -> Arrays:
        """Among them `triples`, with a row for each edge."""

    def informed(self, inputs: Inputs) -> Self:
        spec, name = super().informed(inputs), inputs.settings.data.graph
        if self.graph and not name:  # it continues a saved model
            return spec
        if not name and not inputs.source.is_sample:
            raise UserError(
                f"{inputs.settings.model.family} needs ConceptNet, and the bundled sample has too few edges for "
                f"{inputs.source.name}. Set data.graph to assertions.csv.gz, or to `sample` if that will do."
            )
        graph = self.usable_part(read_graph(name or "sample"), inputs)
        if not len(graph["triples"]):
            raise UserError(f"No edge of {name or 'the sample graph'} joins two words that this model can use.")
        return replace(spec, graph=graph)

    def fingerprints(self) -> dict[str, str]:
        return super().fingerprints() | {"data.graph": graph_fingerprint(self.graph)}

    def save_files(self, folder: Path) -> None:
        super().save_files(folder)
        write_tensors(folder / GRAPH, self.graph)

    @classmethod
    def restore(cls, stored: dict[str, Any], folder: Place) -> Self:
        return replace(super().restore(stored, folder), graph=read_tensors(folder / GRAPH))


def graph_fingerprint(graph: Arrays) -> str:
    return hashlib.sha256(b"".join(graph[name].tobytes() for name in sorted(graph))).hexdigest()[:16]
