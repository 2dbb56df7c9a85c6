"""Whether the devices compute what one CPU core does, with a small model of random weights.

The CPU's side packs the stories another way, so the comparison means something on a machine that has only a CPU.
"""

import functools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from ceg_jax.ceg.config import ModelConfig
from ceg_jax.decoding.writer import TokenLists
from ceg_jax.devices import sharding
from ceg_jax.family.run import make_stage
from ceg_jax.hardware import workload
from ceg_jax.hardware.workload import writer_on
from ceg_jax.nn import fusion
from ceg_jax.nn.bart import BartConfig
from ceg_jax.settings import SEED, Compute, DecodeOptions, StageSettings
from ceg_jax.training.checkpoints import Checkpoints
from ceg_jax.training.step import Outcome, TrainState

BART = BartConfig(1024, 128, 1, 1, 2, 2, 256, 256, 128, dropout=0, attention_dropout=0, activation_dropout=0)
WEIGHT_SCALE = 0.1  # large enough that attention and the choice of tokens depend on the input
STORIES = 8
EXACT = Compute(precision="highest")
# Relative, for the losses and for the worst tensor of the gradient. A default product on a TPU is a bfloat16 one.
EXACT_TOLERANCES, ROUNDED_TOLERANCES = (1e-5, 1e-3), (5e-3, 0.1)


@dataclass(frozen=True)
class Comparison:
    name: str
    difference: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance  # NaN fails


class _Trainer:
    """A run's own step, which has made its first update."""

    def __init__(self, compute: Compute, mesh: Mesh, micro_batch_size: int = STORIES) -> None:
        spec = workload.untokenised(ModelConfig(BART, compute=compute)).fused(mesh)
        settings = StageSettings(batch_size=STORIES, micro_batch_size=micro_batch_size)
        self.stage = make_stage(spec, settings, workload.synthetic(STORIES, BART.vocab_size), mesh, SEED)
        weights = workload.random_weights(spec, WEIGHT_SCALE)
        self.state, outcome = self.update(self.stage.initial_state(weights))
        self.losses = jax.device_get(outcome.terms)
        # After one update Adam's first moment is a tenth of the gradient. A key's bias has only rounding for one.
        moments = jax.tree.leaves_with_path(optax.tree.get(self.state.optimiser, "mu"))
        self.gradients = [np.array(array) for path, array in moments if [p.key for p in path[-2:]] != ["key", "bias"]]

    def update(self, state: TrainState) -> tuple[TrainState, Outcome]:
        return self.stage.update(state, sharding.place_by_pack(self.stage.batches[1], self.stage.mesh))


class Agreement:
    def __init__(self) -> None:
        self._cpu, self._mesh = sharding.make_mesh(devices=jax.local_devices(backend="cpu")[:1]), sharding.local_mesh()

    def training(self) -> Iterator[Comparison]:
        expected = _Trainer(EXACT, self._cpu, micro_batch_size=1)

        def compare(name: str, found: _Trainer, tolerances: tuple[float, float]) -> Iterator[Comparison]:
            yield Comparison(f"losses, {name}", _worst(found.losses, expected.losses), tolerances[0])
            yield Comparison(f"gradients, {name}", _worst(found.gradients, expected.gradients), tolerances[1])

        yield from compare("highest precision", self._exact, EXACT_TOLERANCES)
        if self._mesh.size > 1:
            split = _Trainer(EXACT, sharding.make_mesh(self._mesh.size, jax.local_devices()))
            yield from compare(f"mesh.fsdp={self._mesh.size}", split, EXACT_TOLERANCES)
        if sharding.platform_of(self._mesh) != "cpu":  # a CPU has one precision
            yield from compare("float32", _Trainer(Compute(), self._mesh), ROUNDED_TOLERANCES)
        yield from compare("bfloat16", _Trainer(Compute("bfloat16"), self._mesh), ROUNDED_TOLERANCES)

    def kernels(self) -> Iterator[Comparison]:
        """Runs the start-up check of the fused kernels, at BART-base's sizes and with dropout."""
        for dtype in ("float32", "bfloat16"):
            config = ModelConfig(BartConfig(), compute=Compute(dtype))
            if fusion.planned_fusion(config, self._mesh).compute.fused:
                yield Comparison(f"fused kernels, {dtype}", fusion.fused_difference(config), fusion.TOLERANCE)

    def decoding(self) -> Iterator[Comparison]:
        """Measures the share that differ. Rounding may tip a near tie, and a changed event may change its ending."""
        order = np.arange(STORIES)
        found, expected = _decode(self._mesh, order), _decode(self._cpu, np.roll(order, 1))
        for name, tolerance, ours, theirs in zip(
            ("events", "endings"), (0.01, 1 / STORIES), found, expected, strict=True
        ):
            differing = [mine != right for mine, right in zip(ours, theirs, strict=True)]
            yield Comparison(f"decoded {name}", float(np.mean(differing)), tolerance)

    def checkpoints(self) -> Iterator[Comparison]:
        trainer = self._exact
        with tempfile.TemporaryDirectory() as folder:
            checkpoints = Checkpoints(Path(folder))
            checkpoints.save(1, trainer.state)
            restored = checkpoints.restore(trainer.stage.abstract_state())
        assert restored
        yield Comparison("restored state", _worst(restored, trainer.state), 0)
        losses = [float(trainer.update(state)[1].loss) for state in (restored, trainer.state)]
        yield Comparison("loss of a step after restoring", _worst(*losses), EXACT_TOLERANCES[0])

    @functools.cached_property
    def _exact(self) -> _Trainer:
        return _Trainer(EXACT, self._mesh)


def _decode(mesh: Mesh, order: np.ndarray) -> tuple[TokenLists, TokenLists]:
    """Decodes the stories in this order, and returns their events and endings in their own."""
    config, options = ModelConfig(BART, compute=EXACT), DecodeOptions(max_new_tokens=16)
    examples = workload.synthetic(STORIES, BART.vocab_size)
    params = workload.random_weights(workload.untokenised(config), WEIGHT_SCALE)
    writer, events = (
        writer_on(mesh, config, params, options, STORIES),
        np.arange(len(examples.events)).reshape(STORIES, -1)[order].ravel(),
    )
    event_lengths, ending_lengths = writer.typical_lengths(examples)
    written, endings = writer.write_to_lengths(
        workload.prompts_of(examples, order), event_lengths[events], ending_lengths[order]
    )
    return [written[place] for place in np.argsort(events)], [endings[place][0] for place in np.argsort(order)]


def _worst(found: Any, expected: Any) -> float:
    """Returns the largest difference of any array, over its norm."""
    pairs = zip(*(map(np.array, jax.tree.leaves(tree)) for tree in (found, expected)), strict=True)
    return float(np.max([np.linalg.norm(ours - right) / (np.linalg.norm(right) or 1) for ours, right in pairs]))
