import pytest

from ceg_jax.batching.words import WordTokenizer


@pytest.mark.parametrize(
    "text",
    ["He didn't go, so Zoë's dog (Rex) won $5!", 'She said "no" to a well-known man.', "It cost $1,000.50 at 3:30."],
)
def test_decoding_gives_the_text_back(text):
    tokenizer = WordTokenizer.of([text], 100)
    assert tokenizer.decode([[tokenizer.start, *tokenizer.encode_flat([text])[0], tokenizer.end]]) == [text]


def test_the_commonest_cased_words_are_kept_and_special_tokens_in_a_story_stay_text(tmp_path):
    WordTokenizer.of(["b a. a. A didn't didn't"], 7).save(tmp_path)
    tokenizer = WordTokenizer.load(tmp_path)
    assert tokenizer.encode(["a. didn't A b", "</s>"]) == [[4, 5, 6, 1, 1], [1, 1, 1, 1]]


def test_a_clitic_that_stood_apart_in_the_stories_is_written_whole():
    tokenizer = WordTokenizer.of([text := "we 'll see tom 's dog"], 100)
    assert tokenizer.decode(tokenizer.encode([text])) == ["we'll see tom's dog"]
