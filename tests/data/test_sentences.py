import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ceg_jax.data.sentences import split_sentences, text_key
from ceg_jax.data.stories import read_stories


@pytest.mark.parametrize(
    "sentences",
    [
        ("Mr. Smith paid $3.50 for it.", "Mrs. Smith paid 4.", "Dr. Lee paid nothing."),
        ("He waited.", '"Is that all?" he asked.', 'She said, "Yes. Go home."', "He went."),
        ("She said, \u201cStop! Wait.\u201d", "\u201cWhy?\u201d he asked."),
        ("She waved at me.", "I said no.", "So did I.", "Tom laughed."),
        ("We left at 5 p.m. on Friday.", "We came back at 9 a.m.", "Ann was asleep."),
        ("J. A. Moss joined the U.S. Navy.", "He got an A.", "Then he left the U.S.", "It was hard."),
        ("St. Louis is far from Elm St.", "We took bus No. 5 on Jan. 3."),
        ("It was... odd.", "Really?!", "Yes...", "(It was.)", "The end"),
        ("tom ran.", "he fell!", "it hurt."),
        ("she said , `` i give up . ''", "he left .", "she said , `` no . go home . ''"),
        ("She said , `` I give up . ''", "`` Why ? '' he asked .", "( He left . )", "It ended ."),
        ("`` help ! '' the boy shouted .", "she cried , `` run ! ''", "a man came ."),
        ('she said , " i give up . "', '" go , " he said .', 'she said , " no . "'),
        ("he waited .", "'' go home . ''", "she said , ` no . '", "he said , ' fine . '"),
        ("she said , \u201c stop . \u201d", "he did .", "-lrb- it was late . -rrb-"),
        ('she said, "i give up."', '"why?" he asked.', 'he said "stop. "', "she did."),
        ('The nail was 2" long.', 'The board was 3" thick.'),
        ("It said </s> and  {x} on example.com.", "🙂 We smiled."),
    ],
)
def test_running_text_splits_where_a_reader_would(sentences):
    assert split_sentences(" ".join(sentences)) == sentences


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("aI .!?\"'\u201c\u201dMr3", max_size=40))
def test_splitting_loses_nothing_but_the_space_between_sentences(text):
    sentences = split_sentences(text)
    assert "".join(sentences).replace(" ", "") == text.replace(" ", "")
    assert all(sentence and sentence == sentence.strip() for sentence in sentences)


def test_a_key_ignores_spelling_but_not_words():
    assert text_key(["Zoë didn't go.", "It rained!"]) == text_key(["zoe did n\u2019t go . it  rained"])
    assert text_key(["She had 2 cats."]) != text_key(["She had 3 cats."])


def test_nearly_every_punctuated_real_story_splits_into_its_own_sentences(shared):
    stories = [
        (*story.context, story.ending) for story in read_stories(str(shared / "data/rocstories/test")).split("all")
    ]
    punctuated = [story for story in stories if all(sentence[-1] in ".!?" for sentence in story)]
    assert sum(split_sentences(" ".join(story)) == story for story in punctuated) > 0.995 * len(punctuated)
