"""Checking our model against the numbers of the authors' release, and against the PyTorch twin.

The twin runs in a process of its own, since JAX and torch would fight over a GPU.
"""

import dataclasses
import functools
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from ceg_jax.batching.packing import NOTHING, Labels, Tokens
from ceg_jax.ceg.batch import Batch
from ceg_jax.ceg.config import Method, ModelConfig
from ceg_jax.ceg.examples import Text, tokenise
from ceg_jax.ceg.family import CegFamily
from ceg_jax.ceg.model import CEG, loss_terms
from ceg_jax.ceg.pretrained import Pretrained, from_torch, to_torch
from ceg_jax.ceg.relations import PAPER_RELATIONS
from ceg_jax.data.records import Story
from ceg_jax.data.stories import read_stories
from ceg_jax.devices import sharding
from ceg_jax.errors import UserError
from ceg_jax.family.run import make_stage
from ceg_jax.nn.loss import weighted_total
from ceg_jax.settings import Compute, StageSettings
from ceg_jax.storage import write_json
from ceg_jax.storage.tensors import Params

_PARTS = {
    "embedding": "encoder.embed_tokens.weight",
    "encoder": "encoder",
    "inference_decoder": "inference_decoder",
    "generation_decoder": "generation_decoder",
    "generation_output": "generation_output.weight",
}
REFERENCE = Path(__file__).parent / "reference"
EXACT = Compute("float32", "highest")  # a float32 product on a GPU or TPU is not float32 by default

LOSS_TOLERANCE = 1e-4
NORM_TOLERANCE = 1e-3  # relative
LOGIT_TOLERANCE = 1e-4  # relative to the largest logit in a model of BART-base's width or more
GRADIENT_TOLERANCE = (1e-3, 1e-6)  # of the tensor's own norm, plus of the whole gradient's
STEP_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Computed:
    """What either side finds for one batch, with dropout off. The keys are "event" and "ending"."""

    losses: dict[str, float]
    logits: dict[str, np.ndarray]  # [labelled positions, vocabulary], in the stories' order
    gradients: Params
    step_losses: Sequence[float] = ()  # before each update, when it trains on that batch


def ask_twin(
    spec: CegFamily, params: Params, stories: Sequence[Story], *, device: str, steps: int, learning_rate: float
) -> Computed:
    request = {
        "bart": dataclasses.asdict(spec.config.bart),
        "memory": spec.config.memory,
        "teacher": spec.config.teacher,
        "reads_ending": spec.preprocessor.reads_ending,
        "release_tokens": spec.tokenizer.release_tokens,
        "prompts": [relation.prompt for relation in spec.relations],
        "stories": [
            {
                "context": story.context,
                "ending": story.ending,
                "events": spec.preprocessor.labels_of(story) if spec.relations else (),
            }
            for story in stories
        ],
        "device": device,
        "steps": steps,
        "learning_rate": learning_rate,
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_json(folder / "request.json", request)
        spec.tokenizer.save(folder)
        safetensors.numpy.save_file(to_torch(params, _PARTS), folder / "weights.safetensors")
        command = [sys.executable, "-m", "ceg_jax.ceg.pytorch.twin", scratch]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
            raise UserError(f"The PyTorch twin failed: {cause}")
        found = safetensors.numpy.load_file(folder / "answer.safetensors")

    def under(prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): value for name, value in found.items() if name.startswith(prefix)}

    return Computed(
        losses={part: float(loss) for part, loss in under("loss/").items()},
        logits=under("logits/"),
        gradients=from_torch(under("gradient/"), _PARTS, spec.config, "The twin's gradient"),
        step_losses=found["steps"].tolist(),
    )


@dataclass(frozen=True)
class Check:
    quantity: str
    ours: float
    theirs: float
    difference: float
    tolerance: float

    @classmethod
    def of(cls, quantity: str, ours: float, theirs: float, tolerance: float) -> "Check":
        return cls(quantity, ours, theirs, abs(ours - theirs), tolerance)

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance  # so NaN misses


def untrained(pretrained: Pretrained, memory: str) -> CegFamily:
    config = ModelConfig(pretrained.bart, memory, compute=EXACT)
    return CegFamily(config, pretrained.tokenizer, PAPER_RELATIONS if config.writes_events else (), PAPER_RELATIONS)


def reference_stories(spec: CegFamily) -> list[Story]:
    """Returns the recorded batch.

    For other relations than the paper's, its events are reused in turn: any text will do.
    """
    stories = read_stories(str(REFERENCE / "stories.jsonl")).split("all")
    count = len(stories[0].context) * len(spec.label_relations)
    return [
        dataclasses.replace(s, events=tuple(itertools.islice(itertools.cycle(s.events or ()), count))) for s in stories
    ]


def compute(
    spec: CegFamily, params: Params, stories: Sequence[Story], steps: int = 0, learning_rate: float = 0.0
) -> Computed:
    """Our side, on the fast path that training takes."""
    packer = spec.packer(spec.examples(stories), len(stories))
    batch = packer.batch(np.arange(len(stories)))
    gradients, (found, logits) = jax.device_get(_gradients(spec.config, params, batch))
    table = packer.deal(np.arange(len(stories))[None])[0]
    in_order = {}
    if batch.events and batch.event_labels:
        in_order["event"] = _in_story_order(logits[0], table, batch.events, batch.event_labels)
    if batch.ending and batch.ending_labels:
        in_order["ending"] = _in_story_order(logits[1], table, batch.ending, batch.ending_labels)
    return Computed(
        losses={part: float(found[part].mean) for part in in_order},
        logits=in_order,
        gradients=gradients,
        step_losses=training_losses(spec, params, [batch] * steps, learning_rate) if steps else (),
    )


def training_losses(spec: CegFamily, params: Params, batches: Sequence[Batch], learning_rate: float) -> list[float]:
    """Returns the loss before each update of the paper's recipe, with dropout off."""
    config = dataclasses.replace(spec.config, bart=spec.config.bart.with_dropout(0), method=Method())
    settings = StageSettings(epochs=len(batches), learning_rate=learning_rate)
    mesh, model = sharding.make_mesh(devices=jax.local_devices()[:1]), dataclasses.replace(spec, config=config)
    # The stage's own examples only set the schedule's length: the steps are taken on `batches`.
    examples = tokenise([Text(["."], (), None, "")], spec.tokenizer, config.bart.max_position_embeddings)
    stage = make_stage(model, settings, examples, mesh, seed=0)
    state, found = stage.initial_state(params), []
    for batch in batches:
        state, outcome = stage.update(state, batch)
        found.append(float(outcome.loss))
    return found


def against_release(ours: Computed, expected: Mapping[str, Any]) -> Iterator[Check]:
    for part in ("event", "ending"):
        if expected[f"{part}_loss"] is not None:
            yield Check.of(f"{part} loss", ours.losses[part], expected[f"{part}_loss"], LOSS_TOLERANCE)
    yield Check.of("loss", sum(ours.losses.values()), expected["loss"], LOSS_TOLERANCE)
    for part, norm in expected["gradient_norms"].items():
        yield Check.of(f"gradient norm, {part}", _norm(ours.gradients[part]), norm, NORM_TOLERANCE * norm)


def against_twin(ours: Computed, theirs: Computed, config: ModelConfig) -> Iterator[Check]:
    for part, loss in ours.losses.items():
        yield Check.of(f"{part} loss", loss, theirs.losses[part], LOSS_TOLERANCE)
    for part, logits in ours.logits.items():
        worst = np.abs(logits - theirs.logits[part]).argmax()
        scale = float(np.abs(theirs.logits[part]).max()) if config.bart.d_model >= 768 else 1
        pair = float(logits.flat[worst]), float(theirs.logits[part].flat[worst])
        yield Check.of(f"{part} logit, the worst", *pair, LOGIT_TOLERANCE * scale)

    of_own, of_whole = GRADIENT_TOLERANCE
    floor, expected = of_whole * _norm(theirs.gradients), flatten_dict(theirs.gradients, sep="/")
    tensors = [
        Check(name, _norm(value), norm := _norm(expected[name]), _norm(value - expected[name]), of_own * norm + floor)
        for name, value in flatten_dict(ours.gradients, sep="/").items()
    ]
    closest_call = _worst(tensors)
    yield dataclasses.replace(closest_call, quantity=f"gradient, the worst of {len(tensors)}: {closest_call.quantity}")
    if steps := list(zip(ours.step_losses, theirs.step_losses, strict=True)):
        yield _worst([Check.of(f"loss, the worst of {len(steps)} steps", *pair, STEP_TOLERANCE) for pair in steps])


@functools.partial(jax.jit, static_argnums=0)
def _gradients(config: ModelConfig, params: Params, batch: Batch) -> Any:
    def loss(params: Params) -> tuple[jax.Array, Any]:
        logits: Any = CEG(config).apply({"params": params}, batch, method=CEG.logits)
        found = loss_terms(logits, batch)
        return weighted_total(found, {}), (found, logits)

    return jax.grad(loss, has_aux=True)(params)


def _in_story_order(logits: np.ndarray, table: np.ndarray, tokens: Tokens, labels: Labels) -> np.ndarray:
    packs, places = np.nonzero(labels.targets != NOTHING)
    stories = table[packs, tokens.layout.stories.reshape(len(table), -1)[packs, labels.slots[packs, places]]]
    return logits[packs, places][np.argsort(stories, kind="stable")]


def _worst(checks: Sequence[Check]) -> Check:
    return max(checks, key=lambda check: (not check.passed, check.difference / check.tolerance))


def _norm(tree: Any) -> float:
    return float(np.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in jax.tree.leaves(tree))))
