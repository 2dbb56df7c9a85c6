"""What format version 2 stored still opens. The files in v2/ are a record: never write them again."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import pytest

from ceg_jax import Model, load_model
from ceg_jax.family.saved import load_spec
from tests import tiny

V2 = Path(__file__).parent / "v2"


@pytest.mark.parametrize("family", ["ceg", "gpt2", "seq2seq", "grf", "iega", "tcvae"])
def test_a_saved_model_gives_the_loss_that_it_gave(family):
    model, recorded = load_model(V2 / family), json.loads((V2 / "losses.json").read_text())
    key = None
    if family == "grf":  # version 2 gave its training loss without a key too
        model, key = Model(dataclasses.replace(load_spec(V2 / family), dropout=0.0), model.params), jax.random.key(0)
    total = jax.jit(model.loss)(model.params, model.batch(tiny.STORIES), key).total
    assert float(total) == pytest.approx(recorded[family], abs=1e-4)


def test_a_stopped_run_continues(ceg, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V2, tmp_path / "v2"))
    status, _, log = ceg("train", "--config=settings.py", "--workdir=run")
    assert status == 0 and "Continuing the joint model from step 1" in log
    assert log.count("warning") == log.count("are all in lower case")  # as a barely trained model's endings may be
    first, second = (line["loss"] for line in tiny.read_lines(Path("run/joint/metrics.jsonl")))
    assert second < first
