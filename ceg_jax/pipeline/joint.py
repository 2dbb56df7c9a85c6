"""Training a run's model under the `joint.*` keys, with dev passes to choose its step."""

import logging

from ceg_jax import sharding, storage
from ceg_jax.data.fingerprints import story_digests
from ceg_jax.families.base import Plan
from ceg_jax.families.dev_pass import dev_pass
from ceg_jax.families.fitting import fit
from ceg_jax.families.saved import load_params, load_seen, load_spec
from ceg_jax.nn.tensors import Params
from ceg_jax.run_folder import RunFolder

log = logging.getLogger(__name__)


def train_joint(plan: Plan, run: RunFolder) -> None:
    if sharding.on_lead(lambda: storage.is_whole(run.model)):
        return
    spec, settings, dev = plan.joint, plan.settings, plan.stories["dev"]
    if not dev and settings.joint.evals_per_epoch:
        log.warning("%s has no dev stories, so the last step's model is kept.", plan.source.name)

    def initial_params() -> Params:
        start = storage.locate(settings.joint.init) if settings.joint.init else None
        return plan.initial_params(run, load_params(start, load_spec(start)) if start else None)

    with plan.examples(run) as examples:
        fit(
            spec,
            settings,
            examples,
            plan.joint_stories,
            initial_params,
            folder=run.joint,
            saved_as=run.model,
            evaluate=dev_pass(spec, settings, dev) if dev else None,
            seen_before=_seen_before(plan, run),
        )


def _seen_before(plan: Plan, run: RunFolder) -> frozenset[str]:
    """The stories of all that the joint model starts or learns from."""
    settings = plan.settings
    models = [storage.locate(name) for name in (settings.joint.init, settings.teacher.model) if name]
    earlier = plan.stories["train"] if settings.endings.epochs and not settings.joint.init else ()
    lists = filter(None, map(load_seen, [*models, run.teacher / "model"] if run.has_teacher else models))
    return frozenset[str]().union(*lists, *map(story_digests, earlier))
