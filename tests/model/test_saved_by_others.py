"""Pretrained folders as other people save them. transformers says what each means."""

import json

import jax
import numpy as np
import pytest
import tokenizers

from ceg_jax import UserError
from ceg_jax.baselines.gpt2.family import Gpt2Family
from ceg_jax.ceg.pretrained import Pretrained
from ceg_jax.ceg.pytorch.convert import export_bart
from ceg_jax.storage.tensors import read_tensors, write_tensors
from tests import tiny

PLAIN = tiny.spec("none")
WTE = "transformer.wte.weight"


@pytest.fixture
def bart(tmp_path):
    tiny.write_bart(tmp_path / "bart")
    return tmp_path / "bart"


@pytest.fixture
def gpt2(tmp_path):
    return tiny.write_gpt2(tmp_path / "gpt2")


def bart_params(folder):
    return Pretrained.open(str(folder)).params(PLAIN.config)


def gpt2_spec(folder):
    return Gpt2Family.create(Gpt2Family.Options(str(folder)), [])


def gpt2_params(folder):
    return gpt2_spec(folder).initial_params(44)


def rewrite(folder, change):
    write_tensors(folder / "model.safetensors", change(read_tensors(folder / "model.safetensors")))


def declare(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def assert_same(one, other):
    jax.tree.map(np.testing.assert_array_equal, one, other)


def test_only_the_weights_that_transformers_would_read_are_read(bart):
    expected, tensors = bart_params(bart), read_tensors(bart / "model.safetensors")
    write_tensors(bart / "model_1.safetensors", {name: 2 * value for name, value in tensors.items()})
    assert_same(bart_params(bart), expected)
    declare(bart / "config.json", transformers_weights="model_1.safetensors")
    assert_same(bart_params(bart), jax.tree.map(lambda array: 2 * array, expected))


@pytest.mark.parametrize("said_to_be_tied", [False, True])
def test_an_exported_model_comes_back_with_its_trained_head(tmp_path, said_to_be_tied):
    export_bart(PLAIN, tiny.params(PLAIN.config), tmp_path / "bart")
    declare(tmp_path / "bart" / "config.json", tie_word_embeddings=said_to_be_tied)
    assert_same(bart_params(tmp_path / "bart"), tiny.params(PLAIN.config))


def test_weights_in_bfloat16_are_read(bart):
    expected = jax.tree.map(lambda array: array.astype(jax.numpy.bfloat16).astype(np.float32), bart_params(bart))
    rewrite(bart, lambda tensors: {name: value.astype(jax.numpy.bfloat16) for name, value in tensors.items()})
    assert_same(bart_params(bart), expected)


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"final_logits_bias": np.ones((1, 512))}, {}, "final_logits_bias is not zero"),
        ({"model.decoder.embed_tokens.weight": np.ones((512, 32))}, {}, "different embeddings"),
        ({}, {"tie_word_embeddings": False}, r"lacks the tensor lm_head\.weight"),
        ({}, {"quantization_config": {"load_in_8bit": True}}, "is quantised"),
    ],
)
def test_a_bart_that_ceg_cannot_hold_is_refused(bart, tensors, config, message):
    rewrite(bart, lambda stored: stored | tensors)
    declare(bart / "config.json", **config)
    with pytest.raises(UserError, match=message):
        bart_params(bart)


@pytest.mark.parametrize("kind", [tokenizers.SentencePieceBPETokenizer, tokenizers.CharBPETokenizer])
@pytest.mark.parametrize("older", [False, True])
def test_a_tokenizer_that_is_not_byte_level_is_refused(bart, kind, older):
    backend = kind()
    backend.train_from_iterator(["She dried it."], show_progress=False, special_tokens=["<s>", "<pad>", "</s>"])
    backend.save(str(bart / "tokenizer.json"))
    if older:
        backend.save_model(str(bart))
        (bart / "tokenizer.json").unlink()
    with pytest.raises(UserError, match="is not byte-level"):
        Pretrained.open(str(bart))


@pytest.mark.parametrize("kind", ["BartTokenizer", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("declared", [{}, {"add_prefix_space": False}, {"add_prefix_space": True}])
def test_a_text_gets_a_leading_space_where_transformers_gives_it_one(bart, tmp_path, kind, in_file, declared):
    transformers, text = pytest.importorskip("transformers"), "Ann baked bread."
    splitting = {"type": "ByteLevel", "add_prefix_space": in_file, "trim_offsets": True}
    declare(bart / "tokenizer.json", pre_tokenizer=splitting)
    declare(bart / "tokenizer_config.json", tokenizer_class=kind, **declared)
    expected = transformers.AutoTokenizer.from_pretrained(bart).encode(text, add_special_tokens=False)
    ours = Pretrained.open(str(bart)).tokenizer
    assert ours.encode_flat([text])[0].tolist() == expected and ours.decode([expected]) == [text]
    ours.save(tmp_path)
    assert ours.load(tmp_path, as_trained=True).encode([text]) == [expected]


def test_only_a_model_with_the_releases_tokens_loses_the_spaces_around_a_quote():
    text = "He wrote 'sorry' on a card."
    for release_tokens, expected in ((False, text), (True, "He wrote'sorry' on a card.")):
        tokenizer = tiny.tokenizer(release_tokens)
        assert tokenizer.decode(tokenizer.encode([text])) == [expected]


def test_gpt2s_tied_matrix_may_be_stored_as_its_head_but_may_not_differ_from_it(gpt2):
    expected = gpt2_params(gpt2)
    rewrite(gpt2, lambda tensors: {name.replace(WTE, "lm_head.weight"): value for name, value in tensors.items()})
    assert_same(gpt2_params(gpt2), expected)
    rewrite(gpt2, lambda tensors: tensors | {WTE: 2 * tensors["lm_head.weight"]})
    with pytest.raises(UserError, match=r"lm_head\.weight differs"):
        gpt2_params(gpt2)


def test_gpt2s_new_tokens_start_as_the_mean_and_not_from_spare_rows(gpt2):
    rows = read_tensors(gpt2 / "model.safetensors")[WTE]
    rewrite(gpt2, lambda tensors: tensors | {WTE: np.concatenate([rows, np.ones((20, 32), np.float32)])})
    np.testing.assert_allclose(gpt2_params(gpt2)["embedding"], [*rows, *[rows.mean(axis=0)] * 2], atol=1e-7)


@pytest.mark.parametrize(
    ("file", "declared"),
    [
        ("tokenizer_config.json", {"pad_token": "[PAD]"}),
        ("special_tokens_map.json", {"sep_token": {"content": "[PAD]"}}),
    ],
)
def test_gpt2_never_writes_a_token_that_has_a_role(gpt2, tmp_path, file, declared):
    backend = tokenizers.Tokenizer.from_file(str(gpt2 / "tokenizer.json"))
    backend.add_special_tokens(["[PAD]", "[MALE]"])
    backend.save(str(gpt2 / "tokenizer.json"))
    declare(gpt2 / file, **declared)
    new = gpt2_spec(gpt2).tokenizer
    new.save(tmp_path)
    for tokenizer in (new, new.load(tmp_path, as_trained=True)):
        assert set(map(tokenizer.token, tokenizer.never_written)) == {"[PAD]", "<|start|>", "<|pad|>"}
