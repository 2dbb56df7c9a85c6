"""Training a finished run further, in a new folder: `ceg train --extend`."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass

from ceg_jax import storage
from ceg_jax.batching.batches import total_steps
from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.errors import UserError
from ceg_jax.families.base import Plan
from ceg_jax.families.saved import WEIGHTS, load_training
from ceg_jax.nn.tensors import read_weights
from ceg_jax.pipeline.config import implied_settings, load_settings
from ceg_jax.run_folder import EXTENDING_KEYS, EXTENDS, RunFolder, checkpoint_steps, earlier_runs
from ceg_jax.settings import Settings, is_harmless
from ceg_jax.storage import Place
from ceg_jax.training.best import BestWeights
from ceg_jax.training.history import LOG, read_up_to, write_log


@dataclass(frozen=True)
class Extension:
    """Of the run `earlier`, which is only read."""

    earlier: RunFolder

    def settings(self, overrides: Mapping[str, str]) -> Settings:
        root = self.earlier.root
        if not storage.exists(self.earlier.record):
            raise UserError(f"{root} is not a run: it has no config.json. joint.init starts from a saved model.")
        if not storage.is_whole(self.earlier.model):
            raise UserError(f"{root} has not finished training. Run its own command again first.")
        return load_settings("joint", self.earlier.read_record()["settings"] | dict(overrides))

    def check(self, plan: Plan, fingerprints: dict[str, str], run: RunFolder) -> None:
        earlier, settings = self.earlier, plan.settings
        if run.has_joint_work:
            if [extended["log"] for extended in earlier_runs(run.joint)[-1:]] != [self._identity()]:
                raise UserError(f"{run.root} holds a run that does not extend {earlier.root}. Name a new --workdir.")
            return
        found = earlier.differences(settings.flat(), implied_settings(settings.model.family), fingerprints)
        if harmful := [text for key, text in found.items() if key not in EXTENDING_KEYS and not is_harmless(key)]:
            raise UserError(
                f"This does not extend {earlier.root}: {'; '.join(harmful)}. Only {', '.join(EXTENDING_KEYS)} and the "
                f"keys that change no result may differ. joint.init={earlier.model} starts anew from its weights."
            )
        if not checkpoint_steps(earlier.joint / "checkpoints"):
            raise UserError(
                f"{earlier.root} no longer has its last checkpoint, which held the optimiser's state. "
                f"joint.init={earlier.model} starts anew from its weights."
            )
        joint, done = settings.joint, self._steps()
        if (steps := total_steps(len(plan.joint_stories), joint.batch_size, joint.epochs, joint.max_steps)) <= done:
            raise UserError(
                f"{earlier.root} has trained for {done:,} steps, and these settings end at step {steps:,}. "
                "Raise joint.epochs, and joint.max_steps if it is set: both count from that run's start."
            )

    def begin(self, run: RunFolder) -> None:
        """Copies what training needs. Each folder arrives whole or not at all, and the checkpoint's last."""
        if run.has_joint_work:
            return
        earlier, steps, before = self.earlier, self._steps(), self.settings({}).flat()
        prepared = (earlier.teacher / "model", run.teacher / "model"), (earlier.labelled, run.labelled)
        for source, target in prepared:
            if storage.exists(source) and not storage.is_whole(target):
                _copy(source, target)
        storage.remove(run.joint)
        with storage.new_folder(run.joint) as draft:
            summary = {
                "steps": steps,
                "log": self._identity(),
                "settings": {key: before[key] for key in EXTENDING_KEYS},
            }
            storage.write_json(draft / EXTENDS, [*earlier_runs(earlier.joint), summary])
            lines = read_up_to(earlier.joint / LOG, steps)
            write_log(draft / LOG, lines)
            best = BestWeights(draft / "best", f"dev_{before['joint.select_by']}")
            if dev_lines := [line for line in lines if "loss" not in line]:
                # Format version 1 records no step, and kept the first of a tie.
                training = load_training(earlier.model) or {"step": best.step(dev_lines[::-1])}
                best.save(training["step"], read_weights(earlier.model / WEIGHTS))
        _copy(*(folder.joint / "checkpoints" / str(steps) for folder in (earlier, run)))

    def _identity(self) -> str:
        """Its log's fingerprint, which tells it from other runs even once it is moved."""
        log = self.earlier.joint / LOG
        return fingerprint([storage.read_bytes(log).decode(errors="replace") if storage.exists(log) else ""])

    def _steps(self) -> int:
        return checkpoint_steps(self.earlier.joint / "checkpoints")[-1]


def _copy(folder: Place, target: Place) -> None:
    with storage.new_folder(target) as draft, storage.on_disk(folder) as local:
        shutil.copytree(local, draft, copy_function=shutil.copyfile, dirs_exist_ok=True)
