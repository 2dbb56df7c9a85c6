"""One Transformer that is both encoder and decoder, and a latent for the target sentence.

Activations are [1, stories, length, width].
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ceg_jax.nn.dropout import Dropout, dropped
from ceg_jax.nn.layers import KeyValues, attend, layer_norm, linear, new_linear
from ceg_jax.settings import Compute
from ceg_jax.storage.tensors import Params

SENTENCES, PRIOR_WIDTH, NORM_EPSILON, EMBEDDING_DEVIATION = 5, 256, 1e-8, 0.1


class Gaussian(NamedTuple):
    mean: Array  # [..., latent]
    log_variance: Array

    def draw(self, seeds: Array) -> Array:
        """Each row has two random uint32."""
        keys = jax.random.wrap_key_data(seeds.reshape(-1, 2), impl="threefry2x32")
        noise = jax.vmap(functools.partial(jax.random.normal, shape=self.mean.shape[-1:]))(keys)
        return self.mean + jnp.exp(self.log_variance / 2) * noise.reshape(self.mean.shape)

    def divergence_from(self, other: "Gaussian") -> Array:
        ratio, gap = self.log_variance - other.log_variance, jnp.square(self.mean - other.mean)
        return jnp.sum(jnp.exp(ratio) - ratio - 1 + gap * jnp.exp(-other.log_variance), axis=-1) / 2


def random_params(
    key: Array, vocabulary: int, word_width: int, width: int, layers: int, latent: int, *, as_code: bool
) -> Params:
    keys, side = iter(jax.random.split(key, 6 * layers + 13)), (word_width + 1) // 2

    def new(inputs: int, outputs: int, bias: bool = False) -> Params:
        return new_linear(next(keys), inputs, outputs, bias=bias)

    def table(*shape: int) -> Array:
        return EMBEDDING_DEVIATION * jax.random.normal(next(keys), shape)

    def attention() -> Params:
        return {name: new(width, width) for name in ("query", "key", "value", "output")}

    def layer() -> Params:
        norms = {part: {"scale": jnp.ones(width), "bias": jnp.zeros(width)} for part in ("attention", "feed_forward")}
        weights = {"attention": attention(), "up": new(width, 2 * width, True), "down": new(2 * width, width, True)}
        return weights | dict.fromkeys(["norms", "posterior_norms"] if as_code else ["norms"], norms)

    return {
        "embedding": table(vocabulary, word_width),
        "sentences": table(SENTENCES, side),
        "input": new(word_width + 2 * side, width),
        "layers": {str(number): layer() for number in range(layers)},
        "pool": attention() | {"vector": table(width)},
        "posterior": new(width, 2 * latent, not as_code),
        "prior": {"hidden": new(width, PRIOR_WIDTH, True), "output": new(PRIOR_WIDTH, 2 * latent)},
        "combine": new(width + latent, width),
        "output": new(width, vocabulary, True),
    }


@dataclass(frozen=True)
class Tcvae:
    params: Params
    heads: int
    compute: Compute
    dropout: float = 0.0
    key: Array | None = None

    def embed(self, ids: Array, before_ending: Array, positions: Array) -> Array:
        """`before_ending` counts sentences, so that an ending is the fifth in a story of any length."""
        sentences = self.params["sentences"][SENTENCES - 1 - jnp.clip(before_ending, 0, SENTENCES - 1)]
        columns = jnp.arange(side := sentences.shape[-1])
        angles = positions[..., None] / 10_000 ** (2 * (columns // 2) / side)
        waves = jnp.where(columns % 2, jnp.cos(angles), jnp.sin(angles)) * math.sqrt(side) * (positions[..., None] > 0)
        return self._linear(
            self.params["input"], jnp.concatenate([self.params["embedding"][ids], sentences, waves], -1)
        )

    def stack(
        self,
        x: Array,
        mask: Array,
        norms: str = "norms",
        cache: list[KeyValues] | None = None,
        slot: Array | None = None,
    ) -> tuple[Array, list[KeyValues]]:
        """Returns the last states, and each layer's keys and values: x's own, written into `cache` if there is one."""
        written = []
        for number in range(len(self.params["layers"])):
            layer = functools.partial(self._layer, number, norms)
            x, own = (jax.checkpoint(layer) if self.compute.remat else layer)(
                x, mask, cache[number] if cache else None, slot
            )
            written.append(own)
        return x, written

    def prior(self, states: Array, is_context: Array) -> Gaussian:
        hidden = jnp.tanh(self._linear(self.params["prior"]["hidden"], self._pool(states, is_context, "prior")))
        return Gaussian(*jnp.split(self._linear(self.params["prior"]["output"], hidden), 2, axis=-1))

    def posterior(self, x: Array, is_real: Array) -> Gaussian:
        states, _ = self.stack(x, is_real[:, :, None], "posterior_norms")
        pooled = self._pool(states, is_real, "posterior")
        return Gaussian(*jnp.split(self._linear(self.params["posterior"], pooled), 2, axis=-1))

    def logits(self, states: Array, latents: Array) -> Array:
        both = jnp.concatenate([states, latents[:, :, None].repeat(states.shape[2], axis=2)], axis=-1)
        return self._linear(self.params["output"], jnp.tanh(self._linear(self.params["combine"], both)))

    def _layer(
        self, number: int, norms: str, x: Array, mask: Array, cache: KeyValues | None, slot: Array | None
    ) -> tuple[Array, KeyValues]:
        layer = self.params["layers"][str(number)]

        def add(x: Array, branch: Array, part: str) -> Array:
            norm, branch = layer.get(norms, layer["norms"])[part], self._drop(branch, f"{number} {norms} {part}")
            return layer_norm(x + branch, norm["scale"], norm["bias"], NORM_EPSILON)

        own = self._keys_and_values(layer["attention"], x)
        if cache is not None and slot is not None:
            own = cache.write(own, slot)
        x = add(x, self._attend(layer["attention"], x, own, mask), "attention")
        return add(x, self._linear(layer["down"], jax.nn.relu(self._linear(layer["up"], x))), "feed_forward"), own

    def _pool(self, states: Array, visible: Array, place: str) -> Array:
        """Its logits are divided by the root of the whole width, not of a head's."""
        pool = self.params["pool"]
        query = jnp.broadcast_to(pool["vector"] / math.sqrt(self.heads), states[:, :, :1].shape)
        pooled = self._attend(pool, query, self._keys_and_values(pool, states), visible[:, :, None])
        return self._drop(pooled[:, :, 0], place)

    def _keys_and_values(self, attention: Params, x: Array) -> KeyValues:
        return KeyValues(self._by_head(attention["key"], x), self._by_head(attention["value"], x))

    def _attend(self, attention: Params, x: Array, attended: KeyValues, mask: Array) -> Array:
        mixed = attend(self._by_head(attention["query"], x), attended, mask, Dropout(), self.compute)
        return self._linear(attention["output"], mixed.swapaxes(2, 3).reshape(x.shape))

    def _by_head(self, layer: Params, x: Array) -> Array:
        return self._linear(layer, x).astype(self.compute.dtype).reshape(*x.shape[:3], self.heads, -1).swapaxes(2, 3)

    def _drop(self, x: Array, place: str) -> Array:
        return dropped(x, self.key, self.dropout, place)

    def _linear(self, layer: Params, x: Array) -> Array:
        return linear(layer, x, self.compute)
