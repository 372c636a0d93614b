"""The steps of a fit that compute a model's summaries of its training data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._data.operator import DataOperator
from hostfactor._data.view import expand_to_features, get_view_widths
from hostfactor._diagnostics import Diagnostic, make_info, make_warning
from hostfactor._model.case_mix import compute_class_variances, compute_marker_weights
from hostfactor._model.fitted_model import FittedModel, TrainingStatistics
from hostfactor._model.linear_predictor import ClinicalTerms, KernelTerm, LinearPredictor
from hostfactor._model.posterior import FactorPosterior
from hostfactor._model.scoring import compute_feature_weights
from hostfactor._outcomes import iter_task_slices
from hostfactor._preprocessing.location_scale import TargetMoments, center_targets, solve_normal_equations
from hostfactor._preprocessing.preprocessor import TrainingData


def compute_feature_r2(posterior: FactorPosterior, operator: DataOperator, subsample: TrainingData) -> FloatArray:
    """Compute each feature's R² under the factor model, over its observed values.

    `operator` is the matrix of `subsample` with its missing values imputed by the factors. Imputed values have no
    residual, so they only have to be left out of the total sum of squares.
    """
    loadings = posterior.loadings
    cross_products, gram = operator.normal_matmat(posterior.compute_score_weights().T)
    total_squares = operator.sum_feature_squares()
    explained_squares = np.einsum("kp,kp->p", loadings, 2 * cross_products.T - gram.astype(np.float32) @ loadings)
    residual_squares = total_squares - explained_squares
    if operator.n_missing.any() or not subsample.layout.presence.all():
        total_squares = subsample.build_operator(in_memory=True).sum_feature_squares()
    unexplained = np.divide(residual_squares, total_squares, out=np.ones(len(total_squares)), where=total_squares > 0)
    return (1 - unexplained).astype(np.float32)


def compute_training_statistics(operator: DataOperator, subsample: TrainingData) -> TrainingStatistics:
    """Summarize the training samples of `subsample`, whose imputed matrix is `operator`."""
    targets = subsample.targets
    moments = TargetMoments.from_targets(targets)
    if targets.size:
        centered = center_targets(targets)
        effects = solve_normal_equations(centered.T @ centered, operator.rmatmat(centered).T)
    else:
        effects = np.zeros((0, operator.n_features))

    groups = subsample.groups
    view_slices = operator.layout.view_slices
    view_mean_weights = expand_to_features(np.diag(1 / get_view_widths(view_slices)), view_slices)
    task_slices = list(iter_task_slices(subsample.preprocessor.outcomes))
    feature_sds = subsample.preprocessor.feature_sds
    marker_weights = [compute_marker_weights(effects[tasks], feature_sds) for _, tasks in task_slices]
    projections = operator.matmat(np.vstack([view_mean_weights, *marker_weights]).T)
    levels, marker_scores = np.hsplit(projections, [len(view_slices)])
    return TrainingStatistics(
        target_mean=moments.mean,
        target_covariance=moments.covariance,
        target_effects=effects.astype(np.float32),
        samples_per_subject=1.0 if groups is None else len(groups) / len(np.unique(groups)),
        level_range=np.array([levels.min(axis=0), levels.max(axis=0)]),
        class_variances=[
            compute_class_variances(outcome, targets[:, tasks], marker_scores[:, tasks])
            for outcome, tasks in task_slices
        ],
    )


def compute_view_fractions(model: FittedModel, operator: DataOperator) -> FloatArray | None:
    """Decompose the training variance of the signature by view, or return None if there is only one view.

    A view's fraction is the covariance of its contribution with the whole signature, over the signature's variance.
    """
    if len(model.views) == 1:
        return None
    weights = compute_feature_weights(model.factors, model.linear_predictor)
    view_masks = expand_to_features(np.eye(len(model.views)), model.view_slices)
    contributions = np.dstack([operator.matmat((weights * mask).T) for mask in view_masks])
    eta = contributions.sum(axis=2)
    covariances = np.einsum("nt,ntv->tv", eta - eta.mean(axis=0), contributions)
    return covariances / np.maximum(covariances.sum(axis=1, keepdims=True), 1e-30)


def diagnose_fit(
    *,
    n_factors: int,
    reached_max_factors: bool,
    max_factors: int,
    requested_factors: int | None,
    linear_predictor: LinearPredictor,
    clinical: ClinicalTerms | None,
    kernels: list[KernelTerm] | None,
    variables: Mapping[str, Sequence[Any]],
) -> list[Diagnostic]:
    """Report a truncated or empty fit, and missing or outlying values among the clinical predictors in `variables`."""
    diagnostics: list[Diagnostic] = []
    if clinical is not None:
        _, diagnostics = clinical.build_design(variables)
    if kernels == []:
        message = "No nonlinear dependence on the networks was found, so the prediction is linear."
        diagnostics.append(make_info("no_nonlinear_term", message))
    if reached_max_factors:
        message = f"The cap of {max_factors} factors was reached. Raise max_factors to allow more."
        diagnostics.append(make_warning("max_factors_reached", message, max_factors=max_factors))
    if n_factors < (requested_factors or 0):
        message = f"n_factors is {requested_factors}, but the samples and features determine only {n_factors} factors."
        diagnostics.append(make_warning("fewer_factors", message, n_factors=n_factors))
    if n_factors == 0 and linear_predictor.n_tasks == 0:
        message = "No factor was found: the genes vary independently of each other."
        diagnostics.append(make_warning("no_factors", message))
    elif n_factors == 0 and not linear_predictor.feature_weights.any():
        message = (
            "No factor and no direct gene effect was found, so the model predicts the class frequencies or the mean."
        )
        diagnostics.append(make_warning("constant_prediction", message))
    return diagnostics
