"""`linear_cross_entropy` in NumPy and float64, and problems to try it on."""

import jax
import numpy as np
import pytest

import mircuda_jax as mx
from mircuda_jax._loss import chunks
from support.arrays import F32, f64, normal


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    """At most 48 tokens on each device."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "chunk_tokens", lambda *_: 48)
        yield
    jax.clear_caches()


def problem(rng, tokens=(131,), width=64, vocabulary=203, dtype=F32):
    """`x`, `w`, a bias, labels of which some are ignored, and a cotangent for each token."""
    labels = np.where(rng.random(tokens) < 0.2, -100, rng.integers(0, vocabulary, tokens))
    x, w = normal(rng, *tokens, width, dtype=dtype), normal(rng, width, vocabulary, dtype=dtype) / 8
    bias, g = normal(rng, vocabulary, dtype=F32), normal(rng, *tokens, dtype=F32)
    return x, w, bias, labels.astype(np.int32), g


def loss_step(tied=False, **keywords):
    """Gives the loss and its three gradients. If `tied`, the weight comes and goes as `[V, K]`."""

    def step(x, w, bias, labels, g):
        def loss(x, w, bias):
            return mx.linear_cross_entropy(x, w.T if tied else w, labels, bias=bias, **keywords)

        losses, pull_back = jax.vjp(loss, x, w, bias)
        return losses, *pull_back(g)

    return step


def expected_step(
    x, w, bias, labels, g, reduction="none", soft_cap=None, label_smoothing=0.0, z_loss=0.0
):
    vocabulary, live = w.shape[1], (labels >= 0) & (labels < w.shape[1])
    x, w = np.where(live[..., None], f64(x), 0), f64(w)
    z = x @ w + (0 if bias is None else f64(bias))
    z = soft_cap * np.tanh(z / soft_cap) if soft_cap else z
    total = np.logaddexp.reduce(z, -1, keepdims=True)
    targets = (1 - label_smoothing) * (labels[..., None] == np.arange(vocabulary))
    targets += label_smoothing / vocabulary
    losses = (targets * np.where(targets > 0, total - z, 0)).sum(-1) + z_loss * total[..., 0] ** 2
    losses = np.where(live, losses, np.where(labels == -100, 0, np.nan))
    dz = np.exp(z - total) * (1 + 2 * z_loss * total) - targets
    dz *= 1 - (z / soft_cap) ** 2 if soft_cap else 1
    count = max((labels != -100).sum(), 1) if reduction == "mean" else 1
    dz *= np.where(live, f64(g) / count, 0)[..., None]
    tokens = list(range(labels.ndim))
    losses = losses if reduction == "none" else losses.sum() / count
    return losses, dz @ w.T, np.tensordot(x, dz, (tokens, tokens)), dz.sum(tuple(tokens))
