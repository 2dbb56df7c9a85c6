"""The metrics beyond the paper's, and several references."""

import csv
import functools
import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from ceg_jax import load_model, score_endings
from ceg_jax.ceg.examples import BOS, EOS
from tests import tiny
from tests.evaluation.test_metrics import last_column, sentences


def rows_of(result):
    return {row["system"]: row for row in csv.DictReader(result.out.splitlines())}


def metrics_in(folder):
    return json.loads((Path(folder) / "metrics.json").read_text())


def by_the_libraries(endings, references):
    """`references` has a list for each further set."""
    rouge = RougeScorer(["rougeL"])
    best = [
        max(rouge.score(t, e)["rougeL"].fmeasure for t in own) for e, *own in zip(endings, *references, strict=True)
    ]
    return {
        "rouge_l": 100 * np.mean(best),
        "chrf": sacrebleu.corpus_chrf(endings, references).score,
        "sacrebleu": sacrebleu.corpus_bleu(endings, references).score,
    }


def test_on_grfs_published_endings_each_is_its_librarys(ceg, shared):
    data, file = shared / "data/rocstories", shared / "data/rocstories/grf_test_endings.txt"
    ceg("evaluate", f"--predictions={file}", f"--data={data / 'test'}", "--output=out")
    endings, found = file.read_text(encoding="utf-8").splitlines(), metrics_in("out")
    expected = by_the_libraries(endings, [last_column(data / "test" / "target.csv")])
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-6)
    assert found["sacrebleu_signature"].startswith("nrefs:1|case:mixed|eff:no|tok:13a|smooth:exp|version:")


def test_each_goes_through_compare_with_several_references(ceg, write_output):
    targets, further, good = (sentences(40, seed, shortest=4) for seed in (1, 2, 3))
    good[::2] = further[::2]
    write_output("good", good, targets=targets)
    write_output("poor", sentences(40, 4), targets=targets)
    Path("extra_metrics.txt").write_text("\n".join(further))
    flags = ["--metrics=ROUGE-L,chrF,sacrebleu", "--references=extra_metrics.txt"]
    rows = rows_of(ceg("compare", "poor", "good", *flags, "--format=csv"))
    for key, expected in by_the_libraries(good, [targets, further]).items():
        score, low, high, p = (float(rows["good"][key + part]) for part in ("", "_low", "_high", "_p"))
        assert score == pytest.approx(expected, abs=1e-4) and low < score < high and p < 0.01
        assert float(rows["poor"][f"{key}_p"]) == 1
    unsmoothed = sacrebleu.corpus_bleu(good, [targets, further], smooth_method="none", tokenize="none").score
    assert float(rows["good"]["bleu_4"]) == pytest.approx(unsmoothed, abs=1e-4)
    assert "nrefs:2" in ceg("compare", "poor", "good", *flags).out
    assert "ROUGE" not in ceg("compare", "poor", "good").out


def test_a_reference_may_be_left_empty_but_not_out(ceg, write_output):
    write_output("a", ["It sang", "It slept", "It ate"])
    Path("extra_metrics.txt").write_text("It sang\n\nIt ate\n")
    result = ceg("compare", "a", "--metrics=rouge_l", "--references=extra_metrics.txt", "--format=csv")
    assert float(rows_of(result)["a"]["rouge_l"]) == pytest.approx((100 + 100 / 3 + 100) / 3, abs=1e-4)
    assert "empty" not in result.err
    Path("extra_metrics.txt").write_text("It sang\nIt ate\n")
    assert "2 endings for 3 stories" in ceg("compare", "a", "--references=extra_metrics.txt", status=2).err


def test_the_api_takes_several_references():
    assert score_endings(["a b"], [["c d", "a b"]])["bleu_2"] == 100


def test_repetition_is_the_share_of_an_endings_word_pairs_that_the_context_has(ceg, write_output):
    write_output("a", ["It flew far away", "Nothing like that"])
    rows = rows_of(ceg("compare", "a", "--copy", "--metrics=repetition", "--format=csv"))
    assert [float(row["context_repetition"]) for row in rows.values()] == pytest.approx([100 / 3, 100], abs=1e-4)


def test_perplexity_is_the_gold_endings_given_the_events_in_use(ceg, world, trained):
    for events in ("given", "none"):
        flags = [f"--data={world.root / 'labelled'}", f"--events={events}", f"--output={events}"]
        ceg("evaluate", f"--model={trained / 'model'}", "--max_new_tokens=12", *flags)
    model, given = load_model(trained / "model"), metrics_in("given")["ending_perplexity"]
    batch = model.batch(tiny.STORIES)
    _, logits = jax.jit(functools.partial(model.module.apply, method="logits"))({"params": model.params}, batch)
    targets = batch.ending_labels.targets
    written = (targets > BOS) & (np.roll(targets, 1) != EOS)  # the loss also has the forced <s>, and a second </s>
    nats = np.asarray(optax.softmax_cross_entropy_with_integer_labels(logits, targets))[written]
    likelihoods = tiny.read_lines(Path("given/likelihoods.jsonl"))
    assert sum(line["nats"] for line in likelihoods) == pytest.approx(nats.sum(), abs=1e-3)
    assert given == pytest.approx(np.exp(nats.mean()), abs=1e-4)
    assert metrics_in("none")["ending_perplexity"] > given

    rows = rows_of(ceg("compare", "given", "none", "--copy", "--metrics=perplexity", "--format=csv"))
    assert float(rows["given"]["ending_perplexity"]) == pytest.approx(given, abs=1e-4)
    assert float(rows["none"]["ending_perplexity_difference"]) > 0
    assert not rows["copy of last sentence"]["ending_perplexity"]


def test_perplexities_over_different_tokens_are_shown_but_not_tested(ceg, write_output):
    for name, vocabulary in (("a", 100), ("b", 100), ("words", 50)):
        stories = [line["story"] for line in tiny.read_lines(write_output(name, ["Ant"] * 30) / "predictions.jsonl")]
        lines = [{"story": story, "nats": 4.0, "tokens": 2, "vocabulary": vocabulary} for story in stories]
        tiny.write_lines(Path(name) / "likelihoods.jsonl", lines)
    rows = rows_of(ceg("compare", "a", "b", "words", "--metrics=perplexity", "--format=csv"))
    assert [float(row["ending_perplexity"]) for row in rows.values()] == pytest.approx([np.exp(2)] * 3, abs=1e-4)
    assert [row["ending_perplexity_p"] for row in rows.values()] == ["1.0000", "1.0000", ""]
    assert "Perplexity is not comparable" in rows["words"]["note"]


def test_an_unknown_metric_is_refused(ceg, write_output):
    assert "'meteor' is not one of" in ceg("compare", write_output("a", ["Ant"]), "--metrics=meteor", status=2).err
