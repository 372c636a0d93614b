"""The posterior under the atlas prior, compared with plain Gaussian algebra in the space of the samples."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hostfactor._priors.atlas import AtlasLoadings
from hostfactor._priors.tpbn import TPBNPrior
from hostfactor._settings import Hyperparameters

N_FEATURES = 400
# At this log scale, the sparse deviations are 0 unless the data demand otherwise.
NEGLIGIBLE_LOG_SCALE = -12.0


def make_posterior(X, scores, means, bulk_ratio, log_scale):
    return AtlasLoadings(
        means,
        np.zeros_like(means),
        bulk_ratio=bulk_ratio,
        log_scale=np.full(len(means), log_scale),
        cross_products=(scores.T @ X).astype(np.float32),
        gram=scores.T @ scores,
        prior=TPBNPrior(Hyperparameters()),
    )


@settings(max_examples=20, deadline=None, derandomize=True)
@given(n_samples=st.integers(4, 30), n_factors=st.integers(1, 12), seed=st.integers(0, 99))
def test_bulk_is_integrated_out_exactly(n_samples, n_factors, seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(n_samples, n_factors))
    means = rng.normal(size=(n_factors, N_FEATURES)).astype(np.float32)
    bulk_ratio = rng.uniform(0.01, 0.3, n_factors)
    residuals = rng.uniform(-0.5, 0.5, (n_samples, N_FEATURES))
    X = scores @ means + residuals
    posterior = make_posterior(X, scores, means, bulk_ratio, NEGLIGIBLE_LOG_SCALE)
    explained_squares = posterior.update_posterior(np.ones(N_FEATURES, np.float32))

    whitened = np.linalg.solve(np.eye(n_samples) + scores * bulk_ratio @ scores.T, residuals)
    np.testing.assert_allclose(posterior.loadings, means + bulk_ratio[:, None] * scores.T @ whitened, atol=1e-3)
    expected_squares = np.sum(residuals * whitened, axis=0)
    np.testing.assert_allclose(np.sum(X**2, axis=0) - explained_squares, expected_squares, atol=0.02)


def test_spread_is_learned_per_factor():
    """The first factor equals its mean, and keeps it. The second differs everywhere, and follows the data."""
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(40, 2))
    means = rng.normal(size=(2, N_FEATURES)).astype(np.float32)
    true_loadings = means + np.array([[0], [0.5]]) * rng.normal(size=means.shape)
    X = scores @ true_loadings + rng.normal(size=(40, N_FEATURES))
    posterior = make_posterior(X, scores, means, np.full(2, 0.02), log_scale=-5.0)
    for _ in range(5):
        posterior.update_posterior(np.ones(N_FEATURES, np.float32))
    errors = np.sqrt(np.mean((posterior.loadings - true_loadings) ** 2, axis=1))
    assert errors[0] < 0.04  # Least squares has an error of 0.16.
    assert errors[1] < 0.2  # The mean has an error of 0.5.
