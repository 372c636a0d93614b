"""A whole fit and a whole prediction, each as a list of calls. Start reading the package here.

The estimators and the command line both run these functions, which are not themselves public API. The inference and
regression packages import numba, so they are imported only when a fit starts.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.dataset import Dataset, validate_backend
from hostfactor._data.groups import assign_folds
from hostfactor._data.sample_structure import SampleStructure
from hostfactor._data.view import View
from hostfactor._errors import InputError
from hostfactor._inference import GibbsResult, InferenceResult
from hostfactor._model.alignment import align_training_cohorts, iterate_cohorts
from hostfactor._model.fit_summary import (
    compute_feature_r2,
    compute_training_statistics,
    compute_view_fractions,
    diagnose_fit,
)
from hostfactor._model.fitted_model import FitRecord, FittedModel, PosteriorUncertainty
from hostfactor._model.matching import match_views, select_matching_cohorts
from hostfactor._model.prediction import (
    Prediction,
    add_additive_terms,
    build_designs,
    concatenate_predictions,
    diagnose_samples,
    flag_outliers,
    score_views,
)
from hostfactor._model.prior_knowledge import validate_prior_knowledge
from hostfactor._outcomes import compute_strata, encode_targets, is_binary
from hostfactor._parallel import connect_to_scheduler
from hostfactor._preprocessing.preprocessor import TrainingData
from hostfactor._preprocessing.related_samples import raise_if_groups_are_ambiguous
from hostfactor._progress import ProgressCallback, ignore_progress
from hostfactor._regression.panel_constraints import PanelConstraints, fit_preprocessor, resolve_panel_constraints
from hostfactor._settings import Settings, resolve_settings, uses_gibbs, validate_settings, validate_view_names

if TYPE_CHECKING:
    from hostfactor._regression.fitting import RegressionResult

__all__: list[str] = []

N_THRESHOLD_FOLDS = 5


@dataclass(frozen=True, kw_only=True)
class FactorFit:
    """The first half of a fit, to which one or several outcome models are then fitted.

    Attributes
    ----------
    dataset : Dataset
        The samples and views that the preprocessing could use.
    inference : InferenceResult
    half_loadings : list of array
        The loadings of the split-half fits, if replicability is measured.
    panel_constraints : PanelConstraints or None
    rng : Generator
        In its state after inference. Each outcome model draws from a copy, so all have the same inner folds.
    """

    dataset: Dataset
    inference: InferenceResult
    half_loadings: list[FloatArray]
    panel_constraints: PanelConstraints | None
    rng: np.random.Generator


def fit_model(
    dataset: Dataset,
    settings: Settings,
    progress: ProgressCallback = ignore_progress,
    *,
    measure_replicability: bool = True,
) -> FittedModel:
    """Fit the preprocessing, the factors and the outcome model to `dataset`.

    If `measure_replicability` is false, the split-half fits are skipped and each factor's replicability is NaN.
    """
    validate_fit(dataset, settings)
    with open_backend(settings) as client:
        factor_fit = fit_factors(dataset, settings, client, progress, measure_replicability=measure_replicability)
        return fit_outcome_model(factor_fit, settings, progress)


def fit_factors(
    dataset: Dataset, settings: Settings, client: Any, progress: ProgressCallback, *, measure_replicability: bool
) -> FactorFit:
    """Fit the preprocessing and the factors. `client` is the result of `open_backend`."""
    constraints = resolve_panel_constraints(settings, dataset)
    dataset = dataset.load_for_fit(settings)
    rng = np.random.default_rng(settings.random_state)
    data, dataset = _preprocess(dataset, settings, constraints, client, progress).drop_unusable(dataset)
    inference = _infer_factors(data, settings, client, rng, progress)
    half_loadings = _refit_halves(inference, settings, progress) if measure_replicability else []
    return FactorFit(
        dataset=dataset, inference=inference, half_loadings=half_loadings, panel_constraints=constraints, rng=rng
    )


def fit_outcome_model(factor_fit: FactorFit, settings: Settings, progress: ProgressCallback) -> FittedModel:
    """Regress the outcomes on the factors and the genes, and complete the model with its cohorts and thresholds."""
    from hostfactor._regression.fitting import fit_predictor

    dataset = factor_fit.dataset
    inference = factor_fit.inference
    data = inference.full_data or inference.data
    rng = copy.deepcopy(factor_fit.rng)
    regression = fit_predictor(
        inference, dataset, settings, rng, progress, panel_constraints=factor_fit.panel_constraints
    )
    model = assemble_model(inference, regression, dataset, factor_fit.half_loadings, settings)
    if dataset.cohorts is not None:
        model = align_training_cohorts(model, dataset, data.views)
    if settings.sensitivity or settings.specificity:
        model = _fit_thresholds(model, data.apply_decisions(dataset), data.groups, settings, progress)
    return model


def assemble_model(
    inference: InferenceResult,
    regression: RegressionResult,
    dataset: Dataset,
    half_loadings: list[FloatArray],
    settings: Settings,
) -> FittedModel:
    """Combine the factors and the outcome model, and add the statistics of the training data."""
    from hostfactor._inference.replicability import compute_replicability
    from hostfactor._regression.panel import restrict_model_to_panel

    preprocessor = inference.data.preprocessor
    factors = replace(
        inference.posterior,
        covariate_effects=(preprocessor.covariate_effects - regression.restored_covariate_effects).astype(np.float32),
        replicability=compute_replicability(
            inference.posterior.loadings * preprocessor.feature_sds, half_loadings, inference.posterior.is_guided
        ),
        explained=compute_feature_r2(inference.posterior, inference.operator, inference.data),
    )
    model = FittedModel(
        views=preprocessor.view_transforms,
        factors=factors,
        covariates=preprocessor.covariate_encoders,
        outcomes=regression.outcomes,
        linear_predictor=regression.predictor,
        clinical=regression.clinical,
        kernels=regression.kernels,
        training_statistics=compute_training_statistics(inference.operator, inference.data),
        fit_record=_build_fit_record(inference, regression, dataset, settings),
    )
    model = replace(model, view_fractions=compute_view_fractions(model, inference.operator))
    if inference.gibbs is not None:
        model = _add_posterior_draws(model, inference.gibbs, regression)
    if regression.panel_features is not None:
        model = restrict_model_to_panel(model, regression.panel_features, inference.data.views)
    return model


def predict_samples(
    model: FittedModel,
    views: Sequence[View],
    covariates: Mapping[str, Sequence[Any]] | None = None,
    *,
    scale: str | Mapping[str, str] = "auto",
    check_shift: bool = True,
    signature_only: bool = False,
) -> Prediction:
    """Compute the factor scores and linear predictors of new samples.

    Parameters
    ----------
    views : sequence of View
        In the order of the model's views.
    covariates : mapping, optional
        The values of the covariates and clinical predictors, by name.
    scale : str or mapping
        The declared scale of the values, for all views or by view name.
    check_shift : bool
        If false, the values are known to be on the model's scale, and are neither converted nor tested for a shift.
    signature_only : bool
        If true, the linear predictor omits the clinical and nonlinear terms.
    """
    validate_settings(Settings(scale=scale))
    validate_view_names("scale", scale, model.view_names)
    if check_shift:
        model = select_matching_cohorts(model, views)
    matched_views, match_diagnostics = match_views(model, views)
    designs = build_designs(model, covariates or {}, views[0].n_samples, signature_only=signature_only)
    result, screening = score_views(model, matched_views, designs.covariates, scale if check_shift else None)
    is_outlier = flag_outliers(model, views, result) | screening.is_outlier
    result, additive_terms = add_additive_terms(model, result, designs.predictors, signature_only=signature_only)
    sample_diagnostics = diagnose_samples(model, views, screening, is_outlier)
    return Prediction(
        sample_ids=views[0].get_sample_ids(),
        result=result,
        is_outlier=is_outlier,
        diagnostics=[*match_diagnostics, *designs.diagnostics, *sample_diagnostics],
        shift_description=screening.shift_description,
        additive_terms=additive_terms,
    )


def predict_dataset(model: FittedModel, dataset: Dataset) -> Prediction:
    """Predict training or held-out samples of the study that `model` was fitted to, each on its cohort's scale."""
    dataset = dataset.select_views(model.view_names)
    predictions = []
    rows = []
    for cohort in iterate_cohorts(model, dataset):
        covariates = cohort.dataset.get_covariate_values()
        predictions.append(predict_samples(cohort.model, cohort.dataset.views, covariates, check_shift=False))
        rows.append(cohort.rows)
    return concatenate_predictions(predictions, rows, dataset.get_sample_ids())


def validate_fit(dataset: Dataset, settings: Settings) -> None:
    """Raise an `InputError`, before any computation, if the settings are invalid or cannot be applied here."""
    validate_settings(settings)
    validate_backend(dataset, settings)
    validate_prior_knowledge(dataset.views, settings)
    if uses_gibbs(settings):
        from hostfactor._inference.gibbs import check_dependencies

        check_dependencies(dataset, settings)


@contextmanager
def open_backend(settings: Settings) -> Iterator[Any]:
    """Yield a client of the Dask scheduler in `settings`, or None for a local fit.

    Gibbs sampling runs with one BLAS thread, so that its draws do not depend on the number of cores.
    """
    thread_limit = threadpool_limits(1) if uses_gibbs(settings) else nullcontext()
    with thread_limit, connect_to_scheduler(settings.scheduler) as client:
        yield client


def _preprocess(
    dataset: Dataset, settings: Settings, constraints: PanelConstraints | None, client: Any, progress: ProgressCallback
) -> TrainingData:
    """Fit the preprocessor. A cluster holds the data of a variational fit; a sampler sends it whole chains instead."""
    progress("Preparing the data", 0, None)
    if client is not None and not uses_gibbs(settings):
        dataset = dataset.assign_client(client)
    return fit_preprocessor(dataset, settings, constraints)


def _infer_factors(
    data: TrainingData, settings: Settings, client: Any, rng: np.random.Generator, progress: ProgressCallback
) -> InferenceResult:
    """Infer the factors by Gibbs sampling or by variational inference."""
    if uses_gibbs(settings):
        from hostfactor._inference.gibbs import sample_factors
        from hostfactor._regression.screened_priors import compute_polygenic_variances

        return sample_factors(data, settings, compute_polygenic_variances, progress, client)
    from hostfactor._inference.variational import fit_variational

    return fit_variational(data, settings, rng, progress)


def _refit_halves(inference: InferenceResult, settings: Settings, progress: ProgressCallback) -> list[FloatArray]:
    """Fit the loadings in two halves of the subjects, unless the model will have no factors to compare with them."""
    from hostfactor._inference.replicability import fit_split_halves

    if inference.posterior.n_factors == 0 or settings.panel_size is not None:
        return []
    progress("Refitting halves of the samples", 0, None)
    return fit_split_halves(inference.data, inference.samples, settings, inference.posterior.n_factors)


def _build_fit_record(
    inference: InferenceResult, regression: RegressionResult, dataset: Dataset, settings: Settings
) -> FitRecord:
    """Collect the settings, the convergence history, and the diagnostics of every stage."""
    column_diagnostics = [diagnostic for column in dataset.model_columns for diagnostic in column.diagnostics]
    fit_diagnostics = diagnose_fit(
        n_factors=inference.posterior.n_factors,
        reached_max_factors=inference.reached_max_factors,
        max_factors=settings.max_factors,
        requested_factors=settings.n_factors,
        linear_predictor=regression.predictor,
        clinical=regression.clinical,
        kernels=regression.kernels,
        variables=dataset.get_covariate_values(),
    )
    data = inference.full_data or inference.data
    return FitRecord(
        sample_structure=SampleStructure.from_codes(dataset.get_sample_ids(), data.groups, data.cohorts),
        n_samples=inference.n_samples,
        settings=resolve_settings(settings),
        objective=inference.objective,
        converged=inference.converged,
        diagnostics=[
            *inference.data.preprocessor.diagnostics,
            *inference.diagnostics,
            *column_diagnostics,
            *fit_diagnostics,
        ],
    )


def _add_posterior_draws(model: FittedModel, gibbs: GibbsResult, regression: RegressionResult) -> FittedModel:
    """Add what a Gibbs fit has beyond a variational one: traces, draws for credible intervals, and the IBP summary."""
    uncertainty = PosteriorUncertainty(gibbs.membership, gibbs.score_variance, regression.draws)
    return replace(model, traces=gibbs.traces, uncertainty=uncertainty, ibp=gibbs.ibp)


def _fit_thresholds(
    model: FittedModel, dataset: Dataset, groups: IndexArray | None, settings: Settings, progress: ProgressCallback
) -> FittedModel:
    """Choose each binary outcome's decision threshold from out-of-fold scores, for a sensitivity or specificity."""
    from hostfactor._regression.threshold import select_thresholds

    raise_if_groups_are_ambiguous(model.fit_record.diagnostics)
    progress("Choosing a threshold", 0, None)
    targets = encode_targets(model.outcomes, dataset.outcomes, dataset.n_samples)
    rng = np.random.default_rng(settings.random_state)
    folds = assign_folds(compute_strata(model.outcomes, targets), groups, N_THRESHOLD_FOLDS, rng)
    out_of_fold = _predict_out_of_fold(model, dataset, folds, settings)
    outcomes, diagnostics = select_thresholds(model.outcomes, targets, out_of_fold, settings)
    fit_record = replace(model.fit_record, diagnostics=model.fit_record.diagnostics + diagnostics)
    return replace(model, outcomes=outcomes, fit_record=fit_record)


def _predict_out_of_fold(model: FittedModel, dataset: Dataset, folds: IndexArray, settings: Settings) -> FloatArray:
    """Compute the out-of-fold linear predictors, N x T, of the binary outcomes of `model`. Other tasks get 0.

    Each fold is a whole fit, so that the scores are distributed like those of new samples.
    """
    fold_settings = replace(settings, sensitivity=None, specificity=None, checkpoint=None)
    binary_tasks = {outcome.name: tasks for outcome, tasks in model.outcome_slices if is_binary(outcome)}
    out_of_fold = np.zeros((dataset.n_samples, len(model.task_names)))
    for fold in np.unique(folds):
        train_rows = np.flatnonzero(folds != fold)
        test_rows = np.flatnonzero(folds == fold)
        try:
            fold_model = fit_model(dataset.take_rows(train_rows), fold_settings, measure_replicability=False)
        except InputError as error:
            raise InputError(f"Choosing a threshold needs a fit without a fifth of the samples: {error}") from error
        eta = predict_dataset(fold_model, dataset.take_rows(test_rows)).result.eta
        for outcome, fold_tasks in fold_model.outcome_slices:
            if outcome.name in binary_tasks and is_binary(outcome):
                out_of_fold[test_rows, binary_tasks[outcome.name]] = eta[:, fold_tasks]
    return out_of_fold
