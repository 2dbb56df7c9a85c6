"""`ceg_jax.train` is `ceg train`."""

import json
import logging
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ceg_jax
from ceg_jax import UserError
from ceg_jax.pipeline.config import SHIPPED, parse_overrides
from ceg_jax.training.loop import Trainer
from tests.tiny import STORIES, read_lines


@pytest.fixture
def short(world):
    return parse_overrides(world.train_joint("unused")[3:])


@pytest.fixture
def unset_log(monkeypatch):
    """The package's logger as a new process has it, before any command has set it up."""
    logger = logging.getLogger("ceg_jax")
    level = logger.level
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    logger.setLevel(logging.NOTSET)
    yield logger
    logger.setLevel(level)


def test_it_takes_the_commands_run_for_its_own_and_returns_its_results(world, trained):
    run = ceg_jax.train(
        SHIPPED / "joint.py", parse_overrides(world.settings()) | {"joint.epochs": 100}, workdir=trained
    )
    assert run.workdir == trained and run.metrics["bleu_4"] == pytest.approx(100)
    assert [line["ending"] for line in read_lines(run.predictions)] == [story.ending for story in STORIES]
    assert [relation.name for relation in ceg_jax.load_model(run.model).relations] == ["wants", "feels", "needs"]


@pytest.mark.long
def test_an_interrupted_call_continues_in_a_thread_to_the_commands_weights(ceg, world, short, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ceg(*world.train_joint("unbroken"))[0] == 0
    record, handler = Trainer._record, signal.getsignal(signal.SIGINT)

    def interrupted(self, launched):
        if launched.step == 3:
            signal.raise_signal(signal.SIGINT)
        record(self, launched)

    monkeypatch.setattr(Trainer, "_record", interrupted)  # a second step 3 would be interrupted again
    with pytest.raises(KeyboardInterrupt, match="saved in runs/joint"):
        ceg_jax.train("joint", short)
    assert signal.getsignal(signal.SIGINT) is handler and Path("runs/joint/joint/checkpoints/3").is_dir()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(ceg_jax.train, "joint", short).result()
    assert (run.model / "weights.safetensors").read_bytes() == Path("unbroken/model/weights.safetensors").read_bytes()
    assert run.metrics == json.loads(Path("unbroken/test/metrics.json").read_text())


def test_each_call_shows_its_log_once_unless_the_caller_has_set_a_level(world, trained, unset_log, capsys):
    overrides = parse_overrides(world.settings())
    for _ in range(2):
        ceg_jax.train("joint", overrides, workdir=trained)
        assert capsys.readouterr().err.count("is finished already") == 1
        assert (unset_log.handlers, unset_log.level, unset_log.propagate) == ([], logging.NOTSET, True)
    unset_log.setLevel(logging.WARNING)
    ceg_jax.train("joint", overrides, workdir=trained)
    assert "is finished already" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (["jiont"], {}, "The shipped configs are"),
        ([{"seed": 1}], {}, "a name or a path, not dict"),
        (["joint", "runs/mine"], {}, "flat dict"),
        (["joint", {"joint": {"epochs": 2}}], {}, "flat dict"),
        (["joint", {"joint.epoch": 2}], {}, "Did you mean joint.epochs"),
        (["joint"], {"seed": 1}, "It takes config, overrides, workdir"),
        (["joint"], {"workdir": ""}, "workdir is empty"),
        (["joint"], {"workdir": 3}, "not int"),
    ],
)
def test_a_wrong_call_is_named_and_writes_nothing(arguments, keywords, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        ceg_jax.train(*arguments, **keywords)
    assert not list(tmp_path.iterdir())


def test_one_host_of_several_is_sent_to_the_command(monkeypatch):
    monkeypatch.setattr("jax.process_count", lambda: 2)
    with pytest.raises(UserError, match="ceg train --distributed"):
        ceg_jax.train("joint")
