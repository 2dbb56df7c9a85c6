import dataclasses
import functools

import jax
import numpy as np
import pytest

from ceg_jax import Story, load_model
from ceg_jax.batching.batches import Division
from ceg_jax.batching.ragged import Ragged
from ceg_jax.ceg import decode
from ceg_jax.ceg.batch import EventPacker, PackShape
from ceg_jax.ceg.examples import Examples
from ceg_jax.ceg.model import CEG
from ceg_jax.decoding.search import EARLY_STEPS
from ceg_jax.decoding.writer import Devices
from ceg_jax.devices import sharding
from ceg_jax.family.generation import dev_pass
from ceg_jax.pipeline.config import load_settings
from ceg_jax.settings import DecodeOptions
from tests import tiny

CAP = 18  # past the early steps, after which the cache grows
UNSEEN = [Story(("Di found a window.", "It fell.")), Story(("Night burned.",)), *tiny.STORIES[:2]]


@pytest.mark.parametrize("memory", ["states", "text"])
def test_decoding_with_the_cache_equals_decoding_without_it(memory):
    spec = tiny.spec(memory)
    params, roomy = tiny.params(spec.config), PackShape(4, 96, 32, 16, 2, 96)
    logits = jax.jit(functools.partial(CEG(spec.config).apply, {"params": params}, method=CEG.logits))

    def next_token(context, events, prompt_lengths, ending, part):
        """Runs the whole training pass over all that is written so far."""
        examples = Examples(
            Ragged.of([context]), Ragged.of([ending]), Ragged.of(events), prompt_lengths, np.array([len(events)])
        )
        batch = EventPacker(examples, Division.of(1), with_text=memory == "text").batch(np.array([0]), (roomy,))
        last = np.flatnonzero((batch.event_labels, batch.ending_labels)[part].targets[0] >= 0)[-1]
        return int(np.asarray(logits(batch)[part])[0, last].argmax())

    def greedy(start, choose):
        written = []
        while len(written) < CAP and 2 not in written:
            written.append(choose(start + written))
        return written

    examples = spec.preprocessor.tokenise([spec.preprocessor.for_generation(story) for story in UNSEEN])
    writer = spec.writer(Devices(params, sharding.local_mesh()), DecodeOptions(max_new_tokens=CAP), 4)
    inference = writer.write_events(examples)
    endings = writer.write_endings(inference, DecodeOptions())

    context, lengths = examples.contexts[1].tolist(), examples.prompt_lengths[6:9]
    prompts = [examples.events[number].tolist() for number in range(6, 9)]
    events = [greedy(p, lambda so_far: next_token(context, [so_far], np.array([2]), [2], 0)) for p in prompts]
    assert inference.events[6:9] == events and max(map(len, events)) > EARLY_STEPS
    fed = [prompt + (event if memory == "text" else event[:-1]) for prompt, event in zip(prompts, events, strict=True)]
    assert endings[1] == [greedy([2, 0], lambda so_far: next_token(context, fed, lengths, so_far, 1))]


@pytest.mark.parametrize("memory", ["states", "text", "none"])
def test_each_story_gets_all_of_its_memory_and_reads_it_alike_projected_or_not(memory, monkeypatch):
    monkeypatch.setattr("ceg_jax.ceg.writer.ROW_LENGTH", 1)  # so that no rounding hides a slot left out
    spec, options, given = tiny.spec(memory), DecodeOptions(max_new_tokens=4), []
    params = tiny.params(spec.config)

    class Watched(Devices):
        def call(self, program, *packed, **static):
            given[:] = packed
            return super().call(program, *packed, **static)

    writer = spec.writer(Watched(params, sharding.local_mesh()), options, 4)
    inference = writer.write_events(spec.preprocessor.tokenise(map(spec.preprocessor.for_generation, UNSEEN)))
    writer.write_endings(inference, options)
    (own, prompts), stories = given, np.asarray(inference.memory().layout.stories).ravel()
    kept = np.asarray(own.layout.stories)[:, 0] == prompts.stories
    assert kept.sum() == (stories >= 0).sum() and kept.all(axis=1).any()

    prime = jax.jit(decode.prime, static_argnums=(1, 2, 5))
    states = [prime(params, spec.config, "generation_decoder", own, prompts, way)[1] for way in (True, False)]
    np.testing.assert_allclose(*(np.asarray(each)[:4] for each in states), atol=1e-5)


@pytest.fixture(scope="module")
def model(trained):
    return load_model(trained / "model")


def written(predictions):
    return [(prediction.ending, prediction.events, prediction.samples) for prediction in predictions]


def test_the_gold_ending_and_the_labels_change_nothing_that_is_generated(model):
    changed = [dataclasses.replace(s, ending="Night fell.", events=("gum",) * len(s.events)) for s in tiny.STORIES]
    expected = [(story.ending, story.events, ()) for story in tiny.STORIES]
    assert written(model.generate(changed, events="generated", max_new_tokens=CAP)) == expected


def test_samples_depend_on_the_seed_and_not_on_the_neighbours(model):
    sample = functools.partial(model.generate, events="generated", max_new_tokens=CAP, samples=4, temperature=3.0)
    first = sample(tiny.STORIES)
    assert written(sample(tiny.STORIES[::-1])) == written(first)[::-1]
    assert written(sample(tiny.STORIES, seed=1)) != written(first)
    assert all(len(found.samples) == 4 and found.ending in found.samples for found in first)
    assert any(len(set(found.samples)) > 1 for found in first)


def test_a_dev_pass_that_keeps_its_packed_stories_scores_new_weights_as_a_fresh_one(model):
    settings = load_settings("joint", {"decode.batch_size": 2, "decode.max_new_tokens": CAP})
    used, fresh = (dev_pass(model._spec, settings, tiny.STORIES).evaluate for _ in range(2))
    assert used(tiny.params(model._spec.config)) != fresh(model.params) == used(model.params)


def test_an_event_stops_at_the_end_of_the_position_table():
    spec = tiny.spec(teacher=True, max_position_embeddings=16)
    examples = spec.preprocessor.tokenise([spec.preprocessor.for_generation(tiny.STORIES[2])])
    writer = spec.writer(Devices(tiny.params(spec.config), sharding.local_mesh()), DecodeOptions(), 1)
    fed = examples.prompt_lengths + [len(event) - 1 for event in writer.write_events(examples).events]
    assert fed.tolist() == [16, 16, 16]
