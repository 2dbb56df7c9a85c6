"""The tables compile, and the page says what was meant. Without pdflatex and pdftotext, these fail and do not skip."""

import shlex
import subprocess
from pathlib import Path

import pytest

from ceg_jax.experiments.paper_tables import write_results
from ceg_jax.experiments.reproduction import plan_reproduction
from tests import tiny
from tests.evaluation.test_outside import RIGHT, WRONG, write_scored
from tests.pages import blocks

pytestmark = pytest.mark.slow

COMPARE, PDFLATEX = map(shlex.split, blocks("comparing.md", "sh")[1].splitlines())


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compiled(command, name):
    """Returns the text of the PDF, once nothing has run into its margins."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout
    return " ".join(subprocess.check_output(["pdftotext", "-layout", f"{name}.pdf", "-"], text=True).split())


def page(ceg, *arguments):
    status, table, log = ceg(*arguments)
    assert status == 0, log
    Path("table.tex").write_text(table, encoding="utf-8")
    return compiled(PDFLATEX, "page")


def test_the_commands_in_the_docs_give_a_page(ceg):
    write_scored("runs/joint", [2] * 40)
    write_scored("mine", [4] * 40, ending=WRONG)
    text = page(ceg, *COMPARE[1:-2])
    for part in ("Table 1: Scores on 40 stories", "BLEU-1 BLEU-2 Dist-2 judge", "CEG 100.00", "4.000"):
        assert part in text


def test_a_wide_table_fits_and_names_stay_text(ceg):
    name = r"[x] \input{gone} 5% & $#^~_<é>"
    write_scored("a", [-1] * 3, name)
    write_scored("b/seed-1", [2] * 3, name, ending=WRONG)
    write_scored("b/seed-2", [3] * 3, name, ending=WRONG.lower())
    flags = ["--copy", "--fixed", "--published", f"--metrics=all,lowercase_bleu_1,{name}", "--format=latex"]
    assert page(ceg, "compare", f"{name}=a", "*b=b", *flags).count(r"[x] \input{gone} 5% & $#") >= 3


def test_the_tables_of_a_reproduction_compile(tmp_path, monkeypatch):
    works = plan_reproduction(["seq2seq", "gpt2"], 1, {}, tmp_path)
    for launch in (launch for work in works for launch in work.launches):
        files = {
            "config.json": {"format_version": 3, "settings": {"decode.beams": 1, "decode.samples": 0}},
            "test/predictions.jsonl": {"story": ["Al ran."], "target": RIGHT, "ending": WRONG},
            "test/metrics.json": {},
        }
        for name, content in files.items():
            tiny.write_lines(launch.workdir / name, [content])
    write_results(works, tmp_path)
    monkeypatch.chdir("tables")
    assert "Table 1: Scores on 1 story" in compiled(["pdflatex", "all.tex"], "all")
