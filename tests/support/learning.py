"""Simulated outcomes with a sparse, dense or factor signal, for learning curves."""

from typing import NamedTuple

import numpy as np

from hostfactor._simulation import make_factor_data

N_GENES = 2000
N_FACTORS = 10
N_TEST_SAMPLES = 4000


class TrainTestSplit(NamedTuple):
    X_train: np.ndarray
    y_train: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


def split_samples(X, y, n_train):
    """Use the first `n_train` samples for training, and the others for testing."""
    return TrainTestSplit(X_train=X[:n_train], y_train=y[:n_train], X_test=X[n_train:], y_test=y[n_train:])


def simulate_outcome(n_samples, signal, explained_fraction, is_binary, seed, *, n_causal=15):
    """Simulate genes from a factor model, and an outcome whose signal has `explained_fraction` of its variance.

    `signal` is "sparse" (`n_causal` genes), "dense" (all genes) or "factors" (three factors). A binary outcome is the
    sign of the continuous one.
    """
    rng = np.random.default_rng([seed, n_samples])
    X, scores, _ = make_factor_data(n_samples + N_TEST_SAMPLES, N_GENES, N_FACTORS, seed=rng.integers(2**31))
    weights = rng.standard_normal(N_GENES, np.float32)
    if signal == "sparse":
        weights[n_causal:] = 0
    eta = scores[:, :3] @ weights[:3] if signal == "factors" else X @ weights
    y = eta / eta.std() + rng.normal(0, np.sqrt(1 / explained_fraction - 1), len(X))
    if is_binary:
        y = y > 0
    return split_samples(X, y, n_samples)


def make_linear_data(n_samples, n_genes, n_causal):
    """Simulate a linear outcome with R² = 0.9, and 1,500 test samples."""
    rng = np.random.default_rng(0)
    X = make_factor_data(n_samples + 1500, n_genes, 4, density=0.1).X
    eta = X[:, :n_causal] @ rng.normal(size=n_causal)
    y = eta / eta.std() + rng.normal(0, 1 / 3, len(X))
    return split_samples(X, y, n_samples)
