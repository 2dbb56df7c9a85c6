"""Negative log-likelihood of the labelled tokens."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ceg_jax.data.packing import NOTHING, Labels
from ceg_jax.model.config import Compute
from ceg_jax.model.products import product


@struct.dataclass
class TokenLoss:
    """A sum and a count, not a mean: means of parts do not add up to the mean of the whole."""

    nats: Array
    tokens: Array

    @property
    def mean(self) -> Array:
        return self.nats / jnp.maximum(self.tokens, 1)


@struct.dataclass
class Losses:
    event: TokenLoss | None
    ending: TokenLoss | None

    @property
    def total(self) -> Array:
        return sum((part.mean for part in (self.event, self.ending) if part is not None), jnp.zeros(()))


def logits_of(vectors: Array, output_matrix: Array, compute: Compute, dtype: str = "float32") -> Array:
    """[..., width] to [..., vocabulary]. BART's logit bias is a constant zero."""
    logits = product("td,vd->tv", vectors.reshape(-1, vectors.shape[-1]), output_matrix, compute, dtype)
    return logits.reshape(*vectors.shape[:-1], -1)


def labelled_logits(vectors: Array, labels: Labels, output_matrix: Array, compute: Compute) -> Array:
    """[packs, labels, vocabulary], in the compute type: they are a step's largest array."""
    slots = vectors.reshape(len(vectors), -1, vectors.shape[-1])
    labelled = jax.vmap(lambda pack, chosen: pack[chosen])(slots, labels.slots)
    return logits_of(labelled, output_matrix, compute, compute.dtype)


@jax.custom_jvp
def token_nats(logits: Array, targets: Array) -> Array:
    """Each target's negative log-likelihood in float32, and 0 for padding."""
    return _with_log_total(logits, targets)[0]


@token_nats.defjvp
def _derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Written out, so that the gradient takes one pass over the logits, and no float32 copy of them."""
    logits, targets = primals
    nats, log_total = _with_log_total(logits, targets)
    slope = jnp.exp(logits - log_total[..., None]) - (jnp.arange(logits.shape[-1]) == targets[..., None])
    return nats, jnp.where(targets == NOTHING, 0, (slope * tangents[0]).sum(axis=-1))


def _with_log_total(logits: Array, targets: Array) -> tuple[Array, Array]:
    log_total = jax.nn.logsumexp(logits.astype(jnp.float32), axis=-1)
    rows = logits.reshape(targets.size, -1)
    chosen = rows[jnp.arange(targets.size), targets.ravel()].reshape(targets.shape)
    return jnp.where(targets == NOTHING, 0, log_total - chosen), log_total


def token_loss(logits: Array | None, labels: Labels | None) -> TokenLoss | None:
    if logits is None or labels is None:
        return None
    return TokenLoss(token_nats(logits, labels.targets).sum(), token_count(labels))


def token_count(labels: Labels) -> Array:
    return jnp.sum(labels.targets != NOTHING)
