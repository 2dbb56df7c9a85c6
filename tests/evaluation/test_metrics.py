"""BLEU, DISTINCT, the choice among samples, and the events' sacreBLEU."""

import csv
import math
import random

import pytest
from sacrebleu.metrics import BLEU

from ceg_jax.ceg.answer_key import event_bleu
from ceg_jax.errors import UserError
from ceg_jax.evaluation.consensus import minimum_bayes_risk
from ceg_jax.evaluation.metrics import score_endings

WORDS = ["owl", "fox", "ran", "sat", "home", "far"]


def sentences(count, seed, shortest=1):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(shortest, 9))) for _ in range(count)]


def last_column(path):
    with path.open(encoding="utf-8", newline="") as file:
        return [row[-1] for row in csv.reader(file)]


@pytest.mark.parametrize(
    ("system", "count", "known"),
    [
        ("grf", 4081, [26.0785, 10.9456, 5.9768, 3.5992, 9.0135, 37.7907, 62.2085, 76.9441]),
        ("grf", 500, [26.7044, 11.3156, 6.1483, 3.8486, 22.8278, 63.6181, 82.3263, 90.3802]),
        ("copy", 4081, [20.1889, 5.6846, 2.1851, 0.9561, 12.6609, 57.5779, 88.6627, 97.6172]),
        ("copy", 500, [21.3285, 6.4049]),
    ],
)
def test_scores_equal_those_of_the_authors_scorer(shared, system, count, known):
    folder = shared / "data/rocstories"
    endings = last_column(folder / "test" / "source.csv")
    if system == "grf":
        endings = (shared / "data/rocstories/grf_test_endings.txt").read_text(encoding="utf-8").splitlines()
    scores = score_endings(endings[:count], last_column(folder / "test" / "target.csv")[:count])
    assert [round(score, 4) for score in scores.values()][: len(known)] == known


def test_scores_equal_a_worked_example():
    # the/the/cat/sat/. against the/cat/sat/down/today/. : "the" counts once, and 5 tokens stand for 6.
    scores = score_endings(iter([" the the cat sat. "]), iter(["the cat sat down today."]))
    brevity = 100 * math.exp(1 - 6 / 5)
    assert scores == pytest.approx(
        {
            "bleu_1": brevity * 4 / 5,
            "bleu_2": brevity * (4 / 5 * 2 / 4) ** (1 / 2),
            "bleu_3": brevity * (4 / 5 * 2 / 4 * 1 / 3) ** (1 / 3),
            "bleu_4": 0,
            "distinct_1": 80,
            "distinct_2": 100,
            "distinct_3": 100,
            "distinct_4": 100,
        }
    )


@pytest.mark.parametrize("seed", range(4))
def test_bleu_equals_sacrebleu_without_smoothing(seed):
    endings, targets = sentences(60, seed), sentences(60, seed + 10)
    scores = score_endings(endings, targets)
    for n in (1, 2, 3, 4):
        scorer = BLEU(tokenize="none", smooth_method="none", max_ngram_order=n)
        assert scores[f"bleu_{n}"] == pytest.approx(scorer.corpus_score(endings, [targets]).score)


def test_case_and_runs_of_spaces_count():
    assert score_endings(["Owl  sat"], ["owl sat"])["bleu_1"] == pytest.approx(100 / 3)


def test_no_ngram_spans_two_endings():
    assert score_endings(["owl sat", "owl sat"], ["fox", "fox"])["distinct_2"] == 50


def test_empty_endings_score_zero():
    assert set(score_endings(["", " "], ["An owl sat.", "A fox ran."]).values()) == {0}


@pytest.mark.parametrize(
    ("endings", "targets", "message"),
    [
        (["a", "b", "c"], ["a"], "3 endings for 1 targets"),
        (["a"], ["a", "b"], "1 endings for 2 targets"),
        ([], [], "no endings"),
        ("owl", "fox", "not single strings"),
        (["a", None], [None, "b"], "None"),
    ],
)
def test_endings_that_do_not_pair_with_targets_are_refused(endings, targets, message):
    with pytest.raises(UserError, match=message):
        score_endings(endings, targets)


@pytest.mark.parametrize("seed", range(5))
def test_consensus_maximises_sacrebleus_smoothed_sentence_bleu(seed):
    samples = sentences(12, seed)
    scorer = BLEU(tokenize="none", smooth_method="add-k", max_ngram_order=2, effective_order=True)
    utilities = [
        sum(scorer.sentence_score(sample, [other]).score for other in samples[:index] + samples[index + 1 :])
        for index, sample in enumerate(samples)
    ]
    assert utilities[minimum_bayes_risk(samples)] == pytest.approx(max(utilities))


@pytest.mark.parametrize(
    ("samples", "choice"),
    [(["Alone."], 0), (["", ""], 0), (["", "A fox ran", "An owl sat.", "It rained", "An owl sat."], 2)],
)
def test_consensus_takes_the_first_of_equals(samples, choice):
    assert minimum_bayes_risk(samples) == choice


def test_a_missing_reference_does_not_lift_the_brevity_penalty():
    # Every n-gram matches; 4 + 4 tokens stand for the closest references' 9 + 4.
    references = [["a b c d e f g h i"], ["w x y z", "p q"]]
    assert event_bleu(["a b c d", "w x y z"], references) == pytest.approx(100 * math.exp(1 - 13 / 8))


def test_an_event_may_match_any_of_its_references():
    references = [["Ada is at home", "Ada feel(s) very glad"]]
    assert event_bleu(["Ada feel(s) very glad"], references) == pytest.approx(100)


@pytest.mark.parametrize(("events", "references"), [([], []), (["a"], []), (["a"], [[]]), (["a"], ["a"])])
def test_events_without_references_are_refused(events, references):
    with pytest.raises(UserError):
        event_bleu(events, references)
