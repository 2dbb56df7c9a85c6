"""Programs compiled for GPUs that are not here. `make gpu-compiler` installs the compiler."""

import dataclasses
import json
import os
import subprocess
import sys

import jax
import pytest

from ceg_jax.ceg.config import ModelConfig
from ceg_jax.ceg.model import param_shapes
from ceg_jax.hardware.accelerators import GPUS
from ceg_jax.hardware.hlo import Module
from ceg_jax.nn.bart import BartConfig
from tests import tiny
from tests.processes import ROOT

pytestmark = pytest.mark.slow

BART = BartConfig(1024, encoder_layers=2, decoder_layers=2)  # few words, so that the layers are most of the weights
COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


def plan(folder, bart, *flags):
    (folder / "bart").mkdir(parents=True)
    (folder / "bart" / "config.json").write_text(json.dumps({"model_type": "bart", **dataclasses.asdict(bart)}))
    tiny.tokenizer().save(folder / "bart")
    command = [sys.executable, "-m", "ceg_jax", "plan", "--config=gpu_80gb", f"--output={folder}", *flags]
    done = subprocess.run(
        [*command, f"--config.model.pretrained={folder / 'bart'}"], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    assert "cuda" not in done.stderr.lower()
    return json.loads((folder / "plan.json").read_text())


@pytest.fixture(scope="module")
def on_eight_h100s(tmp_path_factory):
    """For mesh.fsdp of 1 and 8: the joint step's memory, and the shapes that each kind of collective is given."""

    def compiled(fsdp):
        folder = tmp_path_factory.mktemp("plan")
        flags = ["--device=h100", "--devices=8", "--stages=joint", "--config.joint.batch_size=8"]
        stages = plan(folder, BART, *flags, "--config.joint.max_steps=1", f"--config.mesh.fsdp={fsdp}")["stages"]
        exchanged = {}
        for body in Module.parse((folder / "joint.hlo.txt").read_text()).computations.values():
            for operation in body.values():
                if (kind := operation.kind.removesuffix("-start")) in COLLECTIVES:
                    exchanged.setdefault(kind, []).extend(body[name].results[0] for name in operation.operands)
        return stages["joint"]["peak_bytes"], exchanged

    return {fsdp: compiled(fsdp) for fsdp in (1, 8)}


def weights():
    return sum(array.size for array in jax.tree.leaves(param_shapes(ModelConfig(BART))))


def test_data_parallel_only_sums_each_gradient_once(on_eight_h100s):
    peak, exchanged = on_eight_h100s[1]
    assert list(exchanged) == ["all-reduce"]
    assert sum(array.size for array in exchanged["all-reduce"]) == pytest.approx(4 * weights(), rel=0.01)
    assert 16 * weights() < peak < 16 * weights() + 2e9


def test_fsdp_gathers_weights_scatters_gradients_and_saves_most_of_their_memory(on_eight_h100s):
    peak, exchanged = on_eight_h100s[8]
    assert {"all-gather", "reduce-scatter"} <= set(exchanged)
    assert max(array.size for array in exchanged["all-reduce"]) < BART.d_model**2  # vectors, and no matrix
    # Weights, gradients and Adam's two moments.
    assert on_eight_h100s[1][0] - peak > 0.7 * 16 * weights()


@pytest.mark.parametrize("name", GPUS)
def test_training_and_decoding_compile_for_every_gpu(tmp_path, name):
    bart = BartConfig(512, 64, 1, 1, 2, 2, 64, 64)
    flags = ["--stages=joint,decoding", "--config.model.memory=none", "--config.joint.max_steps=1"]
    planned = plan(tmp_path, bart, f"--device={name}", "--devices=16", *flags)
    assert (planned["device"], planned["devices"]) == (GPUS[name].kind, 16)
    assert [stage["fits"] for stage in planned["stages"].values()] == [True, True]


def test_float32_at_base_width_is_planned_on_the_gpu_with_the_least_shared_memory(tmp_path):
    flags = ["--device=l4", "--stages=teacher", "--config.model.dtype=float32", "--config.teacher.max_steps=1"]
    assert plan(tmp_path, BartConfig(512, encoder_layers=1, decoder_layers=1), *flags)["stages"]["teacher"]["fits"]


def test_the_compiler_leaves_an_ordinary_start_quiet():
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    done = subprocess.run([sys.executable, "-c", "import jax; jax.devices()"], capture_output=True, env=environment)
    assert done.stderr == b""
