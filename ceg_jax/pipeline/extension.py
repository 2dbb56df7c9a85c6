"""Training a finished run further, in a new folder: `ceg train --extend`."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ceg_jax import storage
from ceg_jax.batching.batches import total_steps
from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.errors import UserError
from ceg_jax.family.run import Run
from ceg_jax.family.saved import WEIGHTS, load_training, weights_fingerprint
from ceg_jax.pipeline.config import implied_settings, settings_of
from ceg_jax.settings import Settings, may_change_on_resume
from ceg_jax.storage import Place
from ceg_jax.storage.run_folder import (
    EXTENDING_KEYS,
    EXTENDS,
    RunFolder,
    checkpoint_parts,
    checkpoint_steps,
    earlier_runs,
)
from ceg_jax.storage.tensors import read_weights
from ceg_jax.training.best import BestWeights
from ceg_jax.training.history import LOG, Line, has_every_step, read_up_to, write_log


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
        return settings_of(self.earlier.read_record()["settings"] | dict(overrides))

    def check(self, run: Run, fingerprints: dict[str, str], new: RunFolder) -> None:
        earlier, settings = self.earlier, run.settings
        for folder in (earlier.root, *earlier.parts, earlier.joint / "checkpoints"):
            if _is_within(new.root, folder):
                raise UserError(f"--extend leaves {earlier.root} as it is. Name a new --workdir outside it.")
        if any(_is_within(earlier.root, part) for part in new.parts):
            raise UserError(f"A run in {new.root} would write over {earlier.root}. Name a new --workdir.")
        if new.has_joint_work:
            if [extended["log"] for extended in earlier_runs(new.joint)[-1:]] != [self._identity()]:
                raise UserError(f"{new.root} holds a run that does not extend {earlier.root}. Name a new --workdir.")
            return
        found = earlier.differences(settings.flat(), implied_settings(settings.model.family), fingerprints)
        if harmful := [
            text for key, text in found.items() if key not in EXTENDING_KEYS and not may_change_on_resume(key)
        ]:
            raise UserError(
                f"This does not extend {earlier.root}: {'; '.join(harmful)}. Only {', '.join(EXTENDING_KEYS)} and the "
                f"keys that change no result may differ. joint.init={earlier.model} starts anew from its weights."
            )
        stored, training = checkpoint_steps(earlier.joint / "checkpoints"), load_training(earlier.model)
        if not stored or (training and training["steps"] != stored[-1]):
            raise UserError(
                f"{earlier.root} no longer has its last checkpoint, which held the optimiser's state. "
                f"joint.init={earlier.model} starts anew from its weights."
            )
        joint, done = settings.joint, self._steps()
        if not training and run.stories["dev"] and self.settings({}).joint.evals_per_epoch:
            lines = read_up_to(earlier.joint / LOG, done)
            if not has_every_step(lines, done) or "loss" in lines[-1]:
                raise UserError(
                    f"{earlier.joint / LOG} is missing or has lost lines, and nothing else records that model's dev "
                    f"score. Put it back, or start anew from its weights with joint.init={earlier.model}."
                )
        if (steps := total_steps(len(run.trains_on("joint")), joint.batch_size, joint.epochs, joint.max_steps)) <= done:
            raise UserError(
                f"{earlier.root} has trained for {done:,} steps, and these settings end at step {steps:,}. "
                "Raise joint.epochs, and joint.max_steps if it is set: both count from that run's start."
            )

    def begin(self, new: RunFolder) -> None:
        """Copies what training needs. Each folder arrives whole or not at all, and the checkpoint's last."""
        if new.has_joint_work:
            return
        try:
            self._copy_into(new)
        except OSError as error:
            raise UserError(
                f"{self.earlier.root} could not be copied to {new.root} ({error.strerror or error}). "
                "Put that right, and run the same command again."
            ) from error

    def _copy_into(self, new: RunFolder) -> None:
        earlier, steps, before = self.earlier, self._steps(), self.settings({}).flat()
        for source, target in zip(earlier.prepared, new.prepared, strict=True):
            if storage.exists(source) and not storage.is_whole(target):
                _copy(source, target)
        storage.remove(new.joint)
        with storage.new_folder(new.joint) as draft:
            summary = {
                "steps": steps,
                "log": self._identity(),
                "settings": {key: before[key] for key in EXTENDING_KEYS},
            }
            storage.write_json(draft / EXTENDS, [*earlier_runs(earlier.joint), summary])
            lines = read_up_to(earlier.joint / LOG, steps)
            write_log(draft / LOG, lines)
            best = BestWeights(draft / "best", f"dev_{before['joint.select_by']}")
            if line := self._dev_line(lines):
                best.save(line, read_weights(earlier.model / WEIGHTS))
        for part in checkpoint_parts(earlier.joint / "checkpoints")[steps]:
            _copy(*(folder.joint / "checkpoints" / part for folder in (earlier, new)))

    def _dev_line(self, lines: list[Line]) -> Line | None:
        """Returns the dev line of its saved model, if a dev pass chose it."""
        if training := load_training(self.earlier.model):
            scores = {f"dev_{key}": score for key, score in (training["dev"] or {}).items()}
            return {"step": training["step"]} | scores if scores else None
        # Format version 1 records no step, and kept the first with the best BLEU-1.
        return max((line for line in lines if "loss" not in line), key=lambda line: line["dev_bleu_1"], default=None)

    def _identity(self) -> str:
        """Returns the fingerprint of its log, or else of its weights, which tells it from other runs even once it is
        moved.
        """
        log = self.earlier.joint / LOG
        text = storage.read_bytes(log).decode(errors="replace") if storage.exists(log) else ""
        return fingerprint([text]) if text else weights_fingerprint(self.earlier.model)

    def _steps(self) -> int:
        return checkpoint_steps(self.earlier.joint / "checkpoints")[-1]


def _is_within(place: Place, folder: Place) -> bool:
    resolved = place.resolve()
    return any(storage.is_same(folder, around) for around in (resolved, *resolved.parents))


def _copy(folder: Place, target: Place) -> None:
    """Unlike shutil.copytree, it stops at the first error, and copies no read-only mode."""
    with storage.new_folder(target) as draft, storage.on_disk(folder) as local:
        for file in filter(Path.is_file, local.rglob("*")):
            (copy := draft / file.relative_to(local)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
