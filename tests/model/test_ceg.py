import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

from ceg_jax.batching.batches import Division
from ceg_jax.ceg.batch import PackShape, training_flops
from ceg_jax.settings import MEMORIES
from tests import tiny

ROOMY = PackShape(event_rows=6, event_labels=128, context_tokens=64, ending_tokens=48, text_rows=3, row_length=96)


@functools.cache
def measure(config):
    return jax.jit(functools.partial(tiny.losses, config))


def sums(spec, batch):
    found = measure(spec.config)(tiny.params(spec.config), batch)
    return np.array([(part.nats, part.tokens) for part in (found.event, found.ending) if part])


@pytest.mark.parametrize("memory", MEMORIES)
def test_packing_padding_and_order_do_not_change_a_storys_loss(memory):
    spec = tiny.spec(memory)
    roomy = ROOMY if spec.relations else ROOMY._replace(event_rows=0)
    padded = functools.partial(tiny.batch, spec, division=Division.of(4), shapes=(roomy,))
    alone = sum(sums(spec, padded([story])) for story in tiny.STORIES)
    np.testing.assert_allclose(sums(spec, padded(tiny.STORIES)), alone, rtol=1e-5)
    np.testing.assert_allclose(sums(spec, padded(tiny.STORIES[::-1])), alone, rtol=1e-5)
    np.testing.assert_allclose(sums(spec, tiny.batch(spec, division=Division.of(4, devices=8))), alone, rtol=1e-5)


@pytest.mark.parametrize(("memory", "flows"), [("states", True), ("text", False)])
def test_the_ending_loss_reaches_the_inference_decoder_only_through_states(memory, flows):
    spec = tiny.spec(memory)
    batch = tiny.batch(spec)
    gradients = jax.jit(jax.grad(lambda p: tiny.losses(spec.config, p, batch).ending.mean))(tiny.params(spec.config))
    assert (float(optax.tree.norm(gradients["inference_decoder"])) > 0) == flows


def test_forward_and_reverse_derivatives_of_the_loss_agree():
    spec = tiny.spec()
    params, batch = tiny.params(spec.config), tiny.batch(spec)

    def loss(params):
        return tiny.losses(spec.config, params, batch).total

    gradients = jax.jit(jax.grad(loss))(params)
    _, along_the_gradient = jax.jit(functools.partial(jax.jvp, loss))((params,), (gradients,))
    np.testing.assert_allclose(along_the_gradient, optax.tree.norm(gradients) ** 2, rtol=1e-4)


def test_a_subset_of_relations_keeps_each_event_with_its_own_prompt():
    spec = dataclasses.replace(tiny.spec(), relations=tiny.RELATIONS[2:])
    events = tiny.batch(spec, tiny.STORIES[:1]).events
    sequences = [events.ids[events.layout.segment_ids == number].tolist() for number in range(2)]
    assert spec.tokenizer.decode(sequences) == ["for Ann baked bread they need flour", "for It burned they need air"]
    assert events.layout.segment_ids.max() == 1


def test_the_flops_of_plain_bart_are_six_for_each_weight_and_token():
    spec = tiny.spec("none")
    story = tiny.STORIES[2]
    context, ending = (len(tokens) for tokens in spec.tokenizer.encode([story.context[0], story.ending]))
    per_context_token = 4 * 32 * 32 + 2 * 32 * 48 + 2 * 32 * 32
    per_ending_token = 6 * 32 * 32 + 2 * 32 * 64 + 32 * 512
    expected = 6 * ((context + 2) * per_context_token + (ending + 3) * per_ending_token)
    assert training_flops(spec.config, tiny.batch(spec, [story])) == expected
