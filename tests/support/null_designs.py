"""Small simulated studies with or without a signal, for checking the calibration of cross-validation."""

from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from hostfactor import FactorClassifier, cross_validate
from hostfactor._simulation import make_factor_data

DESIGNS = ("balanced", "unbalanced", "grouped", "batched")
N_GENES = 400
N_TEST_SUBJECTS = 2000
N_VISITS = 3


class Study(NamedTuple):
    """The arguments of `fit`."""

    X: np.ndarray
    y: np.ndarray
    groups: np.ndarray | None
    covariates: dict[str, np.ndarray] | None


def simulate_study(design, n_samples, signal, rng):
    """Simulate a training study and a large test set. The signal shifts one factor, or a few genes in no factor."""
    n_visits = N_VISITS if design == "grouped" else 1
    n_subjects = max(n_samples // n_visits, 6)
    n_train = n_subjects * n_visits
    prevalence = 0.2 if design == "unbalanced" else 0.5
    min_cases = 2 if n_subjects > 6 else 3
    n_cases = max(round(n_subjects * prevalence), min_cases)
    y = np.append(rng.permutation(n_subjects) < n_cases, rng.random(N_TEST_SUBJECTS) < 0.5)
    X, _, loadings = make_factor_data(len(y), N_GENES, 4, density=0.15, seed=rng.integers(2**31))
    if rng.random() < 0.5:
        direction = loadings[0]
    else:
        has_no_loading = ~loadings.any(axis=0)
        direction = 0.6 * (np.cumsum(has_no_loading) <= 8) * has_no_loading
    X = X + signal * np.outer(y, direction)

    subjects = np.append(np.repeat(np.arange(n_subjects), n_visits), np.arange(n_subjects, len(y)))
    X = X[subjects]
    y = y[subjects]
    if design == "grouped":
        X += make_factor_data(len(y), N_GENES, 2, density=0.15, seed=rng.integers(2**31)).X
    batch = None
    if design == "batched":
        # The batch agrees with the label for 75% of the training samples, and is independent of it in the test set.
        confounded_batch = y ^ (rng.random(len(y)) < 0.25)
        independent_batch = rng.random(len(y)) < 0.5
        batch = np.where(np.arange(len(y)) < n_train, confounded_batch, independent_batch)
        X += np.outer(batch, rng.normal(0, 0.7, N_GENES))

    def take_rows(rows):
        return Study(
            X=X[rows],
            y=y[rows],
            groups=subjects[rows] if n_visits > 1 else None,
            covariates=None if batch is None else {"batch": batch[rows]},
        )

    return take_rows(slice(n_train)), take_rows(slice(n_train, None))


def evaluate_design(design, n_samples, signal, rng):
    """Cross-validate one simulated study, and compare its AUC and interval with the true AUC."""
    train, test = simulate_study(design, n_samples, signal, rng)
    metrics = cross_validate(FactorClassifier(), **train._asdict(), jobs=1).metrics["y"]
    true_auc = 0.5
    if signal:
        model = FactorClassifier().fit(**train._asdict())
        true_auc = roc_auc_score(test.y, model.decision_function(test.X, test.covariates))
    lower, upper = metrics["auc_interval"]
    return {
        "design": design,
        "samples": n_samples,
        "AUC": metrics["auc"],
        "true": true_auc,
        "too high": lower > true_auc,
        "too low": upper < true_auc,
        "half width": (upper - lower) / 2,
        "error": abs(metrics["auc"] - true_auc),
        "p <= 0.05": metrics.get("p_value", 0) <= 0.05,
    }
