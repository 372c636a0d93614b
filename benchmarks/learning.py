"""Measure learning curves: held-out R² or AUC against tuned ridge and lasso regressions, as the sample size grows.

python -m benchmarks.learning [--samples 200 1000 5000] [--seed 0] [--cache DIRECTORY]
"""

import argparse
import itertools
import time
import warnings

import numpy as np
import pandas as pd
from joblib import Memory
from sklearn.linear_model import LassoCV, RidgeCV
from sklearn.metrics import r2_score, roc_auc_score

from hostfactor import FactorClassifier, FactorRegressor
from tests.support.learning import simulate_outcome

SIGNALS = ("sparse", "dense", "factors")
EXPLAINED_FRACTIONS = (0.5, 0.9)


def compute_score(y, predictions):
    """Compute the AUC of a binary outcome, or the R² of a continuous one."""
    if y.dtype == bool:
        return roc_auc_score(y, predictions)
    return r2_score(y, predictions)


def score_baselines(**case):
    """Score ridge and lasso regressions on one case of `simulate_outcome`.

    They also fit binary outcomes by least squares, which for normal features ranks the samples as logistic regression
    does, in far less time.
    """
    data = simulate_outcome(**case)
    mean = data.X_train.mean(axis=0)
    sd = data.X_train.std(axis=0)
    X_train = (data.X_train - mean) / sd
    X_test = (data.X_test - mean) / sd
    models = {"ridge": RidgeCV(np.geomspace(1, 1e6, 25)), "lasso": LassoCV(alphas=30, eps=3e-3, cv=5, tol=1e-3)}
    scores = {}
    for name, model in models.items():
        model.fit(X_train, data.y_train.astype(np.float32))
        scores[name] = compute_score(data.y_test, model.predict(X_test))
    return scores


def score_hostfactor(**case):
    """Score hostfactor on one case of `simulate_outcome`, and measure the CPU time of its fit."""
    data = simulate_outcome(**case)
    model = FactorClassifier() if case["is_binary"] else FactorRegressor()
    start_time = time.process_time()
    model.fit(data.X_train, data.y_train)
    seconds = time.process_time() - start_time
    predictions = model.decision_function(data.X_test) if case["is_binary"] else model.predict(data.X_test)
    return {"hostfactor": compute_score(data.y_test, predictions), "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[200, 1000, 5000])
    parser.add_argument(
        "--explained", type=float, nargs="+", default=EXPLAINED_FRACTIONS, help="the signal's fraction of the variance"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", help="a directory that caches the baselines' scores for the next run")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    score_baselines_cached = Memory(arguments.cache, verbose=0).cache(score_baselines)
    rows = {}
    for key in itertools.product(arguments.samples, SIGNALS, arguments.explained, (False, True)):
        case = dict(zip(("n_samples", "signal", "explained_fraction", "is_binary"), key, strict=True))
        case["seed"] = arguments.seed
        rows[key] = score_baselines_cached(**case) | score_hostfactor(**case)
    table = pd.DataFrame(rows).T
    table["lead"] = table["hostfactor"] - table[["ridge", "lasso"]].max(axis=1)
    print(table.rename_axis(["samples", "signal", "explained", "class"]).round(3).to_string())


if __name__ == "__main__":
    main()
