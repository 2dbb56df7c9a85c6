"""TPUs, none of which is at hand."""

import itertools
import json
import math
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from ceg_jax.ceg.config import ModelConfig
from ceg_jax.devices import sharding
from ceg_jax.family.run import make_stage
from ceg_jax.hardware import workload
from ceg_jax.hardware.arithmetic import arithmetic_of
from ceg_jax.hardware.costs import decoding_cost
from ceg_jax.hardware.machine import Machine
from ceg_jax.hardware.roofline import Rates
from ceg_jax.nn import cpu, ops
from ceg_jax.nn.bart import BartConfig
from ceg_jax.settings import Compute, DecodeOptions, StageSettings
from tests import tiny
from tests.families import small

RATES = Rates(flops=1e9, memory=math.inf, link=1e6)


def traced(function, *arrays, chips=1):
    mesh = Machine.described("v5e", chips).mesh()
    mapped = jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    return jax.jit(mapped).trace(*sharding.abstract(arrays, mesh, jax.P()))


def test_a_product_is_charged_for_whole_tiles_and_a_scan_for_each_turn():
    left, right = np.zeros((3, 100), np.float32), np.zeros((100, 100), np.float32)
    found = arithmetic_of(
        traced(lambda x, w: jax.lax.scan(lambda x, _: (x @ w, None), x, length=5)[0], left, right), RATES
    )
    assert (found.flop, found.padded_flop) == (5 * 2 * 3 * 100 * 100, 5 * 2 * 8 * 128 * 128)
    assert found.seconds == pytest.approx(found.padded_flop / 1e9)


def test_a_sum_over_chips_goes_twice_round_their_ring():
    found = arithmetic_of(traced(lambda x: jax.lax.psum(x, "data"), np.zeros((8, 128), np.float32), chips=4), RATES)
    assert found.seconds == pytest.approx(2 * 4096 * 3 / 4 / 1e6)


def test_memory_is_what_is_live_at_once():
    def chain(x):
        kept = jax.lax.sin(x)
        return jax.lax.cos(jax.lax.cos(jax.lax.cos(kept))) + kept

    assert arithmetic_of(traced(chain, np.zeros((8, 128), np.float32)), RATES).scratch_bytes == 3 * 4096


def test_the_shapes_of_cegs_step_suit_the_tiles():
    bart = BartConfig(encoder_layers=1, decoder_layers=1)
    spec, machine = workload.untokenised(ModelConfig(bart, compute=Compute("bfloat16"))), Machine.described("v5e", 1)
    stage = make_stage(spec, StageSettings(batch_size=8), workload.synthetic(8, 100), machine.mesh(), 0)
    found = arithmetic_of(stage.traced(stage.batches[1]), machine.rates)
    assert found.flop > spec.flops(stage.batches[1]) and found.padded_flop < 1.05 * found.flop


@pytest.mark.parametrize("config", ["joint", "gpt2", "seq2seq", "grf", "iega", "tcvae"])
def test_every_familys_step_and_decoder_lower_with_no_special_case(config, world, tmp_path, monkeypatch):
    sizes = {"model.width": 16, "model.word_width": 8, "model.layers": 1}
    gpt2 = {"model.pretrained": tiny.write_gpt2(tmp_path / "gpt2")}
    changes = {"model.dtype": "bfloat16"} | (gpt2 if config in ("gpt2", "grf") else sizes)
    spec = tiny.spec().with_compute(Compute("bfloat16")) if config == "joint" else small.spec_of(config, world, changes)
    machine, answers, programs = Machine.described("v5e", 4), [], []
    for module in (cpu, ops):
        monkeypatch.setattr(module, "on_cpu", lambda ask=module.on_cpu: answers.append(ask()) or answers[-1])

    stage = make_stage(spec.fused(machine.mesh(2)), StageSettings(), spec.examples(tiny.STORIES), machine.mesh(2), 0)
    shapes = spec.param_shapes()
    monkeypatch.setattr(type(spec), "param_shapes", lambda _: shapes)
    answers.clear()  # finding the weights' shapes is no part of a program
    programs.append(stage.traced(stage.batches[1]))
    monkeypatch.setattr(
        "ceg_jax.hardware.costs.arithmetic_of", lambda one, *rest: programs.append(one) or arithmetic_of(one, *rest)
    )
    options = DecodeOptions(beams=2, max_new_tokens=8)
    decoding_cost(
        spec, machine.mesh(), 4, [lambda devices: spec.writer(devices, options, 4).dry_run(tiny.STORIES)], machine
    )

    texts = [program.lower(lowering_platforms=("tpu",)).as_text() for program in programs]
    assert "stablehlo.while" in texts[-1] and not any("triton" in text or "lapack" in text for text in texts)
    assert answers and not any(answers)


def test_a_run_is_planned_for_a_pod_from_arithmetic(ceg, world, tmp_path):
    flags = ["--config=joint", "--device=v5e", "--devices=16", f"--output={tmp_path}", "--stages=labelling,joint"]
    status, printed, log = ceg("plan", *flags, *world.settings({"model.memory": "text"}))
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert status == 0 and "nothing was compiled for this TPU" in printed and not list(tmp_path.glob("*.hlo.txt"))
    assert "joint.batch_size is 4, for 16 devices" in log and "a multiple of 16" in log
    assert (plan["device"], plan["devices"]) == ("TPU v5 lite", 16)
    assert all(s["least_seconds"] > s["flop"] / 16 / 197e12 and s["fits"] for s in plan["stages"].values())


def chips(count):
    """Four chips a host, each host a 2 x 2 square of a 4 x 4 torus."""
    made = []
    for id in range(count):
        host, place = divmod(id % 16, 4)
        coords = [2 * (host % 2) + place % 2, 2 * (host // 2) + place // 2, 0]
        about = {"id": id, "process_index": id // 4, "coords": coords, "core_on_chip": 0, "slice_index": id // 16}
        made.append(type("Chip", (), about | {"platform": "tpu", "device_kind": "TPU v5 lite"})())
    return made


@pytest.mark.parametrize("count", [16, 32], ids=["one slice", "two slices"])
def test_the_mesh_follows_the_torus_and_each_host_finds_its_own_packs(monkeypatch, count):
    monkeypatch.setattr(jax, "devices", lambda: chips(count))
    monkeypatch.setattr(sharding, "Mesh", lambda devices, _: SimpleNamespace(devices=devices, size=devices.size))
    mesh = sharding.make_mesh(fsdp=4)
    for group in mesh.devices:  # those that share a copy of the state form a ring
        assert len({chip.slice_index for chip in group}) == 1
        assert all(np.abs(np.subtract(a.coords, b.coords)).sum() == 1 for a, b in itertools.pairwise(group))
    owners = np.repeat([chip.process_index for chip in mesh.devices.flat], 2)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    assert owners[sharding.own_packs(2 * count, mesh)].tolist() == [1] * 8
