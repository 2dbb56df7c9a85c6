"""Stage 3: train CEG on the labelled events and the endings together."""

import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path

from ceg_jax import sharding
from ceg_jax.data.examples import Examples
from ceg_jax.data.records import Story
from ceg_jax.data.stories import read_stories
from ceg_jax.evaluation.metrics import score_endings
from ceg_jax.model.ceg import Params, param_shapes
from ceg_jax.model.pretrained import Pretrained
from ceg_jax.model.saved import load_params, load_spec
from ceg_jax.pipeline import texts
from ceg_jax.pipeline.fitting import fit
from ceg_jax.pipeline.generation import Generator
from ceg_jax.pipeline.plan import Plan
from ceg_jax.run_folder import RunFolder

log = logging.getLogger(__name__)

# Where a part starts from, when the model that `joint.init` names lacks it.
STAND_INS = {
    "inference_decoder": "generation_decoder",
    "generation_decoder": "inference_decoder",
    "generation_output": "embedding",
}


def train_joint(plan: Plan, run: RunFolder) -> None:
    if sharding.on_lead(run.model.exists):
        return
    stories = read_stories(str(run.labelled)).split("train") if plan.teacher else plan.stories["train"]
    dev = plan.stories["dev"]
    if not dev and plan.settings.joint.evals_per_epoch:
        log.warning("%s has no dev stories, so the last step's model is kept.", plan.source.name)

    def evaluate(params: Params) -> dict[str, float]:
        predictions = Generator(plan.joint, params, plan.settings.decode, len(dev)).predictions(dev, "dev")
        return score_endings([prediction.ending for prediction in predictions], [story.ending or "" for story in dev])

    fit(
        plan.joint,
        plan.settings,
        _cached_examples(stories, plan, run.joint / "tokens.npz"),
        plan.stories["train"],
        lambda: _initial_params(plan),
        folder=run.joint,
        saved_as=run.model,
        evaluate=evaluate if dev else None,
    )
    sharding.on_lead(lambda: (run.joint / "tokens.npz").unlink())


def _cached_examples(stories: Sequence[Story], plan: Plan, path: Path) -> Examples:
    def tokenise() -> None:
        # Until the first checkpoint a run's settings may still change, and its tokens with them.
        if not zipfile.is_zipfile(path) or not any(path.parent.glob("checkpoints/[0-9]*")):
            path.parent.mkdir(exist_ok=True)
            texts.examples_of(texts.for_training(stories, plan.joint), plan.joint).save(path)

    sharding.on_lead(tokenise)
    return Examples.load(path)


def _initial_params(plan: Plan) -> Params:
    settings = plan.settings
    if not settings.joint.init:
        return Pretrained.open(settings.model.pretrained).params(plan.joint.config)
    start = load_params(Path(settings.joint.init), load_spec(Path(settings.joint.init)))
    return {part: start[part if part in start else STAND_INS[part]] for part in param_shapes(plan.joint.config)}
