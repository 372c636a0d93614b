"""Fit the outcome model that the settings select, and convert it to the form that a fitted model stores."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._data.dataset import Dataset
from hostfactor._inference import InferenceResult
from hostfactor._inference.supervision import fit_outcome_regressions
from hostfactor._model.linear_predictor import (
    NONLINEAR_TERM,
    ClinicalTerms,
    KernelTerm,
    LinearPredictor,
    TaskDraws,
    compute_additive_terms,
    format_term_name,
)
from hostfactor._outcomes import Outcome
from hostfactor._progress import ProgressCallback, ignore_progress
from hostfactor._regression.ensemble import fit_ensemble
from hostfactor._regression.gaussian_process import add_kernel_terms
from hostfactor._regression.likelihood_summary import LikelihoodSummary
from hostfactor._regression.panel import fit_panel
from hostfactor._regression.panel_constraints import PanelConstraints
from hostfactor._regression.posterior_draws import rescale_draws, summarize_task_posterior
from hostfactor._regression.problem import RegressionProblem, TaskFold
from hostfactor._regression.second_stage import (
    AdditiveModel,
    add_clinical_terms,
    calibrate_outcomes,
    encode_clinical_predictors,
)
from hostfactor._regression.stacking import TaskFits, predict_out_of_fold, stack_members
from hostfactor._settings import Hyperparameters, Settings


class RegressionResult(NamedTuple):
    """The outcome model, as a fitted model stores it."""

    outcomes: list[Outcome]  # Calibrated.
    predictor: LinearPredictor  # In residual form, with its variance fractions.
    restored_covariate_effects: FloatArray  # The part of the covariates' effects on the features due to the outcomes.
    draws: list[TaskDraws]  # Empty without Gibbs sampling.
    first_stage_weights: FloatArray  # T x P: the total feature weights, before any second stage or panel.
    clinical: ClinicalTerms | None = None
    kernels: list[KernelTerm] | None = None
    panel_features: list[int] | None = None


def fit_predictor(
    result: InferenceResult,
    dataset: Dataset,
    settings: Settings,
    rng: np.random.Generator,
    progress: ProgressCallback = ignore_progress,
    *,
    panel_constraints: PanelConstraints | None = None,
    discarded_samples: LikelihoodSummary | None = None,
) -> RegressionResult:
    """Fit the outcome model to the factors in `result`. `dataset` supplies clinical predictors and sample weights.

    A panel needs `panel_constraints`. `discarded_samples` summarizes, per task, the samples that an incremental fit no
    longer holds.
    """
    if not result.data.preprocessor.outcomes:
        return _make_unsupervised_result(result)
    progress("Fitting outcomes", 0, None)
    problem = RegressionProblem.from_inference(
        result,
        sample_weight=dataset.sample_weight,
        has_second_stage=bool(dataset.predictors) or settings.nonlinear,
        discarded_samples=discarded_samples,
    )
    clinical_design = encode_clinical_predictors(dataset.predictors) if dataset.predictors else None

    task_predictors, draws = _fit_first_stage(result, problem, settings, rng)
    first_stage = AdditiveModel.from_linear(LinearPredictor.from_rows(task_predictors))
    model = first_stage
    if clinical_design is not None:
        model = add_clinical_terms(problem, model, clinical_design)
    if settings.nonlinear:
        model = add_kernel_terms(problem, model, rng)
    if problem.has_second_stage:
        draws = rescale_draws(problem, draws, first_stage, model)
    outcomes = calibrate_outcomes(problem, model.linear.intercept, model.out_of_fold)

    panel_features = None
    if settings.panel_size is not None:
        assert panel_constraints is not None
        kernels = model.kernels or []
        panel, panel_features = fit_panel(
            problem.in_memory_problem, model.linear, settings.panel_size, panel_constraints, kernels
        )
        model = replace(model, linear=panel)
    restored_effects: FloatArray = np.zeros(1)
    if problem.has_covariates:
        restored_effects = _estimate_confounded_effects(
            problem, model.linear, first_stage.out_of_fold * model.linear_scale
        )

    clinical_values = np.zeros((problem.n_samples, 0)) if clinical_design is None else clinical_design.values
    model = _decompose_variance(problem.in_memory_problem, model, clinical_values[problem.in_memory_rows])
    return RegressionResult(
        outcomes=outcomes,
        predictor=model.linear,
        restored_covariate_effects=restored_effects,
        draws=draws,
        first_stage_weights=problem.in_memory_problem.compute_total_weights(first_stage.linear),
        clinical=model.clinical,
        kernels=model.kernels,
        panel_features=panel_features,
    )


def _make_unsupervised_result(result: InferenceResult) -> RegressionResult:
    """Return an outcome model with no tasks."""
    n_factors, n_features = result.posterior.loadings.shape
    predictor = LinearPredictor.from_zeros(0, n_factors, n_features).to_residual_form(result.posterior.loadings)
    predictor = replace(predictor, variance_fractions=np.zeros((0, n_factors + 1)))
    return RegressionResult(
        outcomes=[],
        predictor=predictor,
        restored_covariate_effects=np.zeros(1),
        draws=[],
        first_stage_weights=predictor.feature_weights,
    )


def _fit_first_stage(
    result: InferenceResult, problem: RegressionProblem, settings: Settings, rng: np.random.Generator
) -> tuple[list[LinearPredictor], list[TaskDraws]]:
    """Return each task's predictor with its out-of-fold predictions and, after Gibbs sampling, its posterior draws."""
    is_weighted = problem.sample_weight is not None
    # The chains hold no sample out and ignore the sample weights, so a sampled model may need the point estimates too.
    has_gene_effects = settings.joint and settings.direct_genes
    needs_scale = has_gene_effects and not all(likelihood.has_noise for likelihood in problem.likelihoods)
    needs_point_estimates = result.gibbs is None or problem.needs_out_of_fold or is_weighted or needs_scale
    if not needs_point_estimates:
        point_estimates = []
    elif has_gene_effects:
        point_estimates = fit_ensemble(problem, rng)
    else:
        point_estimates = _fit_factor_regressions(problem, settings, rng)
    if result.gibbs is None:
        return point_estimates, []

    posterior_means = []
    draws = []
    for task, task_posterior in enumerate(result.gibbs.tasks):
        point_estimate = point_estimates[task] if point_estimates else None
        posterior_mean, task_draws = summarize_task_posterior(problem, task, task_posterior, point_estimate, rng)
        posterior_means.append(posterior_mean)
        draws.append(task_draws)
    # With sample weights, the chains supply only the uncertainty.
    return (point_estimates if is_weighted else posterior_means), draws


# The variational regression on the scores converges in this many rounds.
N_VARIATIONAL_ROUNDS = 40


def _fit_factor_regressions(
    problem: RegressionProblem, hyperparameters: Hyperparameters, rng: np.random.Generator
) -> list[LinearPredictor]:
    """Regress each task on the scores alone, with the TPBN shrinkage prior. This is the model of the source papers."""
    design = np.hstack([problem.scores, problem.data.design])
    n_factors = problem.posterior.n_factors
    score_covariance = problem.posterior.compute_score_covariance()
    training_masks = problem.make_training_masks(rng)

    def fit_fold(fold: TaskFold) -> LinearPredictor:
        """Return what the regression adds to the fold's null model."""
        predictor = problem.make_zero_predictor()
        if n_factors and len(fold.y):
            regression = fit_outcome_regressions(
                [fold.likelihood], fold.y[:, None], design[fold.mask], hyperparameters, N_VARIATIONAL_ROUNDS
            )
            weights = fold.link_scale * regression.weights[0, :n_factors]
            attenuation = fold.likelihood.compute_attenuation(weights @ score_covariance @ weights)
            predictor.intercept[:] = attenuation * fold.link_scale * regression.intercept - fold.null_intercept
            predictor.factor_weights[:] = attenuation * weights
        return predictor

    predictors = []
    for task, likelihood in enumerate(problem.likelihoods):
        full_fold = TaskFold(problem, task)
        if likelihood.needs_calibration:
            # Stacking a single member fits its scale and intercept to the out-of-fold predictions.
            fold_fits = [fit_fold(TaskFold(problem, task, mask)) for mask in training_masks]
            fits = TaskFits(
                full_fold=full_fold,
                training_masks=training_masks,
                predictors=[LinearPredictor.from_rows(fold_fits)],
                uses_all_features=False,
            )
            predictors += stack_members(problem, predict_out_of_fold(problem, [fits]), prior_weights=np.ones(1))
            continue
        predictor = fit_fold(full_fold)
        out_of_fold = np.zeros((problem.n_samples, 1))
        if problem.needs_out_of_fold:
            for mask in training_masks[:-1]:
                out_of_fold[~mask] = problem.scores[~mask] @ fit_fold(TaskFold(problem, task, mask)).factor_weights.T
        intercept = predictor.intercept + full_fold.null_intercept
        predictors.append(replace(predictor, intercept=intercept, out_of_fold=out_of_fold))
    return predictors


# The outcomes' part of the covariate effects is restored once the squared z-score of η's dependence on the outcome
# exceeds this, and in full at twice this. Restoring a chance dependence would only return batch effects to η.
MIN_SQUARED_Z = 4.0
# This ridge penalty keeps the dependence defined if no samples with equal covariates differ in their outcomes.
SENSITIVITY_PENALTY = 0.1


def _estimate_confounded_effects(
    problem: RegressionProblem, predictor: LinearPredictor, out_of_fold: FloatArray
) -> FloatArray:
    """Estimate the C x P part of the covariates' apparent effects on the features that is due to the outcomes.

    A batch with more cases differs from the others partly because of the disease (confounding), and regressing out the
    batch removes that part too. Including the outcomes in that regression is no remedy: over thousands of features, its
    errors add up to a false signal. So the model is fitted to the plain residuals, and the missing signal is restored
    only along the directions of the linear predictors.
    """
    targets = problem.data.targets
    nuisance = problem.nuisance_design
    is_labeled = ~np.isnan(targets)
    n_tasks = targets.shape[1]
    imbalance = np.zeros((nuisance.shape[1], n_tasks))
    for task, mask in enumerate(is_labeled.T):
        imbalance[:, task] = np.linalg.lstsq(nuisance[mask], targets[mask, task])[0]
    residuals = np.where(is_labeled, targets - nuisance @ imbalance, 0)

    # The change in η per unit of each target, at fixed covariates.
    gram = residuals.T @ residuals + SENSITIVITY_PENALTY * np.eye(n_tasks)
    sensitivity = np.linalg.solve(gram, residuals.T @ out_of_fold)
    null_variance = np.sum(residuals**2, axis=0) * np.var(out_of_fold, axis=0) + 1e-30
    squared_z = np.maximum(np.sum(residuals * out_of_fold, axis=0), 0) ** 2 / null_variance
    sensitivity *= np.clip(squared_z / MIN_SQUARED_Z - 1, 0, 1)

    weights = problem.compute_total_weights(predictor)
    directions = problem.posterior.multiply_by_covariance(weights)
    eta_precision = np.linalg.pinv(directions @ weights.T, rcond=1e-3, hermitian=True)
    return imbalance[1:] @ sensitivity @ eta_precision @ directions


def _decompose_variance(problem: RegressionProblem, model: AdditiveModel, clinical_values: FloatArray) -> AdditiveModel:
    """Convert the linear predictors to residual form, and give each term its fraction of the variance of η.

    A term's fraction is its covariance with η over the variance of η, in the training samples.
    """
    linear, linear_eta = _decompose_linear_variance(problem, model.linear)
    terms = compute_additive_terms(model.clinical, clinical_values, model.kernels, problem.scores, linear.n_tasks).terms
    if not terms:
        return replace(model, linear=linear)

    eta = linear_eta + sum(terms.values())
    eta -= eta.mean(axis=0)
    total_squares = np.maximum(np.sum(eta**2, axis=0), 1e-30)
    fractions = {name: np.sum(eta * term, axis=0) / total_squares for name, term in terms.items()}
    linear_fraction = np.sum(eta * linear_eta, axis=0) / total_squares
    assert linear.variance_fractions is not None
    linear = replace(linear, variance_fractions=linear.variance_fractions * linear_fraction[:, None])

    clinical = model.clinical
    if clinical is not None:
        variable_fractions = [fractions[format_term_name(variable)] for variable in clinical.variables]
        clinical = replace(clinical, variance_fractions=np.column_stack(variable_fractions))
    kernels = model.kernels
    if kernels is not None:
        kernel_fractions = fractions[NONLINEAR_TERM]
        kernels = [replace(kernel, variance_fraction=float(kernel_fractions[kernel.task])) for kernel in kernels]
    return replace(model, linear=linear, clinical=clinical, kernels=kernels)


def _decompose_linear_variance(
    problem: RegressionProblem, predictor: LinearPredictor
) -> tuple[LinearPredictor, FloatArray]:
    """Return `predictor` in residual form with its variance fractions, and its centered η.

    In residual form, what the features predict through their loadings is attributed to the factors.
    """
    loadings = problem.posterior.loadings
    scores = problem.scores
    residual_form = predictor.to_residual_form(loadings)
    indirect_weights = predictor.feature_weights @ loadings.T
    direct_eta = problem.operator.matmat(predictor.feature_weights.T) - scores @ indirect_weights.T
    eta = scores @ residual_form.factor_weights.T + direct_eta
    eta -= eta.mean(axis=0)
    factor_covariances = residual_form.factor_weights * (eta.T @ scores)
    covariances = np.column_stack([factor_covariances, np.sum(eta * direct_eta, axis=0)])
    fractions = covariances / np.maximum(covariances.sum(axis=1, keepdims=True), 1e-30)
    return replace(residual_form, variance_fractions=fractions), eta
