"""Handing a model and its examples to the training loop: what the teacher and the joint model have in common."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh

from ceg_jax import sharding
from ceg_jax.data.batches import Batch, Batches, Packer
from ceg_jax.data.examples import Examples
from ceg_jax.data.records import KnowledgeRow, Story
from ceg_jax.model.ceg import Params, losses, param_shapes
from ceg_jax.model.config import ModelConfig
from ceg_jax.model.flops import training_flops
from ceg_jax.model.saved import ModelSpec, save_model
from ceg_jax.pipeline.settings import Settings, StageSettings
from ceg_jax.storage import Place
from ceg_jax.training import loop
from ceg_jax.training.ceiling import matmul_ceiling
from ceg_jax.training.fusion import checked_fusion
from ceg_jax.training.state import Recipe
from ceg_jax.training.step import LossFunction, divide, make_step

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """All that fixes a stage's programs. A run trains on it, and a plan only compiles it."""

    config: ModelConfig
    stage: StageSettings
    mesh: Mesh
    batches: Batches
    recipe: Recipe
    seed: int

    @classmethod
    def of(cls, config: ModelConfig, settings: Settings, examples: Examples, mesh: Mesh) -> "Setup":
        stage: StageSettings = settings.teacher if config.teacher else settings.joint
        division = divide(examples, stage.batch_size, mesh, stage.micro_batch_size)
        packer = Packer(examples, division, with_text=config.reads_text)
        batches = Batches(
            packer, batch_size=stage.batch_size, epochs=stage.epochs, seed=settings.seed, max_steps=stage.max_steps
        )
        recipe = Recipe(stage.learning_rate, batches.steps, stage.warmup_ratio, stage.clip_norm)
        return cls(config, stage, mesh, batches, recipe, settings.seed)

    @property
    def loss(self) -> LossFunction:
        return functools.partial(losses, self.config)

    def step(self) -> Any:
        """The function that the loop compiles."""
        micro_batches = self.batches.packer.division.micro_batches
        return make_step(self.loss, self.recipe, self.mesh, micro_batches=micro_batches, seed=self.seed)


def fit(
    spec: ModelSpec,
    settings: Settings,
    examples: Examples,
    sources: Sequence[Story | KnowledgeRow],
    initial_params: Callable[[], Params],
    *,
    folder: Place,
    saved_as: Place,
    evaluate: Callable[[Params], dict[str, float]] | None = None,
) -> None:
    """Trains in `folder` and saves the model. `sources` are what the examples were made from."""
    mesh = sharding.make_mesh(settings.mesh.fsdp)
    config, name = checked_fusion(spec.config, mesh), folder.name
    setup = Setup.of(config, settings, examples, mesh)
    stage, batches = setup.stage, setup.batches
    if stage.batch_size % mesh.size:
        log.warning(
            "%s.batch_size is %d, for %d devices: each step is padded and masked.", name, stage.batch_size, mesh.size
        )
    log.info(
        "Training the %s model: %d examples, %d steps. A step of a new shape compiles first.",
        name,
        len(examples),
        batches.steps,
    )
    ceiling = matmul_ceiling(config.compute) * mesh.size

    def device_seconds(batch: Batch) -> float:
        return training_flops(config, batch) / ceiling

    job = loop.Job(
        folder=folder,
        loss=setup.loss,
        param_shapes=param_shapes(config),
        initial_params=initial_params,
        batches=batches,
        recipe=setup.recipe,
        mesh=mesh,
        seed=settings.seed,
        checkpoint_every=stage.checkpoint_every,
        origin=lambda index: sources[index].origin,
        device_seconds=device_seconds,
        evaluate=evaluate,
        evals_per_epoch=settings.joint.evals_per_epoch,
        profile_steps=settings.log.profiled,
    )
    advice = f"Lower {name}.micro_batch_size, set model.remat=true, or raise mesh.fsdp; the run then continues."
    with sharding.explaining_out_of_memory(advice):
        params = loop.train(job)
    sharding.on_lead(lambda: save_model(saved_as, spec, params))
    sharding.on_lead(lambda: loop.tidy(folder))
