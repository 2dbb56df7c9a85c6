"""What the search may choose from at a step: n-gram blocking and nucleus sampling."""

import jax
import jax.numpy as jnp
from jax import Array

BISECTIONS = 24


def block_repeats(logits: Array, history: Array, length: Array, size: int) -> Array:
    """Bans each token that would repeat an n-gram of history[..., :length]. Padding in the history is negative."""
    starts = history.shape[-1] - size + 1
    if starts <= 0:
        return logits
    recent = jax.lax.dynamic_slice_in_dim(history, length - size + 1, size - 1, axis=-1)
    repeats = (jnp.arange(starts) + size <= length) & (history[..., :starts] >= 0)
    for offset in range(size - 1):
        repeats &= history[..., offset : offset + starts] == recent[..., offset, None]
    banned = jnp.where(repeats, history[..., size - 1 :], logits.shape[-1])
    return jnp.put_along_axis(logits, banned, -jnp.inf, axis=-1, inplace=False, mode="drop")


def nucleus(logits: Array, top_p: float) -> Array:
    """Returns the probabilities of the likeliest tokens that together hold `top_p`; zero for the rest."""
    weights = jax.nn.softmax(logits)
    if top_p == 1:
        return weights

    # Bisecting for the least likely token kept is far cheaper than sorting the vocabulary.
    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        enough = jnp.sum(weights, axis=-1, where=weights >= jnp.exp(middle), keepdims=True) >= top_p
        return jnp.where(enough, middle, low), jnp.where(enough, high, middle)

    high = jnp.zeros_like(weights[..., :1])
    low, _ = jax.lax.fori_loop(0, BISECTIONS, halve, (high + jnp.log((1 - top_p) / weights.shape[-1]), high))
    return jnp.where(weights >= jnp.exp(low), weights, 0)


def sample(logits: Array, seeds: Array, step: Array, top_p: float, temperature: float) -> Array:
    """Returns one token for each row of logits.

    A row's draws depend on its own seed alone: `seeds` is [..., 2] uint32.
    """

    def draw(weights: Array, seed: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), step)
        return jax.random.choice(key, len(weights), p=weights)

    return jnp.vectorize(draw, signature="(v),(s)->()")(nucleus(logits / temperature, top_p), seeds)
