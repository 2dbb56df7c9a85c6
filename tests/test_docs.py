"""The docs' examples run, and the docs name every key and command."""

import re
import shlex

import pytest

from ceg_jax.cli import COMMANDS
from ceg_jax.family.registry import SHIPPED_FAMILIES
from ceg_jax.pipeline.config import load_settings, parse_overrides
from tests import tiny
from tests.pages import blocks
from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_api_examples_run(world, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_config = {}
    for key, value in parse_overrides(world.settings()).items():
        tiny_config.setdefault(key.split(".")[0], {})[key.split(".")[1]] = value
    (tmp_path / "quickstart").write_text(f"def get_config(): return {tiny_config}")  # it hides the shipped one
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "quickstart").symlink_to(trained)
    names = {}
    exec("\n".join(blocks("api.md", "python")), names)
    assert names["run"].metrics["bleu_1"] == 100
    assert names["prediction"].ending == "She opened a window."
    assert names["scores"]["bleu_1"] == 100
    assert names["loss"] > 0 and (tmp_path / "runs" / "tuned" / "model.json").exists()


@pytest.mark.long
def test_the_notebook_trains_edits_an_event_and_compares(world, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", as_version=4)
    cells = {cell.id: cell for cell in notebook.cells}
    by_heart = {"teacher.max_steps": 0, "data.max_events_per_story": 0, "joint.batch_size": 4}
    cells["settings"].source += f"\nOVERRIDES |= {parse_overrides(world.settings(by_heart))}"
    cells["install"].source = ""
    nbclient.execute(notebook, cwd=tmp_path)

    def shown(name):
        return "".join(output.get("text", "") for output in cells[name].outputs)

    assert re.search(r"joint: (\d+)/\1 steps", shown("train")) and "BLEU-1 is 100.0 on 4 test" in shown("train")
    assert "From 'air': She opened a window." in shown("edit") and re.search(r"'Ann buys a cake': \w", shown("edit"))
    table = cells["compare"].outputs[-1].data["text/markdown"]
    assert re.search(r"\| BART .*\n\| CEG .*100\.0", table) and shown("compare").count("Training the joint") == 1


def test_the_example_variants_are_swept(ceg, tmp_path):
    (tmp_path / "mine.py").write_text(blocks("experiments.md", "python")[0])
    assert len(ceg("sweep", f"--config={tmp_path / 'mine.py'}", "--dry_run")[1].splitlines()) == 3
    assert load_settings(f"{tmp_path / 'mine.py'}:choosy", {}).options.keep_events == 8


def test_the_example_config_loads(tmp_path):
    (tmp_path / "mine.py").write_text(blocks("configuration.md", "python")[0])
    assert load_settings(str(tmp_path / "mine.py"), {}) == load_settings("joint", {"joint.epochs": 2})


@pytest.mark.long
def test_the_how_to_trains_with_three_relations_of_ones_own(ceg, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_bart(tmp_path / "bart", max_position_embeddings=512)
    for name, language in (("relations.csv", "csv"), ("knowledge.jsonl", "jsonl")):
        (tmp_path / name).write_text(blocks("own-relations.md", language)[0])
    train, generate = (shlex.split(command)[1:] for command in blocks("own-relations.md", "sh"))
    fewer = [f"--config.data.max_{split}_stories=2" for split in ("train", "dev", "test")]
    assert ceg(*train, "--config.model.pretrained=bart", *fewer)[0] == 0
    assert len(tiny.read_lines(tmp_path / "runs/own/labelled/train.txt")[0]["origin_sentence"]) == 4 * 3
    assert (
        "model-written"
        in ceg("evaluate", "--predictions=runs/own/test/predictions.jsonl", "--data=runs/own/labelled")[1]
    )
    status, output, _ = ceg(*generate)
    assert status == 0
    assert re.findall(r"^ +([12])  (\w+)", output, re.MULTILINE) == [
        (n, r) for n in "12" for r in ("goal", "obstacle", "next")
    ]


def test_every_key_and_command_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    for key in {key for name in SHIPPED_FAMILIES for key in load_settings("joint", {"model.family": name}).flat()}:
        name = key.rpartition(".")[2]
        assert any(spelling in text for spelling in (f"`{key}`", f"| `{name}`", f"`--{name}`")), key
    assert all(f"ceg {command}" in text for command in COMMANDS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
