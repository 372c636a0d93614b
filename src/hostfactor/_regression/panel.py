"""Approximate the linear predictors with a small panel of genes, by forward selection.

The regression target is the full predictor and not the labels, so the selection does not fit the labels' noise
(preconditioning; Paul et al. 2008). A panel is run on another assay, so each gene has a measurement error, as in
errors-in-variables regression. That favors genes with large effects of their own that all platforms measure alike.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.view import View
from hostfactor._errors import InputError
from hostfactor._formatting import format_count, format_items
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.linear_predictor import KernelTerm, LinearPredictor
from hostfactor._model.posterior import FactorPosterior
from hostfactor._preprocessing.view_transform import ViewTransform
from hostfactor._regression.assay_error import AssayError, estimate_assay_error
from hostfactor._regression.panel_constraints import PanelConstraints
from hostfactor._regression.problem import RegressionProblem


class Panel(NamedTuple):
    """A predictor that uses only the selected `features`. Without any signal, their weights are 0 too."""

    predictor: LinearPredictor
    features: list[int]


def fit_panel(
    problem: RegressionProblem,
    predictor: LinearPredictor,
    panel_size: int,
    constraints: PanelConstraints,
    kernels: Sequence[KernelTerm] = (),
) -> Panel:
    """Approximate `predictor` with `panel_size` genes, including the references, under the user's `constraints`."""
    transforms = problem.data.preprocessor.view_transforms
    is_included = []
    is_allowed = []
    for transform in transforms:
        view_constraints = constraints.views[transform.name]
        features = [transform.genes[index] for index in transform.selected_indices]
        unusable_genes = sorted(view_constraints.panel_include.difference(features))
        if unusable_genes:
            raise InputError(
                f"panel_include names {format_items(unusable_genes)}, which is constant or mostly missing."
            )
        is_included += [feature in view_constraints.panel_include for feature in features]
        is_allowed += [view_constraints.is_allowed(feature) for feature in features]
    if not any(is_allowed):
        raise InputError("panel_candidates and panel_exclude leave no gene that varies between the samples.")

    n_references = sum(len(transform.log_transform.reference_indices) for transform in transforms)
    min_size = n_references + max(sum(is_included), 1)
    if panel_size < min_size:
        raise InputError(
            f"panel_size must be at least {min_size}, for {format_count(n_references, 'reference gene')} and "
            f"{format_count(min_size - n_references, 'other gene')}; got {panel_size}."
        )
    return select_panel(
        problem,
        predictor,
        panel_size - n_references,
        kernels,
        error=estimate_assay_error(problem, predictor),
        is_included=np.array(is_included),
        is_allowed=np.array(is_allowed),
    )


def select_panel(
    problem: RegressionProblem,
    predictor: LinearPredictor,
    n_features: int,
    kernels: Sequence[KernelTerm] = (),
    *,
    error: AssayError,
    is_included: BoolArray,
    is_allowed: BoolArray,
) -> Panel:
    """Approximate `predictor` with `n_features` features that all tasks share, by forward selection.

    Each step extends a pivoted Cholesky factorization of the features' covariance, to which that of `error` is
    added. The scores that are the inputs of `kernels` are approximated too.
    """
    target_weights, target_tasks = _build_targets(problem, predictor, kernels)
    target_covariance = _multiply_by_covariance(problem, target_weights)
    target_variance = np.einsum("tp,tp->t", target_covariance, target_weights)
    # Each task counts equally, with all of its targets together.
    task_variance = np.bincount(target_tasks, target_variance)[target_tasks, None] + 1e-12

    residual_variance = _compute_feature_variance(problem) + error.total_variance
    residual_covariance = target_covariance.copy()
    n_candidates = problem.operator.n_features
    cholesky = np.zeros((min(n_features, int(is_allowed.sum())), n_candidates))
    is_available = is_allowed.copy()
    selected: list[int] = []
    for row in cholesky:
        gain = np.sum(residual_covariance**2 / task_variance, axis=0) / np.maximum(residual_variance, 1e-6)
        is_pending = is_available & is_included
        feature = int(np.where(is_pending if is_pending.any() else is_available, gain, -1).argmax())
        column = _multiply_by_covariance(problem, np.eye(1, n_candidates, feature))[0]
        column += error.compute_covariance([feature])[0]
        column -= cholesky[:, feature] @ cholesky
        row[:] = column / np.sqrt(column[feature])
        residual_covariance -= np.outer(residual_covariance[:, feature] / row[feature], row)
        residual_variance -= row**2
        is_available[feature] = False
        selected.append(feature)

    panel_covariance = cholesky[:, selected].T @ cholesky[:, selected]
    cross_covariance = target_covariance[: predictor.n_tasks, selected]
    weights = np.linalg.solve(panel_covariance, cross_covariance.T).T
    # The assumed errors attenuate the weights, so each task is recalibrated for the training assay, which lacks them.
    score_variance = np.sum(
        weights @ (panel_covariance - error.compute_covariance(selected)[:, selected]) * weights, axis=1
    )
    slopes = np.sum(weights * cross_covariance, axis=1) / np.maximum(score_variance, 1e-30)
    feature_weights = np.zeros_like(predictor.feature_weights)
    feature_weights[:, selected] = slopes[:, None] * weights
    return Panel(
        LinearPredictor(predictor.intercept, np.zeros_like(predictor.factor_weights), feature_weights), selected
    )


def _build_targets(
    problem: RegressionProblem, predictor: LinearPredictor, kernels: Sequence[KernelTerm]
) -> tuple[FloatArray, IndexArray]:
    """Return the feature weights of each linear function to approximate, and the task that it belongs to.

    The tasks' predictors come first. The scores of a kernel follow, scaled to the kernel's variance in η.
    """
    weights = problem.compute_total_weights(predictor)
    tasks = np.arange(predictor.n_tasks)
    for kernel in kernels:
        n_inputs = len(kernel.factor_indices)
        sd_per_input = np.std(kernel.compute_basis(problem.scores) @ kernel.weights) / np.sqrt(n_inputs)
        weights = np.vstack([weights, sd_per_input * problem.score_weights[kernel.factor_indices]])
        tasks = np.append(tasks, np.full(n_inputs, kernel.task))
    return weights, tasks


def _multiply_by_covariance(problem: RegressionProblem, vectors: FloatArray) -> FloatArray:
    """Multiply each row by the mean of the sample covariance, which is rank deficient, and the factor model's."""
    sample_products, _ = problem.operator.normal_matmat(vectors.T)
    model_products = problem.posterior.multiply_by_covariance(vectors)
    return (sample_products.T / problem.n_samples + model_products).astype(float) / 2


def _compute_feature_variance(problem: RegressionProblem) -> FloatArray:
    """Compute the diagonal of the covariance that `_multiply_by_covariance` uses."""
    posterior = problem.posterior
    factor_variance = np.sum(posterior.loadings * (posterior.correlation @ posterior.loadings), axis=0)
    model_variance = factor_variance + 1 / posterior.precision
    return (problem.operator.sum_feature_squares() / problem.n_samples + model_variance) / 2


def restrict_model_to_panel(model: FittedModel, features: Sequence[int], views: Sequence[View]) -> FittedModel:
    """Keep only the `features` of a panel, and remove the factors, whose scores need all genes.

    `views` holds the training samples.
    """
    predictor = model.linear_predictor
    assert predictor.variance_fractions is not None
    is_used = np.isin(np.arange(predictor.feature_weights.shape[1]), features)

    no_loadings = model.factors.loadings[:0]
    independent_features = FactorPosterior(
        loadings=no_loadings,
        variance=no_loadings,
        support=no_loadings.astype(bool),
        precision=np.ones(len(is_used)),
        covariate_effects=model.factors.covariate_effects,
        evidence=np.zeros(0),
        correlation=np.eye(0),
        replicability=np.zeros(0),
    )
    panel_predictor = replace(
        predictor,
        factor_weights=np.zeros((predictor.n_tasks, 0)),
        variance_fractions=predictor.variance_fractions.sum(axis=1, keepdims=True),
    )
    panel = replace(model, factors=independent_features, linear_predictor=panel_predictor, panel_factors=model.factors)
    panel = panel.select_genes(is_used)
    if panel.training_statistics is None:
        return panel
    level_ranges = [_compute_level_range(transform, view) for transform, view in zip(panel.views, views, strict=True)]
    statistics = replace(panel.training_statistics, level_range=np.column_stack(level_ranges))
    return replace(panel, training_statistics=statistics)


def _compute_level_range(transform: ViewTransform, view: View) -> FloatArray:
    """Compute the minimum and maximum of the training samples' overall levels, extended to include 0."""
    if not len(transform.selected_indices) or not view.present_mask.any():
        return np.zeros(2)
    batches = view.drop_absent_samples().iter_batches()
    levels = np.concatenate([transform.compute_sample_levels(batch, include_size_factor=True) for batch in batches])
    return np.array([np.fmin.reduce(levels, initial=0), np.fmax.reduce(levels, initial=0)])
