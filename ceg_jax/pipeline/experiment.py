"""A whole run: what the family prepares, training, and the test. Each stage skips what its folder already holds."""

import dataclasses
import logging
from contextlib import ExitStack
from typing import Any

from ceg_jax import sharding, storage
from ceg_jax.evaluation.results import METRICS, SAMPLE_NOTICE, Scoring
from ceg_jax.families.base import Plan
from ceg_jax.families.dev_pass import can_score_endings
from ceg_jax.families.saved import load_params, load_seen
from ceg_jax.interrupts import deferring_interrupts
from ceg_jax.pipeline.config import implied_settings
from ceg_jax.pipeline.extension import Extension
from ceg_jax.pipeline.joint import train_joint
from ceg_jax.pipeline.plan import hub_revisions, input_fingerprints, make_plan, require_same_tokenizer
from ceg_jax.pipeline.testing import check_testable, score_model
from ceg_jax.run_folder import RunFolder, former_defaults
from ceg_jax.settings import Settings, is_harmless

log = logging.getLogger(__name__)


def run_experiment(
    settings: Settings, run: RunFolder, stop_after: str | None = None, extension: Extension | None = None
) -> dict[str, Any] | None:
    """Returns the test metrics, or None if it was told to stop sooner. Raises Stopped on SIGTERM or Ctrl-C."""
    sharding.log_devices(sharding.make_mesh(settings.mesh.fsdp))
    version = sharding.on_lead(lambda: (extension.earlier if extension else run).began_in_version)
    settings = _as_begun(settings, version)
    plan = make_plan(settings)
    check_testable(plan.joint, plan.stories["test"])
    can_score_endings(plan.joint, settings, plan.stories["dev"])
    if plan.source.is_sample:
        log.info(SAMPLE_NOTICE)
    fingerprints = sharding.on_lead(lambda: input_fingerprints(plan, run))
    defaults = implied_settings(settings.model.family)

    def may_change(key: str) -> bool:
        """Until the model has a checkpoint, only what was prepared for it can be spoilt."""
        shapes_endings = key.startswith("endings.") and run.has_endings_work
        return is_harmless(key) or not (
            run.has_joint_work or key == "model.family" or plan.joint.shapes_preparation(key) or shapes_endings
        )

    with ExitStack() as stack:

        def is_finished() -> bool:
            if extension:
                extension.check(plan, fingerprints, run)
            run.check(settings.flat(), defaults, fingerprints, may_change)
            return run.is_finished

        def enter() -> bool:
            # Checked before the lock too: in a bucket, a launch that will be refused must not displace the running one.
            if is_finished():
                return True
            stack.enter_context(run.lock())
            if not is_finished():
                require_same_tokenizer(plan, extension.earlier if extension else run)
                run.write_record(settings.flat(), fingerprints, hub_revisions(settings), version)
                if extension:
                    extension.begin(run)
            return run.is_finished

        if sharding.on_lead(enter):
            log.info("%s is finished already.", run.root)
            return storage.read_json(run.test / METRICS)
        stack.enter_context(deferring_interrupts())
        return _run_stages(plan, run, stop_after)


def _as_begun(settings: Settings, version: int) -> Settings:
    former = former_defaults(settings.model.family, version)
    if kept := [f"{key}={value}" for key, value in former.items() if settings.flat()[key] != value]:
        log.info("An earlier release began this run, so it keeps %s.", ", ".join(kept))
    return dataclasses.replace(settings.changed(former), began_in_version_2=version < 3)


def _run_stages(plan: Plan, run: RunFolder, stop_after: str | None) -> dict[str, Any] | None:
    plan.prepare(run, stop_after)
    if stop_after:
        return None
    train_joint(plan, run)

    settings = plan.settings
    used = {
        "model": "../model",
        "data": settings.data.stories,
        "split": "test",
        "limit": settings.data.max_test_stories,
        "sample": plan.source.is_sample,
        "dtype": settings.model.dtype,
        "precision": settings.model.precision,
        "events": "generated",
    }
    params = load_params(run.model, plan.joint)
    ways, scoring = {run.test: settings.decode}, Scoring(seen=load_seen(run.model))
    return score_model(plan.joint, params, plan.stories["test"], ways, used, scoring)[0]
