"""Whether a trained model uses its parts: `python -m benchmarks.mechanisms --model=DIR --data=PATH --split=dev`.

It prints the endings' loss, and again with each ending set after another story's context, or with the graph shuffled.
GRF adds its gate, and T-CVAE its latent.
"""

import argparse
import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import scipy.special

from benchmarks.flags import run_command
from ceg_jax import Model, Story
from ceg_jax.baselines.grf.family import GrfFamily
from ceg_jax.baselines.simple import SimpleFamily
from ceg_jax.baselines.tcvae.family import TcvaeFamily
from ceg_jax.batching.batches import Batches
from ceg_jax.cli.data_flags import add_data_flags, select_stories
from ceg_jax.devices import runtime
from ceg_jax.family.base import Family
from ceg_jax.family.saved import load_params, load_spec
from ceg_jax.pipeline.scoring import mean_losses
from ceg_jax.storage import hub
from ceg_jax.storage.tensors import Params

LATENT_SEEDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mechanisms", description=__doc__)
    parser.add_argument("--model", type=hub.locate_model, required=True, metavar="DIR", help="a saved model")
    add_data_flags(parser, required=True)
    args = parser.parse_args()
    runtime.configure()
    stories, spec = select_stories(args).stories, load_spec(args.model)
    for line in findings(spec, load_params(args.model, spec), stories):
        print(line, flush=True)


def findings(spec: Family, params: Params, stories: Sequence[Story]) -> Iterator[str]:
    def loss(name: str, reader: Family, chosen: Sequence[Story]) -> str:
        return f"{name}: {mean_losses(reader, params, chosen)['ending_loss']:.4f} nats a token"

    own = mean_losses(spec, params, stories)
    yield f"own contexts: {own['ending_loss']:.4f} nats a token"
    order = [stories[index] for index in np.random.default_rng(0).permutation(len(stories))]
    pairs = zip(order, order[1:] + order[:1], strict=True)
    yield loss("shuffled contexts", spec, [dataclasses.replace(story, ending=other.ending) for story, other in pairs])
    if isinstance(spec, SimpleFamily) and spec.conceptnet:
        triples = spec.conceptnet["triples"].copy()
        triples[:, 1:] = np.random.default_rng(0).permutation(triples[:, 1:])
        yield loss(
            "shuffled triples", dataclasses.replace(spec, conceptnet=spec.conceptnet | {"triples": triples}), stories
        )
    if isinstance(spec, GrfFamily):
        yield from _gate(spec, params, stories)
    if isinstance(spec, TcvaeFamily):
        yield f"KL: {own['kl_loss']:.2f} nats a story"
        yield _latent(spec, params, stories)


def _gate(spec: GrfFamily, params: Params, stories: Sequence[Story]) -> Iterator[str]:
    batches = Batches(spec.packer(spec.examples(stories), 16), batch_size=16, epochs=1, seed=0)
    outcome = jax.jit(spec.outcome)
    found = [jax.device_get(outcome(params, batches[step])) for step in range(1, batches.steps + 1)]
    gates = scipy.special.expit(np.concatenate([one.gates[one.is_gated] for one in found]))
    is_target = np.concatenate([one.is_target[one.is_gated] for one in found])
    for name, chosen in (
        ("the subgraph's concepts", gates[is_target]),
        ("those endings' other tokens", gates[~is_target]),
    ):
        if len(chosen):
            yield f"mean gate at {name}: {chosen.mean():.3f}, over {len(chosen):,} tokens"


def _latent(spec: TcvaeFamily, params: Params, stories: Sequence[Story]) -> str:
    runs = [Model(spec, params).generate(stories, seed=seed, max_new_tokens=24) for seed in range(LATENT_SEEDS)]
    different = np.mean([len({prediction.ending for prediction in own}) for own in zip(*runs, strict=True)])
    return f"different greedy endings in {LATENT_SEEDS} draws of the latent: {different:.2f} a story"


if __name__ == "__main__":
    run_command(main)
