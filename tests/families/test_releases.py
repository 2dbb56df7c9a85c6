"""Our training step and optimisers beside the authors' own code. releases.md says how its numbers were made."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from ceg_jax import Story
from ceg_jax.data.graphs import read_graph
from ceg_jax.devices import sharding
from ceg_jax.family.registry import family_named
from ceg_jax.family.run import make_stage
from ceg_jax.family.saved import load_spec
from ceg_jax.pipeline.config import load_settings
from tests import tiny
from tests.families import small

HERE = Path(__file__).parent

# IE+GA's release attends to padding and to empty places for triples, and we do not. So that there is none, these
# model-written contexts have sentences of 4, 3, 5 and 4 words, and each head has two triples.
TOLD = (
    "Ann baked some bread. The bread burned. Smoke filled the whole house. Ann ran to help. She opened a window.",
    "Bo lost his key. Night fell fast. Bo walked around the park. A friend found him. They left.",
    "Cy found a coin. Cy felt rich. He ran to the shop. The shop had gum. He bought gum and some bread.",
    "Di ran a race. Di fell hard. A friend helped her up. She ran on again. The crowd gave her a medal.",
)
STORIES = [Story(tuple(parts[:4]), parts[4]) for parts in (text.replace(". ", ".|").split("|") for text in TOLD)]
EDGES = (
    *("bread AtLocation shop", "bread RelatedTo house", "house HasA window", "house HasA key"),
    *("coin UsedFor gum", "coin Causes rich", "race HasA crowd", "race MotivatedByGoal medal"),
    *("friend CapableOf help", "friend AtLocation park"),
)
SIZES = {"model.width": 8, "model.word_width": 6}
CHANGES = {
    "iega": SIZES,
    "tcvae:code": SIZES | {"model.heads": 2, "model.latent": 3, "model.kl_steps": 4, "joint.learning_rate": 0.01},
    "grf": {"joint.learning_rate": 0.01},
}


def prepared(config, folder):
    """Returns a stage of eight steps under the shipped recipe, but for CHANGES, with its weights and stories."""
    settings = load_settings(config, CHANGES[config] | {"joint.batch_size": 2, "joint.epochs": 4})
    if config == "grf":
        spec = dataclasses.replace(load_spec(HERE.parent / "formats" / "v2" / "grf"), options=settings.options)
        stories = [*tiny.STORIES[:3], dataclasses.replace(tiny.STORIES[3], ending="She fell.")]  # it has no concept
    else:
        spec, stories = family_named(settings.model.family).create(settings.options, STORIES), STORIES
    if config == "iega":
        (folder / "graph.txt").write_text("\n".join(EDGES))
        spec = dataclasses.replace(spec, conceptnet=spec.usable_part(read_graph(str(folder / "graph.txt")), stories))
    spec = dataclasses.replace(spec, dropout=0.0)
    stage = make_stage(spec, settings.joint, spec.examples(stories), sharding.make_mesh(), settings.seed)
    return stage, small.weights_of(spec, 0.5 if config == "iega" else 0.3), stories


@pytest.mark.long
@pytest.mark.parametrize("config", CHANGES)
def test_training_follows_the_authors_code_step_for_step(config, tmp_path):
    stage, params, _ = prepared(config, tmp_path)
    state, steps = stage.initial_state(params), []
    for step in range(1, stage.batches.steps + 1):
        state, outcome = stage.update(state, sharding.place_by_pack(stage.batches[step], stage.mesh))
        steps.append(outcome.terms | {"loss": outcome.loss, "gradient_norm": outcome.gradient_norm})
    for name, expected in json.loads((HERE / "releases.json").read_text())[config].items():
        np.testing.assert_allclose([step[name] for step in steps], expected, rtol=1e-4, err_msg=name)
