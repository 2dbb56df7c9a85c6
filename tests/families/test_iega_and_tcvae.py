"""IE+GA and T-CVAE against their equations, and their own mechanisms."""

import dataclasses

import jax
import numpy as np
import pytest

from ceg_jax import Story, UserError
from ceg_jax.baselines.iega.family import slowing_sgd
from ceg_jax.baselines.tcvae.family import TcvaeFamily
from ceg_jax.baselines.tcvae.words import CaselessTokenizer
from ceg_jax.batching.batches import Batches
from ceg_jax.data.graphs import Graph
from ceg_jax.family.saved import load_spec, save_model
from ceg_jax.pipeline.config import load_settings
from tests import tiny
from tests.families import equations, small

SIZES = {"model.width": 8, "model.word_width": 6, "model.layers": 2}
LATENT = {"model.heads": 2, "model.latent": 3, "model.dropout": 0}


@pytest.fixture(scope="module")
def iega(world):
    spec = small.spec_of("iega", world, SIZES)
    return spec, small.weights_of(spec, 0.5)


def test_iegas_losses_are_its_equations_and_depend_on_its_triples(iega):
    spec, params = iega
    loss, batch = jax.jit(spec.loss), small.batch_of(spec)
    terms, nats = loss(params, batch, None), [equations.iega_nats(spec, params, story) for story in tiny.STORIES]
    expected = {f"sentence_{n + 2}": sum(own[n] for own in nats if n < len(own) - 1) for n in range(3)}
    expected["ending"] = sum(own[-1] for own in nats)
    assert {name: float(term.sum) for name, term in terms.items()} == pytest.approx(expected, rel=1e-5)
    assert small.likelihood_of(spec, params) == pytest.approx(expected["ending"], rel=1e-5)

    triples = spec.conceptnet["triples"].copy()
    triples[:, 2] = np.roll(triples[:, 2], 1)
    shuffled = loss(params, small.batch_of(dataclasses.replace(spec, conceptnet={"triples": triples})), None)
    assert shuffled["ending"].sum != pytest.approx(expected["ending"], rel=1e-4)


def test_a_word_keeps_its_ten_rarest_tails_from_the_vocabulary(iega):
    spec, _ = iega
    tails = [word for word in map(spec.tokenizer.token, range(4, len(spec.tokenizer))) if word.islower()]
    words = ["bread", "zebra", *(word for word in tails if word != "bread")]
    graph = Graph(words, np.array([(0, 0, tail) for tail in range(len(words))], np.int32))
    assert [spec.tokenizer.token(tail) for *_, tail in spec.usable_part(graph, None)["triples"]] == words[:-11:-1]


def test_iega_is_fed_the_unknown_token_where_it_prints_another(iega):
    spec, params = iega
    unknown = spec.tokenizer.id_of("<unk>")
    sure = params | {"output": params["output"] | {"bias": 100.0 * (np.arange(len(spec.tokenizer)) == unknown)}}
    changed = sure | {"embedding": params["embedding"] + 3 * (np.arange(len(spec.tokenizer)) == unknown)[:, None]}
    assert small.endings_of(spec, sure) != small.endings_of(spec, changed)


def test_iegas_rate_falls_after_an_epoch_that_is_worse_than_each_of_the_last_three():
    optimiser, scales = slowing_sgd(lambda _: 0.1, steps_per_epoch=2), []
    ones = dict.fromkeys(["embedding", "relations", "output"], np.ones((1, 1), np.float32))
    state = optimiser.init(ones)
    for loss in np.repeat([1.0, 2, 3, 4, 3.5, 5], 2):
        update, state = optimiser.update(ones, state, terms={"ending": loss})
        scales.append(update["output"].item() / (-0.1 * sum(0.9**n for n in range(len(scales) + 1))))
    assert scales == pytest.approx([1] * 8 + [0.95] * 4, rel=1e-5)


@pytest.mark.parametrize("config", ["tcvae", "tcvae:code"])
def test_tcvaes_losses_are_its_equations_for_any_target(world, config):
    spec = small.spec_of(config, world, SIZES | LATENT)
    params, loss = small.weights_of(spec), jax.jit(spec.loss)
    packer = spec.packer(spec.examples(tiny.STORIES), 4)
    batches = Batches(packer, batch_size=4, epochs=30, seed=0)
    batch, order = batches[1], packer.deal(batches.stories(1)[None])[0, :, 0]
    targets = [
        np.sum(ids[: own.argmax()] == spec.tokenizer.end) for ids, own in zip(batch.ids, batch.is_target, strict=True)
    ]
    noises = [np.asarray(jax.random.normal(jax.random.wrap_key_data(seed), (3,))) for seed in batch.seeds]
    rows = zip(order, targets, noises, strict=True)
    expected = np.mean([equations.tcvae_terms(spec, params, tiny.STORIES[n], *drawn) for n, *drawn in rows], axis=0)
    terms = loss(params, batch, jax.random.key(0))
    assert [terms["reconstruction"].mean, terms["kl"].mean] == pytest.approx(expected, rel=1e-4)
    assert len({int(batches[step].is_target[0].argmax()) for step in range(1, 31)}) >= 3

    weights = spec.weights(5000)
    assert (weights["kl"], weights["reconstruction"]) == pytest.approx((0.25, 1 if config == "tcvae" else 1 / 105))


def test_tcvae_scores_at_the_priors_mean_and_its_endings_vary_with_the_latent(world):
    spec = small.spec_of("tcvae", world, SIZES | LATENT)
    params = small.weights_of(spec)
    expected = sum(equations.tcvae_terms(spec, params, story, len(story.context))[0] for story in tiny.STORIES)
    assert small.likelihood_of(spec, params) == pytest.approx(expected, rel=1e-5)
    assert small.endings_of(spec, params) == small.endings_of(spec, params) != small.endings_of(spec, params, seed=1)


def test_tcvaes_words_have_no_case_and_get_it_back():
    texts = ["Then I can't see Tom's 3.5 dogs.", "Tom didn\u2019t see them then."]
    tokenizer = CaselessTokenizer.of(texts, 100)
    assert tokenizer.words(texts[0]) == ["Then", "I", "ca", "n't", "see", "Tom", "'s", "3.5", "dogs", "."]
    assert tokenizer.decode(tokenizer.encode([texts[0].upper(), "tom didn't see."])) == [texts[0], "Tom didn't see."]
    tokenizer, text = (
        CaselessTokenizer.of(["Zed ran.", "At 5 o'clock the boys' dog saw it."], 100),
        "The boys' dog saw Zed.",
    )
    assert tokenizer.decode(tokenizer.encode([text, "5 o'clock"])) == [text, "5 o'clock"]


@pytest.mark.parametrize("config", ["seq2seq", "iega", "tcvae"])
def test_the_embedding_starts_from_word_vectors(world, tmp_path, config):
    (tmp_path / "glove.txt").write_text("zebra 9 9\nbread 1 2\n</s> 5 5\n")
    changes = {"model.width": 8, "model.layers": 1, "model.word_width": 2, "model.word_vectors": tmp_path / "glove.txt"}
    spec = small.spec_of(config, world, changes)
    table = spec.initial_params(44)["embedding"]
    assert table[spec.tokenizer.id_of("bread")].tolist() == [1, 2] and table.max() == 2
    assert np.count_nonzero(table) == (table.size if config == "tcvae" else 2)
    with pytest.raises(UserError, match=r"model\.word_width is 3"):
        small.spec_of(config, world, changes | {"model.word_width": 3})


def test_ones_own_stories_need_a_graph_and_the_samples_do_not(ceg, world, tmp_path):
    with pytest.raises(UserError, match=r"Set data\.graph"):
        small.spec_of("iega", world, {"data.graph": ""})
    assert (
        len(small.spec_of("iega", world, SIZES | {"data.graph": "", "data.stories": "sample"}).conceptnet["triples"])
        > 20
    )
    assert load_settings("joint", {"data.graph": "x"}).unread == load_settings("gpt2", {"data.graph": "x"}).unread != ()


@pytest.mark.parametrize("config", ["seq2seq", "tcvae"])
def test_a_word_takes_its_own_spellings_vector_or_else_its_lower_case_forms(world, tmp_path, config):
    (tmp_path / "glove.txt").write_text("SHE 9 9\nshe 1 2\nann 8 8\nAnn 3 4\n")
    changes = {"model.width": 8, "model.layers": 1, "model.word_width": 2, "model.word_vectors": tmp_path / "glove.txt"}
    spec = small.spec_of(config, world, changes)
    table = spec.initial_params(44)["embedding"]
    assert [table[spec.tokenizer.id_of(word)].tolist() for word in ("She", "Ann")] == [[1, 2], [3, 4]]


@pytest.mark.parametrize("context", ["nora lost it.", "Then Nora lost it."])
def test_tcvae_starts_with_a_capital_only_if_its_training_endings_do(tmp_path, context):
    options = TcvaeFamily.Options(word_width=4, width=4, layers=1, heads=2, latent=2)
    spec = TcvaeFamily.create(options, [Story((context,), "she dried it.")])
    save_model(tmp_path / "model", spec, small.weights_of(spec))
    for tokenizer in (spec.tokenizer, load_spec(tmp_path / "model").tokenizer):
        assert tokenizer.decode(tokenizer.encode(["she dried it."])) == ["she dried it."]
