"""What `ceg score-events` says of its figures."""

import dataclasses

import pytest

from ceg_jax.data.glucose import COLUMNS
from ceg_jax.data.relations import PAPER_RELATIONS
from ceg_jax.families.saved import save_model
from tests import tiny


@pytest.mark.parametrize("format", ["text", "latex", "csv"])
def test_the_figures_are_said_not_to_be_glucoses(ceg, tmp_path, monkeypatch, format):
    spec = dataclasses.replace(tiny.spec(teacher=True), relations=PAPER_RELATIONS, label_relations=PAPER_RELATIONS)
    save_model(tmp_path / "model", spec, tiny.params(spec.config))
    monkeypatch.setattr("ceg_jax.families.ceg.key.answer_key", lambda *_: ["Al is tired"])
    cells = ["Al woke.****Al ate.", "Al ate.", "Al is hungry >Causes> Al ate****Al woke >Causes> Al ate", *[""] * 9]
    (tmp_path / "key.csv").write_text(f"{','.join(COLUMNS)}\n{','.join(cells)}\n")
    result = ceg("score-events", "--model=model", "--key=key.csv", f"--format={format}")
    assert "not comparable with GLUCOSE's" in (result.err if format == "csv" else result.out)
    assert "Read 1 item about 1 story from key.csv" in result.err
