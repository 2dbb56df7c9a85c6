"""Starting the weights that neither BART nor an earlier model provides."""

import logging

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from ceg_jax.errors import UserError
from ceg_jax.families.ceg.config import ModelConfig
from ceg_jax.families.ceg.model import param_shapes, random_params
from ceg_jax.nn.tensors import Params

log = logging.getLogger(__name__)


def completed_params(config: ModelConfig, start: Params, seed: int) -> Params:
    """Returns the model's weights: each is taken from `start` if it is there, and otherwise from its initialiser."""
    shapes, weights = flatten_dict(param_shapes(config), sep="/"), flatten_dict(start, sep="/")
    for name in sorted(shapes.keys() & weights.keys()):
        if (found := weights[name].shape) != (wanted := shapes[name].shape):
            raise UserError(f"The weights {name} have shape {wanted}, but {found} in the model that they start from.")
    if new := sorted(shapes.keys() - weights.keys()):
        log.info("These weights are new, and start from their initialisers: %s.", ", ".join(new))

        @jax.jit  # so that the other weights are never drawn
        def initialise(key: jax.Array) -> Params:
            drawn = flatten_dict(random_params(config, key), sep="/")
            return {name: drawn[name] for name in new}

        weights |= jax.device_get(initialise(jax.random.key(seed)))
    return unflatten_dict({name: weights[name] for name in shapes}, sep="/")
