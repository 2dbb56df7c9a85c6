"""A run knows all that it reads: a file may be moved under it, but not swapped."""

import json
import shutil
from pathlib import Path

import pytest

from ceg_jax.family.saved import save_model
from ceg_jax.storage.run_folder import RunFolder
from ceg_jax.storage.tensors import read_tensors, write_tensors
from tests import tiny


@pytest.fixture
def launch(ceg, world, tmp_path, monkeypatch):
    """Runs a command as far as its stages, and leaves the folder as if it had trained."""

    def stages(plan, run, stop_after):
        (run.joint / "checkpoints" / "1").mkdir(parents=True, exist_ok=True)

    monkeypatch.setattr("ceg_jax.pipeline.experiment._run_stages", stages)
    monkeypatch.chdir(tmp_path)
    tiny.write_bart(Path("joint"))
    tiny.write_gpt2(Path("gpt2"))
    Path("glove.txt").write_text("bread 1 2\n")

    def run(config, key, name):
        own = {"joint": ["model.memory=none"], "gpt2": [], "seq2seq": ["model.word_width=2", "model.width=4"]}[config]
        keys = [f"data.stories={world.root / 'stories'}", "data.exclude_eval_stories=false", f"{key}={name}", *own]
        return ceg("train", f"--config={config}", "--workdir=run", *(f"--config.{key}" for key in keys))

    return run


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def swap_tokens(folder):
    def swap(stored):
        ids = stored["model"]["vocab"]
        ids["a"], ids["b"] = ids["b"], ids["a"]

    edit(folder / "tokenizer.json", swap)


def drop_a_merge(folder):
    edit(folder / "tokenizer.json", lambda stored: stored["model"]["merges"].pop())


def change_heads(folder):
    edit(folder / "config.json", lambda stored: stored.update(n_head=4, encoder_attention_heads=4))


def change_weights(folder):
    path = folder / "model.safetensors"
    write_tensors(path, {name: 2 * value for name, value in read_tensors(path).items()})


@pytest.mark.parametrize(
    ("config", "key", "change"),
    [
        *(("joint", "model.pretrained", change) for change in (swap_tokens, drop_a_merge, change_heads)),
        *((config, "model.pretrained", change_weights) for config in ("joint", "gpt2")),
        ("seq2seq", "model.word_vectors", lambda path: path.write_text("bread 2 1\n")),
    ],
)
def test_what_a_run_starts_from_may_be_moved_but_not_changed(launch, config, key, change):
    name = "glove.txt" if config == "seq2seq" else config
    assert launch(config, key, name)[0] == 0
    moved = Path(name).rename("moved")
    assert launch(config, key, moved)[0] == 0
    change(moved)
    status, _, log = launch(config, key, moved)
    assert status == 2 and f"the contents of {key} differ" in log


def test_a_saved_model_that_a_run_starts_from_must_keep_its_tokenizer(launch):
    spec = tiny.spec("none")
    save_model(Path("start"), spec, tiny.params(spec.config))
    assert launch("joint", "joint.init", "start")[0] == 0
    swap_tokens(Path("start"))
    assert "the contents of joint.init differ" in launch("joint", "joint.init", "start")[2]


def test_a_finished_run_prints_its_scores_without_the_pretrained_weights(launch):
    assert launch("joint", "model.pretrained", "joint")[0] == 0
    shutil.copytree(Path(__file__).parents[1] / "formats/v1/run/test", RunFolder.at("run").test)
    Path("joint/model.safetensors").unlink()
    status, _, log = launch("joint", "model.pretrained", "joint")
    assert status == 0 and "is finished already" in log


def test_a_run_without_the_fingerprint_is_not_extended_with_another_tokenizer(ceg, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "formats/v1", tmp_path / "v1"))
    swap_tokens(Path("bart"))
    status, _, log = ceg("train", "--extend=run", "--workdir=longer", "--config.joint.epochs=5")
    assert status == 2 and "another tokenizer" in log
