import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ceg_jax.decoding import rules
from ceg_jax.decoding import search as module
from ceg_jax.decoding.search import Items, recurrent, search

END, A, B, C = 2, 3, 4, 5
Strategy = functools.partial(module.Strategy, end=END)


@functools.partial(jax.jit, static_argnums=3)
def search_chain(transitions, starts, limits, strategy):
    """Searches a Markov chain. A step's state is the token that was fed to it."""
    seeds = jnp.stack([jnp.arange(len(starts), dtype=jnp.uint32)] * 2, axis=-1)
    items = Items(starts[None, :, None], limits[None], seeds[None])
    found = search(lambda cache, last, *_: (jnp.log(transitions)[last], last, cache), (), items, strategy)
    return found.tokens[0], found.lengths[0], found.states[0]


def paths(transitions, strategy, starts=(0,), limits=None):
    limits = limits or [strategy.max_new_tokens] * len(starts)
    tokens, lengths, states = jax.device_get(search_chain(transitions, np.array(starts), np.array(limits), strategy))
    found = [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]
    for start, path, fed in zip(starts, found, states, strict=True):
        assert fed[: len(path)].tolist() == [start, *path][:-1]
    return found


def chain(**rows):
    transitions = np.full((6, 6), 1e-9)
    for source, targets in rows.items():
        for target, probability in targets.items():
            transitions[{"start": 0, "a": A, "b": B, "c": C}[source], target] = probability
    return transitions


def random_chain(seed):
    return np.random.default_rng(seed).dirichlet(np.ones(6), size=6)


LOOPING = next(seed for seed in itertools.count() if END not in random_chain(seed).argmax(axis=1))


def test_beam_search_finds_the_best_path_where_greedy_does_not():
    trap = chain(start={A: 0.6, B: 0.4}, a={END: 0.4, B: 0.3, C: 0.3}, b={END: 0.9, C: 0.1}, c={END: 1})
    assert paths(trap, Strategy(4, length_penalty=0)) == [[A, END]]  # 0.24
    assert paths(trap, Strategy(4, beams=2, length_penalty=0)) == [[B, END]]  # 0.36


@given(st.integers(0, 10_000))
def test_enough_beams_find_the_best_of_all_paths(seed):
    transitions = random_chain(seed)
    every = [p for n in (1, 2, 3) for p in itertools.product(range(6), repeat=n) if END not in p[:-1]]
    whole = [path for path in every if path[-1] == END or len(path) == 3]
    best = max(whole, key=lambda path: np.log(transitions[(0, *path[:-1]), path]).sum())
    assert paths(transitions, Strategy(3, beams=32, length_penalty=0)) == [list(best)]


@given(st.integers(0, 10_000), st.lists(st.tuples(st.integers(0, 5), st.integers(0, 24)), min_size=38, max_size=38))
@example(LOOPING, [(n % 6, 24 - n % 7) for n in range(38)])  # all outlast the early steps, so there are four parts
def test_each_item_follows_its_own_path_to_its_own_limit_while_the_batch_narrows(seed, items):
    transitions = random_chain(seed)

    def walk(token, limit):
        path = []
        while len(path) < limit and END not in path:
            path.append(token := int(transitions[token].argmax()))
        return path

    assert paths(transitions, Strategy(24), *zip(*items, strict=True)) == [walk(*item) for item in items]


def test_a_banned_token_is_never_chosen_and_the_end_waits_for_the_fewest_tokens():
    hasty = chain(start={END: 0.5, A: 0.3, B: 0.2}, a={END: 1}, b={END: 1})
    for beams in (1, 2):
        assert paths(hasty, Strategy(3, beams, 0)) == [[END]]
        assert paths(hasty, Strategy(3, beams, 0, min_new_tokens=1)) == [[A, END]]
        assert paths(hasty, Strategy(3, beams, 0, min_new_tokens=1, banned=(A,))) == [[B, END]]


@jax.jit
def search_with_a_memory(transitions):
    """The state is the token before the last."""
    items = Items(jnp.zeros((1, 1, 1), int), jnp.full((1, 1), 4), jnp.zeros((1, 1, 2), jnp.uint32))
    step = recurrent(lambda before, last: (jnp.log(transitions)[before, last], last))
    return search(step, jnp.zeros((1, 1, 64), int), items, Strategy(4, beams=64, length_penalty=0, banned=(END,)))


@given(st.integers(0, 10_000))
def test_a_recurrent_state_follows_its_beam(seed):
    transitions = np.random.default_rng(seed).dirichlet(np.ones(5), size=(5, 5))
    every = itertools.product((0, 1, A, B), repeat=4)
    best = max(every, key=lambda path: np.log(transitions[(0, 0, *path[:2]), (0, *path[:3]), path]).sum())
    assert search_with_a_memory(transitions).tokens[0, 0].tolist() == list(best)


def test_blocking_stops_a_loop():
    loop = chain(start={A: 1}, a={B: 0.9, END: 0.1}, b={A: 1})
    assert paths(loop, Strategy(6)) == [[A, B, A, B, A, B]]
    assert paths(loop, Strategy(6, no_repeat_ngram=2)) == [[A, B, A, END]]


@given(st.integers(0, 10_000), st.sampled_from([0.1, 0.5, 0.9]))
def test_the_nucleus_is_the_fewest_likeliest_tokens_that_hold_top_p(seed, top_p):
    weights = np.random.default_rng(seed).dirichlet(np.full(50, 0.3)) + 1e-9
    ranked = np.argsort(-weights)
    expected = ranked[: np.searchsorted(np.cumsum(weights[ranked]), top_p) + 1]
    assert set(np.flatnonzero(jax.jit(rules.nucleus, static_argnums=1)(np.log(weights), top_p))) == set(expected)


def test_samples_follow_the_nucleus():
    drawn = paths(chain(start={A: 0.6, B: 0.3, C: 0.1}), Strategy(1, top_p=0.85), starts=[0] * 3000)
    assert drawn.count([A]) / 3000 == pytest.approx(2 / 3, abs=0.03)
    assert drawn.count([A]) + drawn.count([B]) == 3000
