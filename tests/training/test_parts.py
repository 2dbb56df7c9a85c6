"""Hosts that each build a part of a batch, against one host that builds it whole."""

import functools

import jax
import numpy as np
import pytest

from benchmarks.workload import synthetic
from ceg_jax.batching.batches import Batches, Division
from ceg_jax.ceg.batch import EventPacker, training_flops
from ceg_jax.devices import sharding
from ceg_jax.training.input import placed_batches
from tests import tiny

HOSTS = 4


@pytest.mark.parametrize("outliers", [False, True], ids=["usual", "no shape holds some"])
def test_the_hosts_parts_make_up_the_whole_batch_and_its_cost(monkeypatch, outliers):
    # The last step has two stories, so two hosts have none.
    batches = Batches(EventPacker(synthetic(8 * 48 + 2, 100), Division.of(8, HOSTS)), batch_size=8, epochs=2, seed=0)
    batches.shapes = batches.shapes[:2] if outliers else batches.shapes
    steps, cost = range(3, batches.steps + 1), functools.partial(training_flops, tiny.spec().config)
    monkeypatch.setattr(jax, "process_count", lambda: HOSTS)
    monkeypatch.setattr(sharding, "place_own_packs", lambda batch, mesh: batch)

    def on_host(host, gather):
        monkeypatch.setattr(sharding, "own_packs", lambda packs, mesh: slice(host, host + 1))
        monkeypatch.setattr("ceg_jax.devices.hosts.gather", gather)
        return list(placed_batches(batches, steps, None, cost))

    sent = [[] for _ in range(HOSTS)]
    for host in range(HOSTS):  # once to hear what each sends, and then with the others' messages
        on_host(host, lambda message, host=host: sent[host].append(message) or [message])
    assert any(len({shape for shape, _ in step}) > 1 for step in zip(*(host[0] for host in sent), strict=True))
    built = [on_host(host, lambda _, each=zip(*sent, strict=True): next(each)) for host in range(HOSTS)]  # noqa: B008

    for step, *hosts in zip(steps, *built, strict=True):
        joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *(batch for batch, _ in hosts))
        jax.tree.map(np.testing.assert_array_equal, joined, batches[step])
        assert [total for _, total in hosts] == [cost(batches[step])] * HOSTS
