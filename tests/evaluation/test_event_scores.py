"""What `ceg score-events` says of its figures."""

import dataclasses

import pytest

from ceg_jax.ceg.knowledge import COLUMNS
from ceg_jax.ceg.relations import PAPER_RELATIONS
from ceg_jax.family.saved import save_model
from tests import tiny


@pytest.mark.parametrize("format", ["text", "latex", "csv"])
def test_the_figures_are_said_not_to_be_glucoses(ceg, tmp_path, monkeypatch, format):
    spec = dataclasses.replace(tiny.spec(teacher=True), relations=PAPER_RELATIONS, label_relations=PAPER_RELATIONS)
    save_model(tmp_path / "model", spec, tiny.params(spec.config))
    monkeypatch.setattr("ceg_jax.ceg.writer.answers", lambda *_: [["Al is tired"]])
    cells = ["Al woke.****Al ate.", "Al ate.", "Al is hungry >Causes> Al ate****Al woke >Causes> Al ate", *[""] * 9]
    (tmp_path / "key.csv").write_text(f"{','.join(COLUMNS)}\n{','.join(cells)}\n")
    result = ceg("score-events", "--model=model", "--key=key.csv", f"--format={format}")
    assert "not comparable with GLUCOSE's" in (result.err if format == "csv" else result.out)
    assert "Read 1 item about 1 story from key.csv" in result.err


def test_a_teacher_decodes_as_it_labelled_whatever_its_runs_test_did(ceg, tmp_path, monkeypatch):
    spec = dataclasses.replace(tiny.spec(teacher=True), relations=PAPER_RELATIONS, label_relations=PAPER_RELATIONS)
    own = {"decode.event_beams": 2, "decode.release_positions": True, "decode.max_new_tokens": 12}
    save_model(tmp_path / "model", spec, tiny.params(spec.config), decoding=own)
    monkeypatch.setattr("ceg_jax.ceg.writer.answers", lambda *_: [["Al is tired"]])
    cells = ["Al woke.****Al ate.", "Al ate.", "Al is hungry >Causes> Al ate", *[""] * 9]
    (tmp_path / "key.csv").write_text(f"{','.join(COLUMNS)}\n{','.join(cells)}\n")
    assert "with max_new_tokens=12.\n" in ceg("score-events", "--model=model", "--key=key.csv").err
