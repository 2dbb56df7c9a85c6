"""Asking the twin. It runs in a process of its own, since JAX and torch would fight over a GPU."""

import dataclasses
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from ceg_jax.data.records import Story
from ceg_jax.errors import UserError
from ceg_jax.families.ceg.bart_names import from_torch, to_torch
from ceg_jax.families.ceg.family import CegFamily
from ceg_jax.nn.tensors import Params
from ceg_jax.storage import write_json

_PARTS = {
    "embedding": "encoder.embed_tokens.weight",
    "encoder": "encoder",
    "inference_decoder": "inference_decoder",
    "generation_decoder": "generation_decoder",
    "generation_output": "generation_output.weight",
}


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
        "reads_ending": spec.reads_ending,
        "release_tokens": spec.tokenizer.release_tokens,
        "prompts": [relation.prompt for relation in spec.relations],
        "stories": [
            {
                "context": story.context,
                "ending": story.ending,
                "events": spec.events_of(story),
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
        command = [sys.executable, "-m", "ceg_jax.families.ceg.pytorch.twin_process", scratch]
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
