"""Our search against transformers' generate, on the folders that `ceg export` writes."""

import itertools

import jax
import numpy as np
import pytest

from ceg_jax import Story
from ceg_jax.batching.packing import Segments
from ceg_jax.ceg import decode
from ceg_jax.ceg.pytorch.parity import compute
from ceg_jax.ceg.writer import pack_contexts, pack_prompts
from ceg_jax.cli import main
from ceg_jax.decoding.search import Strategy
from ceg_jax.family.saved import load_params, load_spec, save_model
from tests import tiny

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

# Sentences that it has not seen together leave the model unsure, so that the settings matter.
STORIES = [Story(("Di found a window in the park.", "It fell.")), Story(("Night burned.", "Bo baked a coin again."))]
GRID = [(1, 1.0, 0), (1, 1.0, 1), *itertools.product((2, 4, 5), (0.0, 2.0), (0, 2)), (4, 1.0, 1), (2, -1.0, 3)]


@pytest.fixture(scope="module")
def teacher(trained, tmp_path_factory):
    """The trained teacher with softer logits, beside its export."""
    folder = tmp_path_factory.mktemp("teacher")
    spec = load_spec(trained / "teacher" / "model")
    params = load_params(trained / "teacher" / "model", spec)
    norm = params["inference_decoder"]["layers_0"]["feed_forward_norm"]
    norm.update(jax.tree.map(lambda array: array * 0.6, norm))
    save_model(folder / "ours", spec, params)
    assert main(["export", f"--model={folder / 'ours'}", f"--output={folder / 'theirs'}"]) == 0
    return spec, params, transformers.BartForConditionalGeneration.from_pretrained(folder / "theirs").eval()


@pytest.mark.parametrize(("beams", "length_penalty", "ngram"), GRID)
def test_our_search_returns_the_tokens_of_transformers(teacher, beams, length_penalty, ngram):
    spec, params, bart = teacher
    examples = spec.preprocessor.tokenise([spec.preprocessor.for_generation(story) for story in STORIES])
    stories = Segments.of_stories(np.array([[0, 1]]))
    members = stories.expand(np.array([0, 6]), examples.event_counts)
    contexts, strategy = (
        pack_contexts(stories, examples.contexts, 1, 2),
        Strategy(10, beams, length_penalty, ngram, end=2),
    )
    assert len(set(examples.prompt_lengths)) > 1

    @jax.jit
    def write(params, prompts):
        context = decode.encode_context(params, contexts, config=spec.config)
        primed, _ = decode.read_prompts(params, context, prompts, config=spec.config)
        return decode.write_events(params, primed, prompts.items, config=spec.config, strategy=strategy, release=False)[
            0
        ]

    stopped_by_itself = []
    for cap in (2, 10):
        prompts = pack_prompts(members, examples.events, np.full(12, cap), np.zeros((12, 2)), (1, 12))
        ours = jax.device_get(write(params, prompts))
        for item in range(12):
            prompt = examples.events[item].tolist()
            theirs = bart.generate(
                torch.tensor([examples.contexts[item // 6].tolist()]),
                decoder_input_ids=torch.tensor([prompt]),
                num_beams=beams,
                no_repeat_ngram_size=ngram,
                max_new_tokens=cap,
                **({"length_penalty": length_penalty, "early_stopping": False} if beams > 1 else {}),
            )[0, len(prompt) :].tolist()
            assert ours.tokens[0, item, : ours.lengths[0, item]].tolist() == theirs
            stopped_by_itself.append(theirs[-1] == 2)
    assert any(stopped_by_itself) or ngram == 1  # the prompt starts with </s>, which unigram blocking then bans


def test_plain_bart_keeps_its_own_output_matrix_in_transformers(ceg, tmp_path):
    spec, story = tiny.spec("none"), tiny.STORIES[0]
    params = tiny.params(spec.config)
    save_model(tmp_path / "ours", spec, params)
    assert ceg("export", f"--model={tmp_path / 'ours'}", f"--output={tmp_path / 'theirs'}")[0] == 0
    bart, report = transformers.BartForConditionalGeneration.from_pretrained(
        tmp_path / "theirs", output_loading_info=True
    )
    assert not any(report.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "theirs")
    text = "<s>" + "</s>".join([*story.context, ""])
    context = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    ending = tokenizer(f"</s><s>{story.ending}</s>", add_special_tokens=False, return_tensors="pt").input_ids
    theirs = bart.eval()(context, decoder_input_ids=ending).logits[0].detach()
    np.testing.assert_allclose(compute(spec, params, [story]).logits["ending"], theirs, atol=1e-4)
