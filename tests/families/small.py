"""GRF, IE+GA and T-CVAE on the tiny stories, with weights that all matter."""

import zlib

import jax
import numpy as np

from ceg_jax.decoding.writer import Devices
from ceg_jax.devices import sharding
from ceg_jax.pipeline.config import load_settings
from ceg_jax.pipeline.experiment import open_run
from ceg_jax.settings import DecodeOptions
from tests import tiny


def spec_of(config, world, changes):
    graph = {} if config.startswith("tcvae") else {"data.graph": world.root / "graph.txt"}
    stories = {"data.stories": world.root / "stories", "data.exclude_eval_stories": False}
    return open_run(load_settings(config, stories | graph | changes)).spec


def weights_of(spec, scale=0.3):
    def drawn(path, shape):
        random = np.random.RandomState(zlib.crc32(jax.tree_util.keystr(path).encode()))  # its stream is frozen
        return (scale * random.standard_normal(shape.shape) + (path[-1].key == "scale")).astype(np.float32)

    return jax.tree.map_with_path(drawn, spec.param_shapes())


def batch_of(spec, stories=tiny.STORIES):
    return spec.packer(spec.examples(stories), len(stories)).batch(np.arange(len(stories)))


def writer_of(spec, params):
    return spec.writer(Devices(params, sharding.local_mesh()), DecodeOptions(), len(tiny.STORIES))


def endings_of(spec, params, **options):
    decoded = writer_of(spec, params).write(tiny.STORIES, [DecodeOptions(max_new_tokens=8, **options)])
    return [(only.samples or [only.ending])[0] for [only], _ in decoded]


def likelihood_of(spec, params):
    """The endings' nats by the search's step function."""
    scores = writer_of(spec, params).likelihoods([(story, [story.ending]) for story in tiny.STORIES])
    return sum(only.nats for [only] in scores)
