"""The baselines against PyTorch."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from ceg_jax import UserError
from ceg_jax.baselines.gpt2.family import Gpt2Family
from ceg_jax.baselines.seq2seq.family import Seq2SeqFamily
from ceg_jax.data.stories import read_stories
from ceg_jax.decoding.writer import Devices
from ceg_jax.devices import sharding
from ceg_jax.settings import DecodeOptions
from tests import tiny

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from benchmarks.baseline_twins import Gpt2Twin, PaddedPairs, Seq2SeqTwin  # noqa: E402
from tests.families.gpt2_reference import Pair  # noqa: E402


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Pair(tiny.write_gpt2(tmp_path_factory.mktemp("gpt2") / "gpt2", scale=0.2, layers=2))


def padded_pairs(spec):
    pairs = spec.examples(tiny.STORIES)
    return PaddedPairs.of(
        *([part[n].tolist() for n in range(4)] for part in (pairs.contexts, pairs.endings)), pairs.end
    )


def mean_loss(spec, params):
    return spec.loss(params, spec.packer(spec.examples(tiny.STORIES), 4).batch(np.arange(4)), None)["ending"].mean


def test_gpt2s_logits_are_transformers(pair):
    np.testing.assert_allclose(*pair.logits(tiny.STORIES[1]), atol=1e-4)


@pytest.mark.parametrize("beams", [1, 3])
def test_gpt2s_endings_are_generates(pair, beams):
    ours, theirs = pair.endings(tiny.STORIES, DecodeOptions(beams=beams, max_new_tokens=10))
    assert ours == theirs and len(set(ours)) > 1


def test_under_the_prefix_mask_gpt2s_loss_is_the_twins_and_not_the_causal_one(pair):
    spec = dataclasses.replace(pair.spec, options=Gpt2Family.Options(mask="prefix"))
    twin = Gpt2Twin(vars(spec.sizes)).eval()
    twin.stack.load_state_dict(pair.model.transformer.state_dict())
    expected = twin(padded_pairs(spec)).item()
    assert mean_loss(spec, pair.params) == pytest.approx(expected, abs=1e-5)
    assert mean_loss(pair.spec, pair.params) != pytest.approx(expected, abs=1e-3)


def test_seq2seqs_loss_and_gradients_are_the_twins():
    spec = Seq2SeqFamily.create(Seq2SeqFamily.Options(word_width=8, width=16), tiny.STORIES)
    params = jax.tree.map(lambda array: 4 * array, spec.init(jax.random.key(0)))

    def in_torch(tree):
        tensors = {"embedding.weight": tree["embedding"], "keys.weight": tree["query"]["kernel"]}
        tensors |= {f"{name}.weight": tree[name]["kernel"].T for name in ("combine", "output")}
        tensors["output.bias"] = tree["output"]["bias"]
        for stack, pattern in (("encoder", "encoder.{}_l{n}"), ("decoder", "decoder.{n}.{}")):
            for n, layer in tree[stack].items():
                fed_back, own = np.split(np.asarray(layer["recurrent"]["kernel"]), [-16])
                inputs = np.concatenate([layer["input"]["kernel"], fed_back])
                parts = {"weight_ih": inputs.T, "weight_hh": own.T, "bias_ih": layer["input"]["bias"]}
                tensors |= {pattern.format(name, n=n): value for name, value in parts.items()}
        return {name: torch.tensor(np.array(value)) for name, value in tensors.items()}

    twin = Seq2SeqTwin(len(spec.tokenizer), 8, 16, 2).eval()
    twin.load_state_dict({name: torch.zeros(64) for name in twin.state_dict() if "bias_hh" in name} | in_torch(params))
    (expected := twin(padded_pairs(spec))).backward()
    loss, gradients = jax.jit(jax.value_and_grad(lambda params: mean_loss(spec, params)))(params)
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    for name, gradient in in_torch(gradients).items():
        torch.testing.assert_close(gradient, twin.get_parameter(name).grad, rtol=1e-4, atol=1e-6)


def test_an_untrained_seq2seq_already_favours_common_words():
    stories = read_stories("sample").split("train")
    spec = Seq2SeqFamily.create(Seq2SeqFamily.Options(word_width=8, width=16), stories)
    guess = jax.nn.log_softmax(spec.initial_params(0)["output"]["bias"])
    assert -guess[spec.pairs(stories).contexts.values].mean() < np.log(len(spec.tokenizer)) - 0.5


@pytest.mark.parametrize("name", ["gpt2", "seq2seq"])
def test_the_likelihood_that_cloze_uses_is_the_training_loss(pair, name):
    if name == "gpt2":
        spec, params = dataclasses.replace(pair.spec, options=Gpt2Family.Options()), pair.params
    else:
        spec = Seq2SeqFamily.create(Seq2SeqFamily.Options(word_width=8, width=16), tiny.STORIES)
        params = jax.tree.map(lambda array: 4 * array, spec.init(jax.random.key(0)))
    writer = spec.writer(Devices(params, sharding.local_mesh()), DecodeOptions(), 4)
    scores = writer.likelihoods([(story, [story.ending]) for story in tiny.STORIES])
    nats, tokens = np.sum([(only.nats, only.tokens) for [only] in scores], axis=0)
    assert nats / tokens == pytest.approx(float(mean_loss(spec, params)), abs=1e-5)


def test_a_gpt2_that_computes_otherwise_is_refused(tmp_path):
    folder = tiny.write_gpt2(tmp_path / "gpt2")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"scale_attn_by_inverse_layer_idx": True}))
    with pytest.raises(UserError, match="scale_attn_by_inverse_layer_idx=True"):
        Gpt2Family.create(Gpt2Family.Options(str(folder)), [])
