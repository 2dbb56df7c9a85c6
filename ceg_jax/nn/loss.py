"""A loss as named terms, and the negative log-likelihood of labelled tokens."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ceg_jax.batching.packing import NOTHING, Labels
from ceg_jax.errors import UserError
from ceg_jax.nn.cpu import on_cpu
from ceg_jax.nn.ops import MASKED, einsum, take_each
from ceg_jax.settings import Compute


@struct.dataclass
class Term:
    """One part of a loss. A sum and a count, not a mean: means of parts do not add up to the mean of the whole."""

    sum: Array
    count: Array

    @property
    def mean(self) -> Array:
        return self.sum / jnp.maximum(self.count, 1)

    @property
    def nats(self) -> Array:
        return self.sum

    @property
    def tokens(self) -> Array:
        return self.count


@struct.dataclass
class Losses:
    """What the Python API returns."""

    terms: dict[str, Term]
    weights: dict[str, Any]

    @property
    def total(self) -> Array:
        return weighted_total(self.terms, self.weights)

    @property
    def event(self) -> Term | None:
        return self.terms.get("event")

    @property
    def ending(self) -> Term | None:
        return self.terms.get("ending")


def weighted_total(terms: dict[str, Term], weights: dict[str, Any]) -> Array:
    """Returns the objective. A term that has no weight weighs 1."""
    if unknown := weights.keys() - terms.keys():
        raise UserError(f"There is a weight for {min(unknown)!r}, but the loss's terms are {', '.join(terms)}.")
    return sum((weights.get(name, 1) * term.mean for name, term in terms.items()), jnp.zeros(()))


def logits_of(vectors: Array, output_matrix: Array, compute: Compute, dtype: str = "float32") -> Array:
    """Maps [..., width] to [..., vocabulary]."""
    logits = einsum("td,vd->tv", vectors.reshape(-1, vectors.shape[-1]), output_matrix, compute, dtype)
    return logits.reshape(*vectors.shape[:-1], -1)


def labelled_logits(vectors: Array, labels: Labels, output_matrix: Array, compute: Compute) -> Array:
    """Returns [packs, labels, vocabulary], in the compute type: they are a step's largest array."""
    labelled = take_each(vectors.reshape(len(vectors), -1, vectors.shape[-1]), labels.slots)
    return logits_of(labelled, output_matrix, compute, compute.dtype)


@jax.custom_jvp
def token_nats(logits: Array, targets: Array) -> Array:
    """Returns each target's negative log-likelihood in float32, and 0 for padding."""
    return _with_log_total(logits, targets)[0]


@token_nats.defjvp
def _derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Written out, so that the gradient takes one pass over the logits, and no float32 copy of them."""
    logits, targets = primals
    nats, log_total = _with_log_total(logits, targets)
    slope = jnp.exp(logits - log_total[..., None]) - (jnp.arange(logits.shape[-1]) == targets[..., None])
    return nats, jnp.where(targets == NOTHING, 0, (slope * tangents[0]).sum(axis=-1))


def _with_log_total(logits: Array, targets: Array) -> tuple[Array, Array]:
    log_total = _logsumexp(logits.astype(jnp.float32))
    rows = logits.reshape(targets.size, -1)
    chosen = rows[jnp.arange(targets.size), targets.ravel()].reshape(targets.shape)
    return jnp.where(targets == NOTHING, 0, log_total - chosen), log_total


def _logsumexp(logits: Array) -> Array:
    """An accelerator finds the maximum and the sum in one pass. A CPU's loops are vectorised only for plain sums."""
    if on_cpu():
        return jax.nn.logsumexp(logits, axis=-1)

    def merged(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
        shrink = jnp.exp(-jnp.abs(one[0] - other[0]))
        total = jnp.where(one[0] >= other[0], one[1] + other[1] * shrink, one[1] * shrink + other[1])
        return jnp.maximum(one[0], other[0]), total

    terms = jnp.maximum(logits, MASKED), jnp.ones_like(logits)
    highest, total = jax.lax.reduce(terms, (jnp.float32(MASKED), jnp.float32(0)), merged, [logits.ndim - 1])
    return highest + jnp.log(total)


def token_loss(logits: Array, targets: Array) -> Term:
    """Cross-entropy. `logits` is [..., vocabulary], and a target of -1 is padding."""
    return Term(token_nats(logits, targets).sum(), jnp.sum(targets != NOTHING))


def smoothed_loss(logits: Array, targets: Array, smoothing: float) -> Term:
    """Spreads this share of each target over the whole vocabulary, as PyTorch does."""
    plain = token_loss(logits, targets)
    if not smoothing:
        return plain
    logits = logits.astype(jnp.float32)
    spread = jnp.where(targets == NOTHING, 0, jax.nn.logsumexp(logits, axis=-1) - logits.mean(axis=-1))
    return Term((1 - smoothing) * plain.sum + smoothing * spread.sum(), plain.count)
