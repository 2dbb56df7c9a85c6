"""A whole run: what the family prepares, training, and the test. Each stage skips what its folder already holds."""

import dataclasses
import logging
from contextlib import ExitStack
from typing import Any

from ceg_jax import storage
from ceg_jax.baselines.run import BaselineRun
from ceg_jax.baselines.simple import SimpleFamily
from ceg_jax.ceg.family import CegFamily
from ceg_jax.ceg.stages import CegRun
from ceg_jax.data.formats import SPLITS
from ceg_jax.data.preview import announce, counted
from ceg_jax.data.stories import read_stories
from ceg_jax.devices import hosts, sharding
from ceg_jax.devices.cluster import log_devices
from ceg_jax.errors import UserError
from ceg_jax.evaluation.results import METRICS, SAMPLE_NOTICE, Scoring
from ceg_jax.family.generation import can_score_endings
from ceg_jax.family.registry import family_named
from ceg_jax.family.run import Run
from ceg_jax.family.saved import load_params, load_seen, load_spec
from ceg_jax.interrupts import deferring_interrupts
from ceg_jax.pipeline.config import implied_settings, split_name
from ceg_jax.pipeline.extension import Extension
from ceg_jax.pipeline.scoring import check_testable, score_model
from ceg_jax.progress import never_silent
from ceg_jax.settings import MODEL_KEYS, Settings, may_change_on_resume
from ceg_jax.storage.hub import cached_revision
from ceg_jax.storage.run_folder import RunFolder, former_defaults
from ceg_jax.training.tracking import check_project, track, tracking

log = logging.getLogger(__name__)


def default_workdir(config: str) -> str:
    file, variant = split_name(config)
    return f"runs/{file.stem}{variant and f'-{variant}'}"


@never_silent()
def run_experiment(
    settings: Settings, folder: RunFolder, stop_after: str | None = None, extension: Extension | None = None
) -> dict[str, Any] | None:
    """Returns the test metrics, or None if it was told to stop sooner. Raises Stopped on SIGTERM or Ctrl-C."""
    if settings.log.wandb:
        hosts.on_lead(lambda: check_project(settings.log.wandb))
    log_devices(sharding.make_mesh(settings.mesh.fsdp))
    version = hosts.on_lead(lambda: (extension.earlier if extension else folder).began_in_version)
    settings = _as_begun(settings, version)
    run = open_run(settings)
    check_testable(run.spec, run.stories["test"])
    can_score_endings(run.spec, settings, run.stories["dev"])
    if run.source.is_sample:
        log.info(SAMPLE_NOTICE)
    fingerprints = hosts.on_lead(lambda: _input_fingerprints(run, folder))
    defaults = implied_settings(settings.model.family)

    def may_change(key: str) -> bool:
        """Until the model has a checkpoint, only what was prepared for it can be spoilt."""
        shapes_endings = key.startswith("endings.") and folder.has_endings_work
        return may_change_on_resume(key) or not (
            folder.has_joint_work or key == "model.family" or run.shapes_preparation(key) or shapes_endings
        )

    with ExitStack() as stack:

        def is_finished() -> bool:
            if extension:
                extension.check(run, fingerprints, folder)
            folder.check(settings.flat(), defaults, fingerprints, may_change)
            return folder.is_finished

        def enter() -> bool:
            # Checked before the lock too: in a bucket, a launch that will be refused must not displace the running one.
            if is_finished():
                return True
            stack.enter_context(folder.lock())
            if not is_finished():
                _require_same_tokenizer(run, extension.earlier if extension else folder)
                folder.write_record(settings.flat(), fingerprints, _hub_revisions(settings), version)
                if extension:
                    extension.begin(folder)
            return folder.is_finished

        if hosts.on_lead(enter):
            log.info("%s is finished already.", folder.root)
            return storage.read_json(folder.test / METRICS)
        if settings.log.wandb and hosts.is_lead():
            stack.enter_context(tracking(settings, folder.root))
        stack.enter_context(deferring_interrupts())
        return _run_stages(run, folder, stop_after)


def open_run(settings: Settings, *, estimate: bool = False) -> Run:
    """Reads and checks all of a run's inputs, before any weights load."""
    if settings.unread:
        log.warning("%s does not read %s.", settings.model.family, ", ".join(settings.unread))
    source = read_stories(settings.data.stories, as_in_version_2=settings.began_in_version_2)
    run = run_type(settings.model.family)(settings, source)
    for split in ("train", "test"):
        if not run.stories[split]:
            raise UserError(f"{source.name} has no {split} stories. Add more, or give a folder with its own splits.")
    sizes = ", ".join(f"{len(run.stories[split]):,} for {split}" for split in SPLITS)
    announce(f"{counted(len(source.split('all')))} from {source.name}, and took {sizes}", run.stories["train"][0])
    run.check(estimate=estimate)
    return run


def run_type(family: str) -> type[Run]:
    for kind, run in ((CegFamily, CegRun), (SimpleFamily, BaselineRun)):
        if issubclass(family_named(family), kind):
            return run
    raise UserError(f"{family} is not a subclass of ceg_jax.SimpleFamily.")


def _as_begun(settings: Settings, version: int) -> Settings:
    former = former_defaults(settings.model.family, version)
    if kept := [f"{key}={value}" for key, value in former.items() if settings.flat()[key] != value]:
        log.info("An earlier release began this run, so it keeps %s.", ", ".join(kept))
    return dataclasses.replace(settings.changed(former), began_in_version_2=version < 3)


def _run_stages(run: Run, folder: RunFolder, stop_after: str | None) -> dict[str, Any] | None:
    run.prepare(folder, stop_after)
    if stop_after:
        return None
    run.train_joint(folder)

    settings = run.settings
    used = {
        "model": "../model",
        "data": settings.data.stories,
        "split": "test",
        "limit": settings.data.max_test_stories,
        "sample": run.source.is_sample,
        "dtype": settings.model.dtype,
        "precision": settings.model.precision,
        "events": "generated",
    }
    params = load_params(folder.model, run.spec)
    decodings, scoring = {folder.test: settings.decode}, Scoring(seen=load_seen(folder.model))
    metrics = score_model(run.spec, params, run.stories["test"], decodings, used, scoring)[0]
    track("test", metrics)
    return metrics


def _input_fingerprints(run: Run, folder: RunFolder) -> dict[str, str]:
    """A finished run does not read again the files that its weights started from."""
    names = run.settings.flat()
    finished_with = folder.read_record()["settings"] if folder.is_finished and storage.exists(folder.record) else {}
    starts = {key: read for key, read in run.starting_points().items() if names[key] != finished_with.get(key)}
    return run.fingerprints() | {key: read() for key, read in starts.items()}


def _hub_revisions(settings: Settings) -> dict[str, str]:
    """Finds the commit behind each key that names a model on the hub."""
    keys = [key for key in MODEL_KEYS if not (key == "teacher.model" and settings.teacher.server)]
    return {key: revision for key in keys if (revision := cached_revision(settings.flat().get(key, "")))}


def _require_same_tokenizer(run: Run, folder: RunFolder) -> None:
    """Before format version 3 a run had no fingerprint of model.pretrained, but its saved models have the tokenizer."""
    if run.settings.joint.init or "model.pretrained" not in run.starting_points():
        return
    for model in filter(storage.is_whole, folder.models):
        saved, now = load_spec(model).tokenizer, run.spec.tokenizer
        if (saved.checksum, saved.encode(["The end."])) != (now.checksum, now.encode(["The end."])):
            raise UserError(f"model.pretrained has another tokenizer than {model} was trained with.")
