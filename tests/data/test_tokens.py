"""Tokens that a user added to BART's tokenizer, and ids that the embedding lacks."""

import dataclasses
import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from ceg_jax.ceg.examples import EOS, BartTokenizer, Text
from ceg_jax.data.records import Story
from ceg_jax.errors import UserError
from ceg_jax.family.saved import load_spec, save_model
from tests import tiny

TEXT = "Then [MALE] met [MALE]."


@pytest.fixture
def backend(tmp_path):
    """As transformers' add_special_tokens leaves it."""
    tiny.tokenizer().save(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.add_special_tokens(["[MALE]"])
    backend.save(str(tmp_path / "tokenizer.json"))
    return backend


def spec_with(folder, rows):
    return dataclasses.replace(tiny.spec(vocab_size=rows), tokenizer=BartTokenizer.load(folder))


@pytest.mark.parametrize("layout", ["tokenizer.json", "vocab.json", "saved again"])
def test_an_added_special_token_is_one_id_and_survives_decoding(backend, tmp_path, layout):
    if layout == "vocab.json":
        (tmp_path / "tokenizer.json").unlink()
        backend.model.save(str(tmp_path))
        (tmp_path / "added_tokens.json").write_text(json.dumps({"[MALE]": backend.token_to_id("[MALE]")}))
    elif layout == "saved again":
        BartTokenizer.load(tmp_path).save(tmp_path)
    tokenizer, expected = BartTokenizer.load(tmp_path), backend.encode(TEXT).ids
    assert expected.count(backend.token_to_id("[MALE]")) == 2
    assert tokenizer.encode([TEXT])[0] == tokenizer.encode_flat([TEXT])[0].tolist() == expected
    assert tokenizer.decode([[*expected, EOS]]) == [TEXT]
    assert tokenizer.decode(tokenizer.encode(["A </s> <mask>"])) == ["A </s> <mask>"]


def test_a_saved_model_keeps_the_tokens_that_it_was_trained_on(backend, tmp_path):
    spec = spec_with(tmp_path, backend.get_vocab_size())
    save_model(tmp_path / "model", spec, tiny.params(spec.config))
    assert load_spec(tmp_path / "model").tokenizer.encode([TEXT]) == [backend.encode(TEXT).ids]
    backend.save(str(tmp_path / "model" / "tokenizer.json"))  # as the first release left it, split in training
    assert backend.token_to_id("[MALE]") not in load_spec(tmp_path / "model").tokenizer.encode([TEXT])[0]


def test_a_prompt_keeps_an_added_token_whole_at_the_end_of_its_sentence(backend, tmp_path):
    spec = spec_with(tmp_path, backend.get_vocab_size())
    prompts = spec.preprocessor.tokenise([spec.preprocessor.for_generation(Story(("Al met [MALE].",)))]).events
    assert spec.tokenizer.decode([prompts[0].tolist()]) == ["before Al met [MALE] they want"]


@pytest.mark.parametrize(
    ("story", "place"),
    [
        (Story((TEXT,), "It ended.", ("a", "b", "c")), "the story"),
        (Story(("Al woke.",), TEXT, ("a", "b", "c")), "the ending"),
        (Story(("Al woke.",), "It ended.", ("a", "b", TEXT)), "an event with its prompt"),
    ],
)
def test_a_token_without_a_row_is_named_only_when_it_is_used(backend, tmp_path, story, place):
    rows = backend.token_to_id("[MALE]")
    spec = spec_with(tmp_path, rows)
    spec.examples(tiny.STORIES)
    with pytest.raises(UserError, match=rf"{rows} rows, and none for the token '\[MALE\]' .* {place} at row 5"):
        spec.examples([*tiny.STORIES, dataclasses.replace(story, origin="row 5")])


def test_training_and_generating_name_a_token_without_a_row(ceg, world, tmp_path):
    tiny.tokenizer().save(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    rows = backend.get_vocab_size()
    backend.add_tokens(["ked bre"])
    backend.save(str(tmp_path / "tokenizer.json"))
    spec = spec_with(tmp_path, rows)
    save_model(tmp_path / "model", spec, tiny.params(spec.config))
    for command in (
        ["generate", f"--model={tmp_path / 'model'}", "--story=Al cooked bread."],
        world.train_joint(tmp_path / "run", {"joint.init": tmp_path / "model"}),
    ):
        status, _, log = ceg(*command)
        assert status == 2 and "none for the token 'ked bre'" in log


@pytest.mark.parametrize(
    ("release_tokens", "opening", "decoded"), [(False, [0], "wrote 'hi' ."), (True, [], "wrote 'hi'.")]
)
def test_only_the_release_leaves_out_the_start_token_and_cleans_up_spaces(release_tokens, opening, decoded):
    spec, story = tiny.spec(release_tokens=release_tokens), tiny.STORIES[2]
    [sentence] = spec.tokenizer.encode(story.context)
    assert spec.examples([story]).contexts[0].tolist() == [*opening, *sentence, 2]
    assert spec.tokenizer.decode(spec.tokenizer.encode(["wrote 'hi' ."])) == [decoded]


SMALL_TABLES = [tiny.spec(teacher=True).preprocessor, tiny.spec("none", max_position_embeddings=24).preprocessor]


@given(st.lists(st.text("az.é\U0001f600 ", min_size=1, max_size=14), min_size=2, max_size=4))
def test_a_story_that_is_passed_over_as_short_does_fit(sentences):
    story = Story(tuple(sentences[:-1]), sentences[-1])
    for preprocessor in SMALL_TABLES:
        if not list(preprocessor.may_not_fit([story])):
            preprocessor.check_fit([preprocessor.for_labelling(story), Text(story.context, (), story.ending, "")])


def test_only_long_stories_are_tokenised_to_check_them():
    short, long = Story(("Al ran.",), "Yes."), Story(("\U0001f600" * 16,), "Yes.")
    assert list(SMALL_TABLES[0].may_not_fit([short, long])) == [long]
