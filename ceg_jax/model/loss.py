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


def logits_of(vectors: Array, output_matrix: Array, compute: Compute) -> Array:
    """[..., width] to float32 [..., vocabulary]. BART's logit bias is a constant zero."""
    logits = product("td,vd->tv", vectors.reshape(-1, vectors.shape[-1]), output_matrix, compute, "float32")
    return logits.reshape(*vectors.shape[:-1], -1)


def labelled_logits(vectors: Array, labels: Labels, output_matrix: Array, compute: Compute) -> Array:
    """[packs, labels, vocabulary]"""
    slots = vectors.reshape(len(vectors), -1, vectors.shape[-1])
    return logits_of(jax.vmap(lambda pack, chosen: pack[chosen])(slots, labels.slots), output_matrix, compute)


def token_nats(logits: Array, targets: Array) -> Array:
    """Each target's negative log-likelihood, and 0 for padding."""
    chosen = jnp.take_along_axis(logits, jnp.maximum(targets, 0)[..., None], axis=-1)[..., 0]
    return jnp.where(targets == NOTHING, 0, jax.nn.logsumexp(logits, axis=-1) - chosen)


def token_loss(logits: Array | None, labels: Labels | None) -> TokenLoss | None:
    if logits is None or labels is None:
        return None
    return TokenLoss(token_nats(logits, labels.targets).sum(), token_count(labels))


def token_count(labels: Labels) -> Array:
    return jnp.sum(labels.targets != NOTHING)
