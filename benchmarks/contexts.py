"""Whether a model reads its contexts: `python -m benchmarks.contexts --model=DIR --data=PATH --split=dev`.

It prints the endings' loss, and again with each ending set after another story's context, or with the graph shuffled.
"""

import argparse
import dataclasses

import numpy as np

from benchmarks.flags import run_command
from ceg_jax import runtime, storage
from ceg_jax.cli.data_flags import add_data_flags, select_stories
from ceg_jax.families.saved import load_params, load_spec
from ceg_jax.families.with_graph import GraphFamily
from ceg_jax.pipeline.testing import mean_losses


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.contexts", description=__doc__)
    parser.add_argument("--model", type=storage.locate, required=True, metavar="DIR", help="a saved model")
    add_data_flags(parser, required=True)
    args = parser.parse_args()
    runtime.configure()
    stories, spec = select_stories(args).stories, load_spec(args.model)
    params = load_params(args.model, spec)
    order = [stories[index] for index in np.random.default_rng(0).permutation(len(stories))]
    shuffled = [
        dataclasses.replace(story, ending=other.ending)
        for story, other in zip(order, order[1:] + order[:1], strict=True)
    ]
    trials = {"own contexts": (spec, stories), "shuffled contexts": (spec, shuffled)}
    if isinstance(spec, GraphFamily):
        triples = spec.graph["triples"].copy()
        triples[:, 1:] = np.random.default_rng(0).permutation(triples[:, 1:])
        trials["shuffled triples"] = dataclasses.replace(spec, graph=spec.graph | {"triples": triples}), stories
    for name, (reader, chosen) in trials.items():
        print(f"{name}: {mean_losses(reader, params, chosen)['ending_loss']:.3f} nats a token")


if __name__ == "__main__":
    run_command(main)
