"""Elastic net and ridge baselines on a model's genes, scale and covariates, with nested cross-validation."""

import threading
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.dataset import Dataset
from hostfactor._data.groups import assign_folds
from hostfactor._likelihoods import NUISANCE_PRIOR_SD, Likelihood
from hostfactor._model.alignment import iterate_cohorts
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.prediction import standardize_like_training
from hostfactor._model.tables import build_outcome_columns
from hostfactor._outcomes import compute_strata, encode_targets, fit_outcome, get_likelihoods
from hostfactor._preprocessing.covariates import build_design_matrix
from hostfactor._regression.solvers import compute_derivatives, compute_log_likelihood, fit_ridge

N_INNER_FOLDS = 5
N_PENALTIES = 20
# The number of iteratively reweighted least squares (IRLS) steps at each penalty.
N_IRLS_STEPS = 2
MIN_IRLS_WEIGHT = 1e-3
# A feature whose gradient is below this fraction of the L1 penalty is screened out of an IRLS step.
SCREENING_FRACTION = 0.9

# `warnings.catch_warnings` swaps global state, so folds on different threads must not use it at the same time.
_warning_filter_lock = threading.Lock()


class PenaltyPath(NamedTuple):
    """The elastic net mixing parameter and the candidate penalties, relative to the largest gradient at zero."""

    l1_ratio: float
    penalties: FloatArray


# The path starts at the penalty that selects no gene, and ends at a hundredth of it.
ELASTIC_NET_PATH = PenaltyPath(l1_ratio=0.5, penalties=np.geomspace(2, 0.02, N_PENALTIES))
RIDGE_PATH = PenaltyPath(l1_ratio=1e-6, penalties=np.geomspace(100, 0.001, N_PENALTIES))


def predict_elastic_net(model: FittedModel, train: Dataset, test: Dataset) -> pd.DataFrame:
    """Fit an elastic net to `train`, on the genes and scale of `model`, and tabulate its predictions for `test`."""
    X_train = _standardize_features(model, train)
    X_test = _standardize_features(model, test)
    return _predict_baseline(model, train, X_train, X_test, ELASTIC_NET_PATH)


def predict_ridge(model: FittedModel, train: Dataset, test: Dataset) -> pd.DataFrame:
    """Run ridge regression on the principal components, which gives the same predictions with fewer features."""
    X_train = _standardize_features(model, train)
    principal_axes = np.linalg.svd(X_train, full_matrices=False).Vh.T
    X_train = X_train @ principal_axes
    X_test = _standardize_features(model, test) @ principal_axes
    return _predict_baseline(model, train, X_train, X_test, RIDGE_PATH)


def _standardize_features(model: FittedModel, dataset: Dataset) -> FloatArray:
    """Standardize the genes and remove the covariate effects as `model` does. Missing values become 0."""
    features = np.empty((dataset.n_samples, len(model.gene_means)))
    for cohort in iterate_cohorts(model, dataset):
        features[cohort.rows] = np.hstack(
            [standardize_like_training(cohort.model, index, view) for index, view in enumerate(cohort.dataset.views)]
        )
    features -= build_design_matrix(model.covariates, dataset) @ model.factors.covariate_effects
    return np.nan_to_num(features, copy=False)


def _predict_baseline(
    model: FittedModel, train: Dataset, X_train: FloatArray, X_test: FloatArray, path: PenaltyPath
) -> pd.DataFrame:
    """Fit a penalized regression to each task, and tabulate its predictions for `X_test`."""
    outcomes = [fit_outcome(column) for column in train.outcomes]
    targets = encode_targets(outcomes, train.outcomes, train.n_samples)
    rng = np.random.default_rng(model.fit_record.settings["random_state"])
    inner_folds = assign_folds(compute_strata(outcomes, targets), train.get_group_codes(), N_INNER_FOLDS, rng)
    nuisance_design = NUISANCE_PRIOR_SD * np.insert(build_design_matrix(model.covariates, train), 0, 1, axis=1)
    task_predictions = []
    for likelihood, y in zip(get_likelihoods(outcomes), targets.T, strict=True):
        is_labeled = ~np.isnan(y)
        # As in the main model, the covariates are fitted first, and predictions are made at their mean.
        covariate_coefficients = fit_ridge(likelihood, y[is_labeled], nuisance_design[is_labeled])[1:]
        task = _BaselineTask(
            likelihood=likelihood,
            X=X_train[is_labeled],
            y=y[is_labeled],
            offset=nuisance_design[is_labeled, 1:] @ covariate_coefficients,
        )
        task_predictions.append(_predict_at_best_penalty(task, inner_folds[is_labeled], path, X_test))
    eta = np.column_stack(task_predictions)
    return pd.DataFrame(build_outcome_columns(outcomes, eta, np.zeros_like(eta)))


class _BaselineTask(NamedTuple):
    """A generalized linear model of `y` on the features `X`, with a fixed `offset` in its linear predictor."""

    likelihood: Likelihood
    X: FloatArray
    y: FloatArray
    offset: FloatArray


def _predict_at_best_penalty(
    task: _BaselineTask, folds: IndexArray, path: PenaltyPath, X_test: FloatArray
) -> FloatArray:
    """Select the penalty with the highest out-of-fold log likelihood, refit to all samples, and predict η."""
    likelihood, X, y, offset = task
    penalties = path.penalties * np.abs((y - y.mean()) @ X).max() / len(y)
    losses = np.zeros(len(penalties))
    for fold in np.unique(folds):
        is_test = folds == fold
        train_task = task._replace(X=X[~is_test], y=y[~is_test], offset=offset[~is_test])
        eta = offset[is_test] + _predict_along_path(train_task, path.l1_ratio, penalties, X[is_test])
        losses -= compute_log_likelihood(likelihood, y[is_test], eta, smoothing=0).sum(axis=1)
    return _predict_along_path(task, path.l1_ratio, penalties[: losses.argmin() + 1], X_test)[-1]


def _predict_along_path(task: _BaselineTask, l1_ratio: float, penalties: FloatArray, X_test: FloatArray) -> FloatArray:
    """Fit the regularization path with warm starts, and predict η for `X_test` with a row per penalty.

    scikit-learn's logistic elastic net takes minutes on such data, so its least squares solver is used in IRLS.
    """
    likelihood, X, y, offset = task
    coefficients = np.zeros(X.shape[1])
    eta = np.zeros(len(y))
    predictions = []
    for penalty in penalties:
        for _ in range(N_IRLS_STEPS):
            gradient, curvature = compute_derivatives(likelihood, y, offset + eta, smoothing=0)
            weights = np.maximum(curvature, MIN_IRLS_WEIGHT)
            working_response = eta + gradient / weights
            feature_means = weights @ X / weights.sum()
            response_mean = np.average(working_response, weights=weights)
            residuals = working_response - response_mean - (X @ coefficients - feature_means @ coefficients)
            feature_gradients = (weights * residuals) @ X / len(y)
            is_near_entry = np.abs(feature_gradients) >= SCREENING_FRACTION * l1_ratio * penalty
            active = np.flatnonzero((coefficients != 0) | is_near_entry)
            if active.size:
                sqrt_weights = np.sqrt(weights)
                coefficients[active] = _solve_elastic_net(
                    np.asfortranarray((X[:, active] - feature_means[active]) * sqrt_weights[:, None]),
                    (working_response - response_mean) * sqrt_weights,
                    l1_ratio=l1_ratio,
                    penalty=penalty,
                    initial_coefficients=coefficients[active],
                )
            intercept = response_mean - feature_means @ coefficients
            eta = intercept + X @ coefficients
        predictions.append(intercept + X_test @ coefficients)
    return np.array(predictions)


def _solve_elastic_net(
    X: FloatArray, y: FloatArray, *, l1_ratio: float, penalty: float, initial_coefficients: FloatArray
) -> FloatArray:
    """Solve one least squares elastic net by coordinate descent. `X` must be in Fortran order."""
    from sklearn.exceptions import ConvergenceWarning  # Only the baselines need this slow import.
    from sklearn.linear_model import enet_path

    # Early stopping is harmless on a path, because the next step continues from this solution.
    with _warning_filter_lock, warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        _, coefficient_path, _ = enet_path(
            X,
            y,
            l1_ratio=l1_ratio,
            alphas=[penalty],
            coef_init=initial_coefficients,
            precompute=False,
            check_input=False,
            tol=1e-3,
        )
    return coefficient_path[:, 0]
