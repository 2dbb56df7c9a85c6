"""That the benchmarks run and add up. Nothing here depends on how fast they are."""

import csv
import os
import pkgutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import mechanisms, speed, waiting, workload
from benchmarks.job import Result
from benchmarks.scaling import COLUMNS
from ceg_jax import load_model
from ceg_jax.hardware.scaling_figure import curves_of, efficiency
from tests import tiny
from tests.processes import ROOT


def benchmark(name, *flags, devices=1):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-m", f"benchmarks.{name}", *flags]
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def test_the_tuned_peer_computes_the_twins_losses_and_both_decode():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from benchmarks import peers
    from ceg_jax.ceg.pytorch.twin import Twin, mean_losses

    config = vars(workload.SIZES["tiny"]) | {"init_std": 0.3}
    twin = Twin(transformers.BartConfig(**config, attn_implementation="eager"), "states").eval()
    tuned = peers.Tuned(transformers.BartConfig(**config, attn_implementation="sdpa"), "states").eval()
    tuned.load_state_dict(dict(zip(tuned.state_dict(), twin.state_dict().values(), strict=True)))
    batch = peers.padded_batch(workload.synthetic(2, 512), np.arange(2))
    torch.testing.assert_close(mean_losses(tuned(batch)), mean_losses(twin(batch)))
    for model in (twin, tuned):
        calls = []
        model.generation_decoder.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        peers.decode(model, batch, with_ending=True)
        assert len(calls) == batch.ending.ids.shape[1] - 2


def test_the_speed_table_compares_each_sides_best_batch():
    def result(seconds, ceiling=1e9):
        return [Result(seconds, 3, 2e9, "chip", "float32", [1e9] * len(seconds), [ceiling, 5e8, 5e8])]

    results = {
        ("train", "ours", 2): result([8]),
        ("train", "ours", 4): result([4, 2, 8]),
        ("train", "tuned", 4): result([6], ceiling=2.5e9),
    }
    text = speed.describe(results, "csv")
    rows = list(csv.DictReader(text.split("\n\n")[0].splitlines()))
    assert [(row["Batch"], row["s a story (range)"], row["Time over ours"]) for row in rows] == [
        ("4", "1 (0.5 - 2)", "1.00"),
        ("4", "1.5 (1.5 - 1.5)", "1.50"),
    ]
    assert "10% of the ceiling, 25% of XLA's and 50% of XLA's median" in text


@pytest.mark.long
def test_speed_measures_each_side():
    pytest.importorskip("torch")
    table = benchmark("speed", "--size=tiny", "--rounds=1", "--tasks=decode", "--sides=ours,tuned", "--format=csv")
    assert [line.split(",")[:2] for line in table.splitlines()[1:3]] == [["decode", "ours"], ["decode", "tuned"]]


@pytest.mark.long
def test_speed_measures_the_baselines():
    pytest.importorskip("torch")
    flags = ["--size=tiny", "--rounds=1", "--tasks=gpt2,seq2seq,grf", "--sides=ours,release-style", "--format=csv"]
    rows = [line.split(",") for line in benchmark("speed", *flags).splitlines()[1:6]]
    assert [row[3] for row in rows] == ["16", "16", "128", "128", "16"] and float(rows[-1][6]) > 0


@pytest.mark.long
def test_scaling_appends_to_its_table_and_the_plot_draws_it(tmp_path):
    table = tmp_path / "scaling.csv"
    table.write_text(",".join(COLUMNS) + "\ncpu,tiny,float32,False,0,1,1,1,1,10,,,,,,,\n")
    benchmark("scaling", "--sizes=tiny", "--devices=2", "--per_device=1", "--steps=1", f"--output={table}", devices=2)
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [(row["devices"], row["batch_size"]) for row in rows] == [("1", "1"), ("2", "2")]
    speeds = curves_of([table], "stories_per_second")["cpu, tiny, float32, fsdp 1, 1 a device"]
    assert efficiency(speeds) == {1: 1, 2: pytest.approx(float(rows[1]["stories_per_second"]) / 20)}
    benchmark("plot", str(table), f"--output={tmp_path / 'scaling.png'}")
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmarks_need_neither_spacy_nor_datasets():
    code = "import sys; from benchmarks import ours, speed, scaling; print({'spacy', 'datasets'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_a_gate_that_ignores_its_input_is_reported_at_its_bias():
    model = load_model(ROOT / "tests" / "formats" / "v2" / "grf")
    model.params["reasoner"]["gate"] = {"kernel": 0 * model.params["reasoner"]["gate"]["kernel"], "bias": np.log([3])}
    *_, at_concepts, elsewhere = mechanisms.findings(model._spec, model.params, tiny.STORIES)
    assert "concepts: 0.750" in at_concepts and "other tokens: 0.750" in elsewhere


def test_each_second_of_waiting_goes_to_the_innermost_part(monkeypatch):
    monkeypatch.setattr(waiting, "time", SimpleNamespace(perf_counter=iter([0, 1, 3, 7, 15]).__next__))
    stopwatch = waiting.Stopwatch()
    stopwatch.timed("outer", stopwatch.timed("inner", list))()
    assert stopwatch.seconds == {waiting.REST: 1, "outer": 2 + 8, "inner": 4}
    assert all(pkgutil.resolve_name(f"ceg_jax.{name}") for names in waiting.PARTS.values() for name in names)
