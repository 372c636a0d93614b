"""Recovery of synthetic factors in two views, and of synthetic networks from non-Gaussian values.

python -m benchmarks.views_planted
"""

import warnings

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from hostfactor import FactorModel
from hostfactor._simulation import TWO_VIEW_PATTERN, compute_recovery, make_factor_data, make_two_views

SEEDS = range(20, 25)
# Monotone transformations of Gaussian data. The thresholds are in standard deviations.
DISTORTIONS = {
    "skewed": np.exp,
    "zero-inflated": lambda X: np.maximum(X / X.std(axis=0) - 0.7, 0) ** 2,
    "four grades": lambda X: np.digitize(X / X.std(axis=0), [0.5, 1.2, 2]),
    "calls, 8% positive": lambda X: X / X.std(axis=0) > 1.4,
    "calls, 20% positive": lambda X: X / X.std(axis=0) > 0.84,
    "calls, 50% positive": lambda X: X > 0,
}


def measure_two_views(seed):
    """Remove the small view from a third of the samples, and evaluate the scores of the others."""
    views, truth = make_two_views(seed=seed)
    n_true = len(TWO_VIEW_PATTERN)
    complete_rows = slice(len(truth.X) // 3, None)
    views["small"] = views["small"][complete_rows]
    model = FactorModel().fit(views)
    scores = model.transform(views)
    correlation = np.abs(np.corrcoef(truth.scores[complete_rows].T, scores[complete_rows].T))[:n_true, n_true:]
    true_indices, estimated_indices = linear_sum_assignment(-correlation)
    is_active = model.view_variance_.to_numpy()[estimated_indices] > 0
    return {
        "factors": model.n_factors_,
        "with their true views": (is_active == np.array(TWO_VIEW_PATTERN)[true_indices]).all(axis=1).sum(),
        "worst score correlation": correlation[true_indices, estimated_indices].min(),
    }


def compute_support_f1(distort, seed, **settings):
    X, _, loadings = make_factor_data(200, 400, 5, density=0.1, size=(0.5, 1.2), seed=seed)
    model = FactorModel(**settings).fit(distort(X).astype(float))
    return compute_recovery(loadings, model.components_, model.support_).support_f1 if model.n_factors_ else 0.0


def main():
    warnings.simplefilter("ignore")
    print(pd.DataFrame([measure_two_views(seed) for seed in SEEDS]).round(3).to_string())
    for name, distort in DISTORTIONS.items():
        rank_f1 = np.mean([compute_support_f1(distort, seed, likelihood="rank") for seed in SEEDS])
        gaussian_f1 = np.mean([compute_support_f1(distort, seed, likelihood="gaussian", scale="log") for seed in SEEDS])
        print(f"{name}: F1 {rank_f1:.2f} by ranks, {gaussian_f1:.2f} as Gaussian values")


if __name__ == "__main__":
    main()
