"""The loss as an accelerator computes it."""

import jax
import numpy as np
import scipy.special

from ceg_jax.nn import loss


def test_one_pass_over_the_logits_gives_the_loss_and_its_gradient(monkeypatch):
    monkeypatch.setattr(loss, "on_cpu", lambda: False)
    logits = np.random.default_rng(0).normal(0, [[1], [300], [1], [1]], (4, 1000)).astype(np.float32)
    logits[2, :500], targets = -np.inf, np.array([3, 5, 700, -1])
    log_probs = scipy.special.log_softmax(logits.astype(np.float64), axis=-1)
    np.testing.assert_allclose(loss.token_nats(logits, targets), [*-log_probs[range(3), targets[:3]], 0], rtol=1e-5)
    gradient = jax.grad(lambda logits: loss.token_nats(logits, targets).sum())(logits)
    expected = (np.exp(log_probs) - np.eye(1000)[targets]) * (targets >= 0)[:, None]
    np.testing.assert_allclose(gradient, expected, atol=1e-4)
