"""Stage 3: train CEG on the labelled events and the endings together."""

import logging
import zipfile

from ceg_jax import sharding, storage
from ceg_jax.data.examples import Examples
from ceg_jax.data.stories import read_stories
from ceg_jax.evaluation.metrics import score_endings
from ceg_jax.model.ceg import Params, param_shapes
from ceg_jax.model.pretrained import Pretrained
from ceg_jax.model.saved import load_params, load_spec
from ceg_jax.pipeline import texts
from ceg_jax.pipeline.fitting import fit
from ceg_jax.pipeline.generation import Generator
from ceg_jax.pipeline.plan import Plan
from ceg_jax.run_folder import RunFolder, checkpoint_steps

log = logging.getLogger(__name__)

TOKENS = "tokens.npz"

# Where a part starts from, when the model that `joint.init` names lacks it.
STAND_INS = {
    "inference_decoder": "generation_decoder",
    "generation_decoder": "inference_decoder",
    "generation_output": "embedding",
}


def train_joint(plan: Plan, run: RunFolder) -> None:
    if sharding.on_lead(lambda: storage.is_whole(run.model)):
        return
    dev = plan.stories["dev"]
    if not dev and plan.settings.joint.evals_per_epoch:
        log.warning("%s has no dev stories, so the last step's model is kept.", plan.source.name)

    def evaluate(params: Params) -> dict[str, float]:
        predictions = Generator(plan.joint, params, plan.settings.decode, len(dev)).predictions(dev, "dev")
        return score_endings([prediction.ending for prediction in predictions], [story.ending or "" for story in dev])

    fit(
        plan.joint,
        plan.settings,
        _cached_examples(plan, run),
        plan.stories["train"],
        lambda: _initial_params(plan),
        folder=run.joint,
        saved_as=run.model,
        evaluate=evaluate if dev else None,
    )
    sharding.on_lead(lambda: storage.remove(run.joint / TOKENS))


def _cached_examples(plan: Plan, run: RunFolder) -> Examples:
    cache = run.joint / TOKENS

    def is_cached() -> bool:
        # Until the first checkpoint a run's settings may still change, and its tokens with them.
        if not checkpoint_steps(run.joint / "checkpoints") or not storage.exists(cache):
            return False
        if plan.joint.tokenizer.added:  # an earlier release's cache may have these in pieces
            return False
        with storage.reaching(cache), cache.open("rb") as file:
            return zipfile.is_zipfile(file)

    def tokenise() -> None:
        stories = read_stories(str(run.labelled)).split("train") if plan.teacher else plan.stories["train"]
        with storage.replacing(cache) as draft:
            texts.examples_of(texts.for_training(stories, plan.joint), plan.joint).save(draft)

    if not sharding.on_lead(is_cached):
        sharding.on_lead(tokenise)
    with storage.on_disk(cache) as file:
        return Examples.load(file)


def _initial_params(plan: Plan) -> Params:
    settings = plan.settings
    if not settings.joint.init:
        return Pretrained.open(settings.model.pretrained).params(plan.joint.config)
    folder = storage.locate(settings.joint.init)
    start = load_params(folder, load_spec(folder))
    return {part: start[part if part in start else STAND_INS[part]] for part in param_shapes(plan.joint.config)}
