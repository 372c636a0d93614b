"""Generators of synthetic data with known factors and outcomes, for tests and benchmarks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from scipy.special import expit

from hostfactor._arrays import BoolArray, FloatArray, IndexArray

# The signal is added to this many rows at a time, so that no second matrix of the size of X is allocated.
CHUNK_ROWS = 64

# For `make_two_views`: three factors are shared, three are private to the large view, and two to the small view.
TWO_VIEW_WIDTHS = (4000, 80)
TWO_VIEW_PATTERN = [[1, 1]] * 3 + [[1, 0]] * 3 + [[0, 1]] * 2

# Each function returns the term that turns the first two rows of X into outliers of one type.
OUTLIER_PERTURBATIONS: dict[str, Callable[[FloatArray, np.random.Generator], Any]] = {
    "strong_noise": lambda X, rng: 5 * rng.normal(size=X[:2].shape),
    "weak_noise": lambda X, rng: rng.normal(size=X[:2].shape),
    "scaled": lambda X, rng: 5 * X[:2],
    "shifted": lambda X, rng: 6,
    "shared_noise": lambda X, rng: 4 * rng.normal(size=X.shape[1]),
    "sparse_spikes": lambda X, rng: 8 * (rng.random(X[:2].shape) < 0.03),
}


class FactorData(NamedTuple):
    """A data matrix, and the scores and loadings that generated it."""

    X: FloatArray
    scores: FloatArray
    loadings: FloatArray


class RecoveryMetrics(NamedTuple):
    """The agreement of estimated factors with the true ones."""

    n_factors: int
    correlation: float
    support_f1: float


def make_factor_data(
    n_samples: int,
    n_genes: int,
    n_factors: int,
    *,
    density: ArrayLike = 0.05,
    size: tuple[float, float] = (0.3, 1.0),
    noise: ArrayLike = 1.0,
    correlation: float = 0.0,
    seed: int = 0,
) -> FactorData:
    """Generate data from a sparse Gaussian factor model.

    Parameters
    ----------
    density : float or array of shape (n_factors,)
        The probability that a loading is nonzero.
    size : (float, float)
        The range of the absolute values of the nonzero loadings.
    noise : float or array of shape (n_genes,)
        The standard deviation of the noise.
    correlation : float
        The correlation between the scores of any two factors.
    """
    rng = np.random.default_rng(seed)
    support = rng.random((n_factors, n_genes)) < np.reshape(density, (-1, 1))
    loadings = _draw_loadings(support, size, rng)
    scores: FloatArray = rng.standard_normal((n_samples, n_factors), dtype=np.float32)
    if correlation:
        score_covariance = correlation + (1 - correlation) * np.eye(n_factors, dtype=np.float32)
        scores = scores @ np.linalg.cholesky(score_covariance).T
    X = rng.standard_normal((n_samples, n_genes), dtype=np.float32)
    X *= np.asarray(noise, np.float32)
    for start in range(0, n_samples, CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        X[rows] += scores[rows] @ loadings
    return FactorData(X, scores, loadings)


def make_factor_data_with_background(
    n_samples: int, n_genes: int, n_factors: int, *, background_sd: float = 0.1, seed: int = 0, **options: Any
) -> FactorData:
    """Generate factor data in which every gene also has a small loading on every factor, as in real data.

    The returned loadings exclude this dense background. `options` are passed to `make_factor_data`.
    """
    X, scores, loadings = make_factor_data(n_samples, n_genes, n_factors, seed=seed, **options)
    background = np.random.default_rng([seed, 2]).normal(0, background_sd, loadings.shape)
    X += scores @ background.astype(np.float32)
    return FactorData(X, scores, loadings)


def make_multiview_data(
    n_samples: int,
    widths: Sequence[int],
    pattern: Sequence[Sequence[int]],
    *,
    densities: Sequence[float],
    seed: int = 0,
    size: tuple[float, float] = (0.5, 1.0),
) -> FactorData:
    """Generate views of the given `widths`, concatenated by columns.

    `pattern[k][v]` is 1 if factor k is active in view v, and `densities[v]` is the density of its loadings there.
    """
    rng = np.random.default_rng([seed, 3])
    is_active = np.repeat(np.array(pattern, bool), widths, axis=1)
    support = is_active & (rng.random(is_active.shape) < np.repeat(densities, widths))
    loadings = _draw_loadings(support, size, rng)
    scores = rng.standard_normal((n_samples, len(pattern)), dtype=np.float32)
    noise = rng.standard_normal((n_samples, sum(widths)), dtype=np.float32)
    return FactorData(scores @ loadings + noise, scores, loadings)


def make_two_views(
    n_samples: int = 200,
    widths: Sequence[int] = TWO_VIEW_WIDTHS,
    seed: int = 0,
    densities: Sequence[float] = (0.05, 0.25),
) -> tuple[dict[str, pd.DataFrame], FactorData]:
    """Generate the views "large" and "small" as DataFrames, with the factors of `TWO_VIEW_PATTERN`."""
    truth = make_multiview_data(n_samples, widths, TWO_VIEW_PATTERN, densities=densities, seed=seed)
    sample_ids = [f"s{index}" for index in range(n_samples)]
    views = {
        "large": pd.DataFrame(truth.X[:, : widths[0]], sample_ids).add_prefix("l"),
        "small": pd.DataFrame(truth.X[:, widths[0] :], sample_ids).add_prefix("s"),
    }
    return views, truth


def make_weak_factor_classification(
    n_samples: int, n_genes: int, *, n_weak_genes: int, size: float, seed: int = 0
) -> tuple[FloatArray, BoolArray]:
    """Generate ten strong factors that are independent of the class, and one weak factor that determines it."""
    rng = np.random.default_rng([seed, 1])
    X = make_factor_data(n_samples, n_genes, 10, seed=seed).X
    weak_scores = rng.standard_normal(n_samples)
    weak_genes = rng.choice(n_genes, n_weak_genes, replace=False)
    X[:, weak_genes] += np.outer(weak_scores, size * rng.choice([-1, 1], n_weak_genes))
    return X, 3 * weak_scores + rng.logistic(size=n_samples) > 0


def make_interaction_classification(n_samples: int, seed: int) -> tuple[FloatArray, BoolArray]:
    """Generate eight factors, and a class that is the sign of the product of two, with 5% of the labels flipped."""
    X, scores, _ = make_factor_data(n_samples, 1000, 8, seed=seed)
    is_flipped = np.random.default_rng([seed, 1]).random(n_samples) < 0.05
    return X, (scores[:, 0] * scores[:, 1] > 0) ^ is_flipped


def make_survival_target(
    risk: FloatArray, rng: np.random.Generator, *, shape: float = 1.5, max_follow_up: float = 3.0
) -> pd.DataFrame:
    """Generate Weibull event times with log hazard ratios `risk`, censored uniformly up to `max_follow_up`."""
    event_times = (rng.standard_exponential(len(risk)) / np.exp(risk)) ** (1 / shape)
    censoring_times = rng.uniform(0, max_follow_up, len(risk))
    return pd.DataFrame({"time": np.minimum(event_times, censoring_times), "event": event_times <= censoring_times})


def compute_true_survival(risk: FloatArray, times: ArrayLike, shape: float = 1.5) -> FloatArray:
    """Compute the survival probabilities, samples by `times`, of the model of `make_survival_target`."""
    return np.exp(-np.outer(np.exp(risk), np.power(times, shape)))


def make_ordinal_target(
    eta: ArrayLike, rng: np.random.Generator, cutpoints: Sequence[float] = (-2.0, 0.0, 1.5)
) -> IndexArray:
    """Generate ordered classes from a proportional odds model with the linear predictor `eta`."""
    cumulative_probabilities = expit(np.array(cutpoints) - np.asarray(eta)[:, None])
    return np.sum(rng.random((len(cumulative_probabilities), 1)) > cumulative_probabilities, axis=1)


def compute_recovery(true_loadings: FloatArray, loadings: FloatArray, support: BoolArray) -> RecoveryMetrics:
    """Match estimated factors to the true ones, and measure their agreement.

    An unmatched true factor counts as a correlation of 0, and lowers the F1 score of the support.
    """
    n_true = len(true_loadings)
    correlation = np.abs(np.corrcoef(true_loadings, loadings)[:n_true, n_true:])
    true_indices, estimated_indices = linear_sum_assignment(-correlation)
    n_true_positives = np.sum((true_loadings[true_indices] != 0) & support[estimated_indices])
    return RecoveryMetrics(
        n_factors=len(loadings),
        correlation=float(correlation[true_indices, estimated_indices].sum() / n_true),
        support_f1=float(2 * n_true_positives / (np.count_nonzero(true_loadings) + support.sum())),
    )


def _draw_loadings(support: BoolArray, size: tuple[float, float], rng: np.random.Generator) -> FloatArray:
    magnitudes = rng.uniform(*size, support.shape)
    signs = rng.choice([-1, 1], support.shape)
    return (support * magnitudes * signs).astype(np.float32)
