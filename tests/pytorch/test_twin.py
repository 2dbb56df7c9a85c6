import functools

import jax
import pytest

from ceg_jax.ceg import model as network
from ceg_jax.ceg.pytorch import parity
from ceg_jax.ceg.pytorch.parity import ask_twin
from ceg_jax.family.saved import save_model
from ceg_jax.nn import bart, layers
from tests import tiny

pytest.importorskip("transformers")

STORIES = tiny.STORIES[:2]  # the twin needs as many events in each
FAULTS = {
    "approximate GELU": (layers, "gelu", jax.nn.gelu),
    "LayerNorm epsilon of 1e-6": (layers, "EPSILON", 1e-6),
    "position offset of 1": (bart, "POSITION_OFFSET", 1),
    "stopped gradient between the decoders": (
        network.CEG,
        "memory",
        lambda self, context, events, train: bart.concatenate(context, self.encoder(jax.lax.stop_gradient(events))),
    ),
}


def weights(spec):
    """Embeddings as small as BART's, so that the LayerNorm's epsilon counts."""
    params = tiny.params(spec.config, scale=0.2)  # with larger weights, training magnifies rounding a hundredfold
    return jax.tree.map_with_path(lambda path, x: x / 10 if path[-1].key in ("embedding", "positions") else x, params)


@functools.cache
def twin(memory):
    sizes = {"decoder_layers": 2 if memory == "none" else 1, "scale_embedding": memory == "text"}
    spec = tiny.spec(memory, release_tokens=memory == "text", **sizes)
    return spec, ask_twin(spec, weights(spec), STORIES, device="cpu", steps=50, learning_rate=1e-3)


def misses(memory, steps):
    spec, theirs = twin(memory)
    ours = parity.compute(spec, weights(spec), STORIES, steps, 1e-3)
    theirs = parity.Computed(theirs.losses, theirs.logits, theirs.gradients, theirs.step_losses[:steps])
    return [check for check in parity.against_twin(ours, theirs, spec.config) if not check.passed]


@pytest.mark.parametrize("memory", ["states", "text", "none"])
def test_logits_gradients_and_fifty_steps_agree_with_the_twin(memory):
    assert misses(memory, steps=50) == []
    step_losses = twin(memory)[1].step_losses
    assert step_losses[-1] < step_losses[0] - 1


@pytest.mark.parametrize("fault", FAULTS)
def test_the_checks_catch_a_fault(fault, monkeypatch, traced_anew):
    monkeypatch.setattr(*FAULTS[fault])
    found = misses("states", steps=0)
    print(fault, *found, sep="\n")
    assert found


def test_the_command_passes_a_saved_teacher(ceg, tmp_path):
    spec = tiny.spec(teacher=True, max_position_embeddings=256)
    save_model(tmp_path / "teacher", spec, weights(spec))
    status, table, _ = ceg("parity", f"--model={tmp_path / 'teacher'}", "--only=twin")
    assert status == 0
    assert table.split("\n")[0].split() == ["model", "quantity", "ours", "theirs", "difference", "tolerance", "result"]
    assert table.count(" ok") == 3


def test_the_command_exits_1_on_a_miss_and_checks_the_release_without_torch(ceg, tmp_path, monkeypatch):
    tiny.write_bart(tmp_path / "not-bart-base", max_position_embeddings=512)
    monkeypatch.setattr("ceg_jax.ceg.pytorch.find_spec", lambda _: None)
    monkeypatch.setattr("ceg_jax.cli.parity.MEMORIES", ["none"])
    status, table, log = ceg("parity", f"--pretrained={tmp_path / 'not-bart-base'}")
    assert status == 1
    assert "3.830080" in table and "MISS" in table
    assert "The twin was not checked" in log
