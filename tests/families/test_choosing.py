"""Choosing a family, and its keys."""

import csv
import shlex
import sys
import zlib

import pytest

from ceg_jax import UserError, load_model
from ceg_jax.pipeline.config import load_settings
from tests.pages import blocks


def test_the_baselines_configs_are_their_recipes():
    gpt2, seq2seq = (load_settings(name, {}) for name in ("gpt2", "seq2seq"))
    assert (gpt2.seed, gpt2.joint.learning_rate, gpt2.joint.batch_size, gpt2.joint.epochs) == (42, 1e-5, 16, 3)
    assert (gpt2.joint.clip_norm, gpt2.joint.select_by, gpt2.decode.beams, gpt2.options.mask) == (
        1,
        "bleu_4",
        3,
        "prefix",
    )
    assert (seq2seq.joint.learning_rate, seq2seq.joint.batch_size, seq2seq.joint.clip_norm) == (1e-3, 128, 5)
    assert {load_settings(name, {}).joint.select_by for name in ("seq2seq", "iega", "tcvae", "tcvae:code")} == {"loss"}
    assert not gpt2.unread and not seq2seq.unread


def test_a_family_has_its_own_keys_and_defaults_and_names_those_of_cegs_that_it_does_not_read():
    assert load_settings("joint", {"model.family": "gpt2"}).options.pretrained == "openai-community/gpt2"
    assert load_settings("ablation:bart", {"model.family": "gpt2", "teacher.epochs": 2}).unread == (
        "model.memory",
        "teacher.epochs",
    )
    with pytest.raises(UserError, match=r"no config key model\.width"):
        load_settings("gpt2", {"model.width": 3})
    with pytest.raises(UserError, match=r"model\.width is '0'"):
        load_settings("seq2seq", {"model.width": 0})


def test_the_pages_commands_find_the_family_in_the_working_folder(ceg, tmp_path, monkeypatch):
    source = blocks("own-family.md", "python")[0]
    assert source.count("\n") < 100
    (tmp_path / "beside.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    train, generate = (
        shlex.split(line.replace("mine:", "beside:"))[1:] for line in blocks("own-family.md", "sh")[0].splitlines()
    )
    assert ceg(*train)[0] == 0
    assert "Ending: " in ceg(*generate)[1]
    for command, message in (
        (["export", "--model=runs/bag/model", "--output=out"], "needs one of CEG"),
        ([*generate, "--explain"], "nothing to explain"),
        (["train", "--config=seq2seq", "--config.joint.init=runs/bag/model"], "joint.init is a model of beside:Bag"),
        ([*train, "--workdir=b", "--config.joint.init=runs/bag/model", "--config.model.width=8"], "has other sizes"),
    ):
        status, _, log = ceg(*command)
        assert status == 2 and message in log


MISTAKES = {
    "class Options: width = 8": "must be a dataclass",
    "Options = make_dataclass('Options', [('width', int)])": "model.width has no default",
    "Options = make_dataclass('Options', [('dropout', float, 0.3)])": "every family has model.dropout",
    "def init(self, key): return Bag.init(self, key) | {'layers': [1.0, 2.0]}": "nested dicts",
    "def loss(self, *inputs): return Bag.loss(self, *inputs)['ending']": "a dict of terms",
    "def loss(self, *inputs): return {'ending': 1.0}": "a dict of terms",
    "step = ceg_jax.SimpleFamily.step; loss = lambda *_: {}": "needs the methods start and step",
}


def train_variant(ceg, tmp_path, monkeypatch, body):
    module = f"variant{zlib.crc32(body.encode())}"
    (tmp_path / f"{module}.py").write_text(
        f"import ceg_jax\nfrom dataclasses import make_dataclass\nfrom mine import Bag\nclass Own(Bag):\n    {body}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return ceg("train", "--config=gpt2", f"--workdir={tmp_path / 'run'}", f"--config.model.family={module}:Own")


@pytest.mark.parametrize("body", MISTAKES)
def test_a_mistake_in_a_family_is_named_before_training(ceg, own_family, tmp_path, monkeypatch, body):
    status, _, log = train_variant(ceg, tmp_path, monkeypatch, body)
    assert status == 2 and MISTAKES[body] in log and not (tmp_path / "run").exists()


@pytest.mark.long
def test_a_scalar_weight_is_saved_as_one(ceg, own_family, tmp_path, monkeypatch):
    body = "def init(self, key): return Bag.init(self, key) | {'temperature': 1.0}"
    assert train_variant(ceg, tmp_path, monkeypatch, body)[0] == 0
    assert load_model(tmp_path / "run" / "model").params["temperature"].shape == ()


@pytest.mark.long
def test_a_baseline_sweeps_over_its_variants_and_seeds(ceg, world, gpt2, tmp_path):
    flags = [f"--config.model.pretrained={gpt2}", f"--config.data.stories={world.root / 'stories'}"]
    flags += ["--config.data.exclude_eval_stories=false"]  # the tiny splits are the same stories
    status, table, _ = ceg("sweep", "--config=gpt2", f"--workdir={tmp_path}", "--format=csv", *flags)
    assert status == 0 and [row["Variant"] for row in csv.DictReader(table.splitlines())] == ["gpt2", "causal"]
