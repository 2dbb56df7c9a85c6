import jax
import numpy as np

from ceg_jax.nn.kernels.residual_norm import EPSILON
from ceg_jax.nn.layers import standardise


def test_the_written_out_derivative_equals_the_automatic_one():
    rows = np.random.default_rng(0).normal(2, 3, (3, 8)).astype(np.float32)
    expected = jax.jacrev(lambda x: jax.nn.standardize(x, epsilon=EPSILON))(rows)
    np.testing.assert_allclose(jax.jacrev(standardise)(rows, EPSILON), expected, atol=1e-5)
