"""Every family, on the tiny stories. `mine:Calm` is the one of docs/own-family.md."""

import os

import pytest

from ceg_jax.cli import main
from tests import tiny
from tests.pages import blocks


@pytest.fixture(scope="session")
def own_family(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "mine.py").write_text("\n\n".join(blocks("own-family.md", "python")))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield folder


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.write_gpt2(tmp_path_factory.mktemp("gpt2") / "gpt2")


@pytest.fixture(scope="module", params=["ceg", "gpt2", "seq2seq", "grf", "iega", "tcvae", "mine:Calm"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def settings(family, world, gpt2, own_family):
    """Returns the flags of a run, with any changes."""
    labelled = {"data.stories": world.root / "labelled", "model.relations": world.root / "relations.jsonl"}
    small = {"model.width": 32, "model.word_width": 16}
    config, own = {
        "ceg": ("joint", labelled | {"model.pretrained": world.root / "bart"}),
        "gpt2": ("gpt2", {"model.pretrained": gpt2}),
        "seq2seq": ("seq2seq", small | {"joint.learning_rate": 0.02}),
        "grf": (
            "grf",
            {"model.pretrained": gpt2, "data.graph": world.root / "graph.txt", "joint.learning_rate": 0.005},
        ),
        "iega": ("iega", small | {"data.graph": world.root / "graph.txt", "joint.learning_rate": 0.1}),
        "tcvae": ("tcvae", small | {"model.layers": 1, "model.heads": 2, "model.latent": 4, "model.kl_steps": 1}),
        "mine:Calm": ("seq2seq", {"model.family": family, "model.width": 32}),
    }[family]
    common = {
        "data.stories": world.root / "stories",
        "data.exclude_eval_stories": False,
        "model.dropout": 0.02,
        "joint.epochs": 200,
        "joint.batch_size": 4,
        "joint.learning_rate": 0.01,
        "joint.evals_per_epoch": 0,
        "decode.max_new_tokens": 12,
    }

    def flags(changes=None):
        return [f"--config={config}", *(f"--config.{k}={v}" for k, v in (common | own | (changes or {})).items())]

    return flags


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    """It knows the stories by heart. Tests must not change it."""
    folder = tmp_path_factory.mktemp("run")
    assert main(["train", f"--workdir={folder}", *settings()]) == 0
    return folder
