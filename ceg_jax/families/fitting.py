"""Handing any family's model and its examples to the training loop."""

import functools
import logging
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
from jax import Array
from jax.sharding import Mesh

from ceg_jax import sharding
from ceg_jax.batching.batches import Batches
from ceg_jax.data.fingerprints import story_digests
from ceg_jax.data.records import KnowledgeRow, Story
from ceg_jax.families.base import Family
from ceg_jax.families.card import recipe_of
from ceg_jax.families.saved import save_model
from ceg_jax.nn.loss import Losses
from ceg_jax.nn.tensors import Params
from ceg_jax.run_folder import RunFolder, earlier_runs
from ceg_jax.settings import Settings, StageSettings
from ceg_jax.storage import Place
from ceg_jax.training import loop
from ceg_jax.training.ceiling import matmul_ceiling
from ceg_jax.training.state import Recipe
from ceg_jax.training.step import make_step

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """All that fixes a stage's programs. A run trains on it, and a plan only compiles it."""

    spec: Family
    stage: StageSettings
    mesh: Mesh
    batches: Batches
    recipe: Recipe
    seed: int

    @classmethod
    def of(cls, spec: Family, stage: StageSettings, examples: Any, mesh: Mesh, seed: int) -> "Setup":
        # Unless told otherwise, an accelerator takes its whole share at once, and a CPU only what keeps it busy.
        usual = spec.cpu_micro_batch(examples) if sharding.platform_of(mesh) == "cpu" else 0
        packer = spec.packer(examples, stage.batch_size, mesh.size, stage.micro_batch_size or usual)
        batches = Batches(
            packer, batch_size=stage.batch_size, epochs=stage.epochs, seed=seed, max_steps=stage.max_steps
        )
        rule = functools.partial(spec.optimiser, steps_per_epoch=batches.steps_per_epoch)
        recipe = Recipe(
            stage.learning_rate,
            batches.steps,
            stage.warmup_ratio,
            stage.clip_norm,
            stage.schedule,
            rule,
            stage.weight_decay,
        )
        return cls(spec, stage, mesh, batches, recipe, seed)

    def loss(self, params: Params, batch: Any, key: Array) -> Losses:
        return Losses(self.spec.loss(params if self.spec.GATHERS_WEIGHTS else nn.meta.unbox(params), batch, key))

    def step(self) -> Any:
        """The function that the loop compiles."""
        parts = self.batches.packer.division.micro_batches
        return make_step(
            self.loss, self.recipe, self.mesh, micro_batches=parts, seed=self.seed, weights=self.spec.weights
        )


def fit(
    spec: Family,
    settings: Settings,
    examples: Any,
    sources: Sequence[Story | KnowledgeRow],
    initial_params: Callable[[], Params],
    *,
    folder: Place,
    saved_as: Place,
    evaluate: Callable[[Params], loop.DevResult] | None = None,
    seen_before: Set[str] = frozenset(),
) -> None:
    """Trains in `folder`, under the keys of its name, and saves the model. `sources` are what the examples were."""
    mesh, name = sharding.make_mesh(settings.mesh.fsdp), folder.name
    setup = Setup.of(spec.fused(mesh), getattr(settings, name), examples, mesh, settings.seed)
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
    ceiling = matmul_ceiling(setup.spec.compute) * mesh.size
    job = loop.Job(
        folder=folder,
        step=setup.step(),
        param_shapes=spec.param_shapes(),
        initial_params=initial_params,
        batches=batches,
        recipe=setup.recipe,
        mesh=mesh,
        checkpoint_every=stage.checkpoint_every,
        origin=lambda index: sources[index].origin,
        device_seconds=lambda batch: spec.flops(batch) / ceiling,
        evaluate=evaluate,
        evals_per_epoch=settings.joint.evals_per_epoch,
        select_by=settings.joint.select_by,
        keeps_checkpoint=name == "joint" and settings.joint.keep_checkpoint,
        profile_steps=settings.log.profiled,
    )
    advice = f"Lower {name}.micro_batch_size, set model.remat=true, or raise mesh.fsdp; the run then continues."
    with sharding.explaining_out_of_memory(advice):
        params, step, dev = loop.train(job)

    def save() -> None:
        recipe = recipe_of(settings, name, RunFolder(folder.parent).has_teacher)
        training = {"step": step, "steps": batches.steps, "dev": dev, "settings": recipe}
        stories = (source if isinstance(source, Story) else source.as_story for source in sources)
        seen = frozenset(seen_before).union(*map(story_digests, stories))
        save_model(saved_as, spec, params, training | {"extends": earlier_runs(folder)}, seen)

    sharding.on_lead(save)
    sharding.on_lead(lambda: loop.tidy(job))
