"""How long training stands still for a checkpoint: `python -m benchmarks.saving`."""

import argparse
import tempfile
import time
from pathlib import Path

import jax

from benchmarks.flags import run_command
from benchmarks.workload import SIZES
from ceg_jax.ceg.config import ModelConfig
from ceg_jax.devices import sharding
from ceg_jax.family.run import make_stage
from ceg_jax.hardware.workload import random_weights, synthetic, untokenised
from ceg_jax.settings import StageSettings
from ceg_jax.training.checkpoints import Checkpoints


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.saving", description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="base", help="of CEG (%(default)s)")
    spec = untokenised(ModelConfig(SIZES[parser.parse_args().size]))
    stage = make_stage(spec, StageSettings(), synthetic(4, spec.config.bart.vocab_size), sharding.make_mesh(), seed=0)
    weights = random_weights(spec)
    # Adam's moments start at zero, which would compress far better than a real run's.
    state = jax.tree.map(
        lambda array: array + jax.random.normal(jax.random.key(0), array.shape).astype(array.dtype),
        stage.initial_state(weights),
    )
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder))
        for step, in_background in enumerate((False, True, False, True)):
            start = time.perf_counter()
            checkpoints.save(step, jax.block_until_ready(state), in_background=in_background)
            print(f"{'in the background' if in_background else 'waiting for it'}: {time.perf_counter() - start:.2f} s")
            checkpoints.wait()


if __name__ == "__main__":
    run_command(main)
