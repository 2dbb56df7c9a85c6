"""The figure of a sweep over a number, from runs whose endings are all right or all wrong."""

import pytest
from scipy.stats import binom

from ceg_jax.experiments.sweep import plan_sweep
from ceg_jax.experiments.sweep_figure import draw_figures
from tests import tiny

STORIES = [[f"Owl {number} woke."] for number in range(100)]
RIGHT, WRONG = "It came back home", "Nobody saw the moon"


def figures(root, variants, key, right, vocabulary=lambda launch: 1):
    """`right` has the number of right endings for each value, and for None, which is a run that does not read it."""
    launches = plan_sweep("ablation", variants, [1], {}, root, {key: [str(v) for v in right if v is not None]})
    for launch in (launch for launch in launches if launch.variant):
        count = right[launch.point.get(key)]
        files = {
            "config.json": [{"format_version": 3}],
            "test/metrics.json": [{}],
            "test/predictions.jsonl": [
                {"story": story, "target": RIGHT, "ending": RIGHT if n < count else WRONG}
                for n, story in enumerate(STORIES)
            ],
            "test/likelihoods.jsonl": [
                {"story": story, "nats": 1, "tokens": 1, "vocabulary": vocabulary(launch)} for story in STORIES
            ],
        }
        for name, lines in files.items():
            tiny.write_lines(launch.workdir / name, lines)
    return draw_figures(launches)


def test_a_score_is_drawn_against_the_number_with_its_interval_and_a_control_is_flat(tmp_path):
    [figure] = figures(tmp_path, ["ceg", "bart"], "model.event_weight", {2: 50, 0.1: 30, None: 10}).values()
    assert [axes.get_ylabel() for axes in figure.axes] == ["BLEU-1", "BLEU-2", "DISTINCT-2", "Perplexity"]
    ceg, bart = figure.axes[0].lines
    assert ceg.get_xydata().ravel() == pytest.approx([0.1, 30, 2, 50]) and bart.get_ydata() == pytest.approx([10, 10])
    assert figure.axes[0].collections[1].get_segments()[0][:, 1] == pytest.approx(binom.interval(0.95, 100, 0.3), abs=1)


def test_no_limit_comes_last_and_perplexities_of_other_tokens_are_left_out(tmp_path):
    key = "data.max_train_stories"
    axes = figures(tmp_path, ["bart"], key, {0: 60, 16: 40, 8: 20}, lambda launch: launch.point[key])[key].axes
    assert [label.get_text() for label in axes[0].get_xticklabels()] == ["8", "16", "no limit"]
    assert axes[0].lines[0].get_ydata() == pytest.approx([20, 40, 60]) and len(axes) == 3


def test_a_key_that_is_no_number_has_no_figure(tmp_path):
    assert figures(tmp_path, [""], "model.memory", {"none": 1, "text": 2}) == {}
