"""GPT-2, a large BART and BERTScore, on their real weights."""

import json

import jax
import numpy as np
import pytest

from ceg_jax.ceg.model import CEG
from ceg_jax.ceg.pretrained import Pretrained
from ceg_jax.ceg.pytorch import parity
from ceg_jax.data.stories import read_stories
from ceg_jax.settings import DecodeOptions
from tests import tiny

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from tests.families.gpt2_reference import Pair  # noqa: E402

pytestmark = pytest.mark.slow

STORIES = read_stories("sample").split("test")[:4]


@pytest.fixture(scope="module")
def pair():
    return Pair("openai-community/gpt2")


def test_gpt2s_logits_are_transformers(pair):
    """They pass 100, where transformers' own float32 is 2e-4 from its float64. So the tolerance is relative."""
    ours, theirs = pair.logits(STORIES[0])
    print(np.abs(ours - theirs).max(), np.abs(theirs).max())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max())


@pytest.mark.parametrize("beams", [1, 3])
def test_gpt2s_endings_are_generates(pair, beams):
    ours, theirs = pair.endings(STORIES, DecodeOptions(beams=beams, max_new_tokens=16))
    print(ours)
    assert ours == theirs


def test_a_large_barts_logits_are_transformers():
    pretrained = Pretrained.open("facebook/bart-large-cnn")
    spec = parity.untrained(pretrained, "none")
    batch, params = tiny.batch(spec, STORIES[:1]), pretrained.params(spec.config)
    ours = jax.jit(lambda params: CEG(spec.config).apply({"params": params}, batch, method="logits")[1])(params)
    context, ending = (torch.tensor(t.ids[t.layout.stories == 0])[None].long() for t in (batch.context, batch.ending))
    bart = transformers.BartForConditionalGeneration.from_pretrained("facebook/bart-large-cnn").eval()
    theirs = bart(context, decoder_input_ids=ending).logits[0].detach().numpy()
    np.testing.assert_allclose(ours[0, : len(theirs)], theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


def test_bertscore_on_grfs_published_endings_is_its_authors_packages(ceg, shared, tmp_path):
    """The figure is bert_score.score's under transformers 4.57, whose tokenizer still heeds the package."""
    data = shared / "data/rocstories"
    flags = ["--limit=100", "--metrics=bertscore", "--bertscore_model=FacebookAI/roberta-base", f"--output={tmp_path}"]
    assert ceg("evaluate", f"--predictions={data / 'grf_test_endings.txt'}", f"--data={data / 'test'}", *flags)[0] == 0
    assert json.loads((tmp_path / "metrics.json").read_text())["bertscore"] == pytest.approx(88.21204, abs=1e-4)
    table = ceg("compare", tmp_path, "--copy", *flags[:3])[1]
    assert "88.21 ±" in table and "roberta-base_L10" in table
