import json
import subprocess
import sys

import pytest

from ceg_jax.ceg.batch import PackShape
from ceg_jax.ceg.pretrained import Pretrained
from ceg_jax.ceg.pytorch import parity
from ceg_jax.data.stories import read_stories
from tests import tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bart():
    return Pretrained.open("facebook/bart-base", release_tokens=True)


@pytest.fixture(scope="module")
def recorded(shared):
    folder = shared / "reference" / "bart_base"
    return read_stories(str(folder / "stories.jsonl")).split("all"), json.loads((folder / "expected.json").read_text())


def test_ceg_parity_passes_against_the_release_and_the_twin():
    done = subprocess.run(
        [sys.executable, "-m", "ceg_jax", "parity", "--format=markdown"], capture_output=True, text=True
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| ok ") == (8 + 8 + 6) + (5 + 5 + 3)


def test_the_tokens_are_the_releases(bart, recorded):
    (stories, expected), spec = recorded, parity.untrained(bart, "states")
    examples = spec.examples(stories)
    found = [examples.contexts[0], examples.events[0], examples.events[39], examples.endings[0]]
    names = ("context", "event_0_input", "event_39_input", "ending_input")
    assert dict(zip(names, (tokens.tolist() for tokens in found), strict=True)) == expected["first_story_tokens"]


@pytest.mark.parametrize("memory", ["states", "text", "none"])
def test_the_losses_and_gradient_norms_of_real_stories_are_the_releases(bart, recorded, memory):
    (stories, expected), spec = recorded, parity.untrained(bart, memory)
    checks = list(parity.against_release(parity.compute(spec, bart.params(spec.config), stories), expected[memory]))
    print(*checks, sep="\n")
    assert len(checks) >= 6 and all(check.passed for check in checks)


def test_six_training_steps_follow_the_releases(bart, recorded):
    (stories, expected), spec = recorded, parity.untrained(bart, "states")
    one_shape = (PackShape(13, 416, 64, 32, 0, 96),)
    batches = [tiny.batch(spec, [stories[step % len(stories)]], shapes=one_shape) for step in range(6)]
    found = parity.training_losses(spec, bart.params(spec.config), batches, 4e-5)
    print(found)
    assert found == pytest.approx([step["loss"] for step in expected["six_training_steps"]], rel=0.005)
