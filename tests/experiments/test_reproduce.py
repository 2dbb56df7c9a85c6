"""`ceg reproduce`."""

import contextlib
import csv
import io
import shutil

import pytest

from ceg_jax import UserError
from ceg_jax.cli import launching, main
from ceg_jax.experiments.paper_tables import write_results
from ceg_jax.experiments.reproduction import PAPER, plan_reproduction, requests_for_glove
from ceg_jax.hardware import machine
from ceg_jax.hardware.roofline import Rates
from tests import tiny


def test_twelve_systems_share_one_teacher_and_each_gets_the_keys_that_it_reads(tmp_path):
    overrides = {"data.graph": "sample", "joint.epochs": "2", "gpt2.joint.epochs": "1", "model.width": "64"}
    labelling, *works = plan_reproduction(list(PAPER["systems"]), 2, overrides, tmp_path)
    assert labelling.launches[0].variant is None and len(works) == 12
    given = {work.planned.variant: work.planned.overrides for work in works}
    assert given["ceg"] == {"joint.epochs": "2"} and given["gpt2"] == {"joint.epochs": "1"}
    assert given["iega"] == {"data.graph": "sample", "joint.epochs": "2", "model.width": "64"}
    assert [launch.workdir for launch in works[0].launches] == [tmp_path / "ceg" / f"seed-{n}" for n in (44, 45)]


@pytest.mark.parametrize(
    ("systems", "overrides", "message"),
    [
        (["bert"], {}, "no system 'bert'"),
        (["grf"], {"model.hopz": "1"}, "Did you mean model.hops"),
        (["grf"], {"gtp2.joint.epochs": "1"}, "no config key gtp2"),
        (["grf"], {"model.family": "gpt2"}, "its own model.family"),
    ],
)
def test_a_mistake_is_refused(tmp_path, systems, overrides, message):
    with pytest.raises(UserError, match=message):
        plan_reproduction(systems, 1, overrides, tmp_path)


def finish(work, **changes):
    for seed, launch in enumerate(work.launches):
        settings = {"seed": seed, "decode.beams": 1, "decode.samples": 0} | changes
        files = {
            "config.json": {"format_version": 3, "settings": settings},
            "joint/metrics.jsonl": {"step": 1, "loss": 1, "stories": 4, "seconds": 1},
            "test/predictions.jsonl": {"story": ["Al ran."], "target": "He won.", "ending": "He fell."},
            "test/metrics.json": {},
        }
        for name, content in files.items():
            tiny.write_lines(launch.workdir / name, [content])


def test_glove_is_asked_for_where_the_published_recipe_has_it_until_training_begins(tmp_path):
    def asked(overrides):
        works = plan_reproduction(["seq2seq", "iega", "tcvae", "gpt2"], 1, overrides, tmp_path)
        return [request.split()[-1] for request in requests_for_glove(works)]

    flags = [
        "--config.seq2seq.model.word_vectors=PATH/glove.6B.200d.txt",
        "--config.iega.model.word_vectors=PATH/glove.6B.200d.txt",
        "--config.tcvae.model.word_vectors=PATH/glove.6B.300d.txt",
    ]
    assert asked({}) == flags
    assert asked(dict(flag.removeprefix("--config.").split("=") for flag in flags)) == []
    assert asked({"model.follows": "code"}) == flags[:2]
    tiny.write_lines(tmp_path / "iega/seed-44/joint/checkpoints/1/state", [{}])
    assert asked({}) == flags[::2]


def test_a_row_is_marked_if_its_run_had_no_glove(tmp_path):
    works = plan_reproduction(["gpt2", "seq2seq", "iega"], 1, {}, tmp_path)
    for work, vectors in zip(works, ["", "", "glove.txt"], strict=True):
        finish(work, **{"model.word_vectors": vectors})
    shown = write_results(works, tmp_path)
    for text in (shown, *(file.read_text() for file in (*tmp_path.glob("tables/main.*"), tmp_path / "report.html"))):
        assert "no GloVe" in text
    rows = csv.DictReader((tmp_path / "tables/main.csv").read_text().splitlines())
    assert [row["system"] for row in rows if "no GloVe" in row["note"]] == ["Seq2Seq"]


def test_the_tables_say_that_a_few_stories_do_not_compare_and_take_no_copy_for_a_seed(tmp_path):
    works = plan_reproduction(["seq2seq"], 2, {}, tmp_path)
    finish(works[0])
    shown = write_results(works, tmp_path)
    for text in (shown, *(file.read_text() for file in (*tmp_path.glob("tables/main.*"), tmp_path / "report.html"))):
        assert "1 story, not the paper" in text and "not comparable: a test set of 4,081 stories" in text
    shutil.copy(*(launch.workdir / "config.json" for launch in works[0].launches))
    with pytest.raises(UserError, match="same seed"):
        write_results(works, tmp_path)


@pytest.mark.long
def test_it_says_the_cost_trains_every_family_continues_and_writes_the_tables(ceg, world, tmp_path, monkeypatch):
    calls = []

    def call(arguments):
        calls.append(arguments[0])
        with contextlib.redirect_stdout(io.StringIO()):
            return main(arguments), False

    monkeypatch.setattr(launching, "call", call)  # in this process, which shares what it compiles
    monkeypatch.setattr(machine, "_measured_rates", lambda compute: Rates(1e11, 1e10, 1e9))
    gpt2, root = tiny.write_gpt2(tmp_path / "gpt2"), tmp_path / "paper"
    changes = {"gpt2.model.pretrained": gpt2, "grf.model.pretrained": gpt2, "data.graph": world.root / "graph.txt"}
    changes |= {"model.width": 16, "model.word_width": 8, "model.layers": 1, "joint.batch_size": 4}
    settings = world.settings(changes | {"joint.epochs": 2, "teacher.epochs": 1, "decode.beams": 1})
    command = ["reproduce", f"--workdir={root}", *settings]

    def table(name):
        return {row.get("system") or row["System"]: row for row in csv.DictReader((root / "tables" / name).open())}

    status, output, log = ceg(*command, "--systems=ceg,seq2seq,iega,tcvae,gpt2,grf,no_joint")
    assert status == 0, log
    assert log.index("T-CVAE's published recipe starts from GloVe") < log.index("Run 1 of")
    assert calls == ["plan"] * 8 + ["train"] * 8 and output.index("In all, at least") < output.index("BLEU-1")
    assert list(table("main.csv"))[:6] == ["CEG", "Seq2Seq", "IE+GA", "T-CVAE", "GPT-2", "GRF"]
    assert list(table("joint.csv")) == ["CEG", "CEG without joint training"]
    assert {row["Stories read"] for row in table("training.csv").values()} == {"8"}
    assert (
        "4 stories, not the paper's test set" in (root / "tables/main.md").read_text()
        and "T-CVAE" in (root / "report.html").read_text()
    )
    assert r"\input{joint}" in (root / "tables/all.tex").read_text()

    shutil.rmtree(root / "seq2seq/seed-44/test")
    calls.clear()
    status, _, log = ceg(*command, "--systems=seq2seq", "--seeds=2")
    assert status == 0 and calls == ["train"] * 2 and log.count("Training the joint model") == 1
    assert table("main.csv")["Seq2Seq"]["seeds"] == "2" and not (root / "tables/joint.csv").exists()
    assert ceg(*command, "--systems=seq2seq")[0] == 0 and table("main.csv")["Seq2Seq"]["seeds"] == "1"
