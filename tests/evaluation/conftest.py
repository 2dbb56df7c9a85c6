"""Small outputs and runs, written as `ceg evaluate` and `ceg train` write them."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def ceg(ceg, monkeypatch, tmp_path):
    """Runs a command in an empty folder, and checks its status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        returned, out, err = ceg(*arguments)
        assert returned == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def write_output(ceg):
    """Story i is about owl i, and by default every story has the same gold ending."""

    def write(name, endings, *, targets=None, sample=False, relations=(), first=0, settings=None, seen=None):
        folder = Path(name)
        folder.mkdir(parents=True)
        lines = [
            {
                "story": [f"Owl {number} woke.", "It flew far off"],
                "target": target,
                "ending": ending,
                "relations": relations,
                "events": [f"{name} {number}/{sentence}" for sentence in (1, 2) for name in relations],
            }
            for number, (ending, target) in enumerate(
                zip(endings, targets or ["It came back home"] * len(endings), strict=True), first
            )
        ]
        (folder / "predictions.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        metrics = {"stories": len(lines), "ending_loss": 0.123456, "seen_in_training": seen}
        metrics["settings"] = {"sample": sample} | (settings or {})
        (folder / "metrics.json").write_text(json.dumps(metrics))
        return folder

    return write


@pytest.fixture
def write_run(write_output):
    """With no endings, the run is unfinished."""

    def write(name, endings=None, *, steps=5, record=None, **options):
        folder = Path(name)
        (folder / "joint").mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(record or {"format_version": 1}))
        lines = [{"step": n, "loss": 1 / n, "event_loss": None, "ending_loss": 1 / n} for n in range(1, steps + 1)]
        lines.append({"step": steps, "dev_bleu_1": 20.0})
        (folder / "joint" / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        if endings:
            write_output(folder / "test", endings, **options)
        return folder

    return write
