"""Alignment of a model to the platform of a cohort, by a location-scale adjustment of each gene.

Each gene has its own offset and scale on a platform, which only a cohort can reveal. The cohort's gene means also
depend on its distribution of outcomes. That is declared in a `TargetPrior`, or else estimated by `case_mix`.

An aligned model holds the result as its transforms, so a later sample's prediction does not depend on any other sample.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.view import View
from hostfactor._diagnostics import make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._model.aligner import CohortAligner, replace_first_outcome
from hostfactor._model.case_mix import estimate_case_mix
from hostfactor._model.fitted_model import AlignmentRecord, FittedModel, TrainingCohort
from hostfactor._model.matching import match_views, validate_coverage
from hostfactor._model.platforms import compute_standardized_moments, restrict_transform
from hostfactor._model.prediction import build_covariate_design, score_views
from hostfactor._model.scoring import ScoredSamples, compute_feature_weights
from hostfactor._outcomes import (
    SURVIVAL,
    CategoricalOutcome,
    Outcome,
    compute_prevalence_moments,
    describe_class_mix,
)
from hostfactor._preprocessing.cohorts import MIN_ALIGNMENT_SAMPLES, CohortView, is_too_small_to_align
from hostfactor._preprocessing.location_scale import TargetMoments
from hostfactor._settings import get_view_value, validate_view_names

# A model of format version 1 cannot estimate a cohort's outcomes, so this fraction of its training variance is added
# to η for the assumption that they are distributed as in training.
ASSUMED_TARGETS_VARIANCE_FRACTION = 0.1
# Predictions are averaged over a normal offset of η. The posterior of a class mix has much mass at single classes,
# which only a normal distribution of more than its variance covers.
OFFSET_VARIANCE_RATIO = 1.25


class TargetPrior(NamedTuple):
    """What is known of a cohort's first outcome. If nothing is, its distribution is estimated from the genes."""

    prevalence: float | Mapping[Any, float] | None = None
    reference: MetadataColumn | None = None  # The outcome of the samples for which it is known.


class AlignedCohort(NamedTuple):
    """One cohort of a dataset, with the model on its platform."""

    rows: IndexArray
    dataset: Dataset
    model: FittedModel


class _CaseMix(NamedTuple):
    """The distribution of a cohort's T targets under which it is aligned."""

    moments: TargetMoments | None  # None if the model does not hold those of training.
    mean_covariance: FloatArray  # (T, T): the uncertainty of an estimated mean.
    description: str  # A clause that names the source of the first outcome's distribution.


def align_model(
    model: FittedModel,
    views: Sequence[View],
    variables: Mapping[str, Sequence[Any]] | None = None,
    prior: TargetPrior | None = None,
    *,
    scale: str | Mapping[str, str] = "auto",
    symbols: Mapping[str, str] | None = None,
) -> FittedModel:
    """Return a copy of `model` for the platform of a new cohort.

    Parameters
    ----------
    model : FittedModel
    views : sequence of View
        The cohort, in the model's order of views.
    variables : mapping, optional
        The values of the covariates, by name.
    prior : TargetPrior, optional
    scale : str or mapping
        The declared scale of the cohort's values, for all views or by view.
    symbols : mapping, optional
        Gene symbols by identifier, in addition to the bundled ones.
    """
    variables = variables or {}
    prior = prior or TargetPrior()
    n_samples = views[0].n_samples
    if prior.reference is not None and len(prior.reference.values) != n_samples:
        raise InputError(
            f"The reference has {len(prior.reference.values):,} values, for {n_samples:,} samples. Use None for the "
            "samples whose outcome is unknown."
        )
    validate_view_names("scale", scale, model.view_names)
    if n_samples < MIN_ALIGNMENT_SAMPLES:
        raise InputError(
            f"An alignment needs a cohort of at least {MIN_ALIGNMENT_SAMPLES} samples, and there are {n_samples}. "
            "Align the model once to a cohort from that platform; it then scores single samples."
        )

    aligner = CohortAligner(model, views, variables, scale, symbols or {})
    recovered_fraction, coverage_diagnostics = validate_coverage(model, aligner.is_present, views, is_aligning=True)
    is_declared = prior.prevalence is not None or prior.reference is not None
    case_mix = _resolve_target_prior(aligner, prior) if is_declared else _estimate_case_mix(aligner)
    aligned = _build_aligned_model(aligner, case_mix.moments)
    matched_views, _ = match_views(aligned, views)
    design, _ = build_covariate_design(aligned, variables, n_samples)
    result, _ = score_views(aligned, matched_views, design, scale=None)
    moments, added_variance = _correct_for_lost_signal(aligner, result, case_mix, can_recenter=prior.reference is None)
    summary = make_info("model_aligned", f"The model was aligned to {n_samples:,} samples, {case_mix.description}.")
    record = AlignmentRecord(
        n_samples=n_samples,
        assumption=case_mix.description,
        recovered_fraction=recovered_fraction,
        added_variance=added_variance,
        diagnostics=[*aligner.diagnostics, *coverage_diagnostics, summary],
    )
    return replace(_build_aligned_model(aligner, moments), alignment=record)


def align_training_cohorts(model: FittedModel, dataset: Dataset, training_views: Sequence[View]) -> FittedModel:
    """Add to `model` the transforms that map the raw values of each cohort of `dataset` to those that it was fitted to.

    `training_views` are the preprocessed views. Nothing is estimated again, because estimates that used the labels
    would make the transforms carry each cohort's case mix.
    """
    cohorts = []
    for name, rows in dataset.get_cohort_rows().items():
        transforms = []
        for training, view, pooled_view in zip(model.views, dataset.views, training_views, strict=True):
            if not (isinstance(pooled_view, CohortView) and training.is_platform_dependent):
                continue
            if name not in pooled_view.cohort_fits:
                continue
            cohort = pooled_view.cohort_fits[name].transform
            cohort_view = cohort.clean_view(view.take_rows(rows))
            transform = restrict_transform(cohort, cohort_view, training, {}, is_panel=model.is_panel)
            pooled_cohort = replace(pooled_view.take_rows(rows).drop_absent_samples(), client=None)
            pooled_mean, pooled_sd = compute_standardized_moments(training, pooled_cohort)
            scale = transform.sd / pooled_sd
            location = transform.mean - pooled_mean * scale
            transforms.append(replace(transform, mean=location, sd=np.where(np.isnan(scale), training.sd, scale)))
        cohorts.append(TrainingCohort(name, len(rows), transforms))
    return replace(model, cohorts=cohorts)


def select_training_cohort(model: FittedModel, name: str) -> FittedModel:
    """Return a copy of `model` that reads every sample on the scale of its training cohort `name`."""
    transforms = {cohort.name: cohort.views for cohort in model.cohorts}
    if not transforms:
        raise InputError(f"The model has one platform, so it has no training cohort {name!r}. Omit the cohort.")
    if name not in transforms:
        raise InputError(
            f"The model has no training cohort {name!r}; it has {format_items(transforms)}. For samples from "
            "elsewhere, use --align."
        )
    return model.replace_views(transforms[name])


def iterate_cohorts(model: FittedModel, dataset: Dataset) -> Iterator[AlignedCohort]:
    """Yield each cohort of `dataset` with the model on its platform. A new cohort is aligned without its labels."""
    if dataset.cohorts is None:
        yield AlignedCohort(np.arange(dataset.n_samples), dataset, model)
        return
    training_transforms = {cohort.name: cohort.views for cohort in model.cohorts}
    scale = {name: get_view_value("scale", model.fit_record.settings["scale"], name) for name in model.view_names}
    for name, rows in dataset.get_cohort_rows().items():
        cohort = _take_cohort(model, dataset, rows)
        if name in training_transforms:
            cohort_model = model.replace_views(training_transforms[name])
        else:
            try:
                cohort_model = align_model(model, cohort.views, cohort.get_covariate_values(), scale=scale)
            except InputError as error:
                raise InputError(f"In cohort {name!r}: {error}") from error
        yield AlignedCohort(rows, cohort, cohort_model)


def get_reference_column_names(model: FittedModel) -> list[str]:
    """Return the metadata columns of the first outcome, which reference samples have values for."""
    _require_outcome(model)
    return model.outcomes[0].column_names


def parse_reference(model: FittedModel, values_by_name: Mapping[str, Sequence[Any]]) -> MetadataColumn:
    """Parse the reference samples' values of the columns that `get_reference_column_names` lists."""
    return model.outcomes[0].parse_labels(values_by_name)


def _require_outcome(model: FittedModel) -> None:
    if not model.outcomes:
        raise InputError("The model has no outcome, so it takes no prevalence and no reference samples.")


def _take_cohort(model: FittedModel, dataset: Dataset, rows: IndexArray) -> Dataset:
    """Take the samples at `rows`, and mark as absent each view that too few of them have for an alignment."""
    cohort = dataset.take_rows(rows)
    views = [
        view.mark_absent() if transform.is_platform_dependent and is_too_small_to_align(view) else view
        for transform, view in zip(model.views, cohort.views, strict=True)
    ]
    return replace(cohort, views=views)


def _estimate_case_mix(aligner: CohortAligner) -> _CaseMix:
    """Estimate the distribution of each outcome without labels."""
    model = aligner.model
    statistics = model.training_statistics
    n_tasks = len(model.task_names)
    mean_covariance = np.zeros((n_tasks, n_tasks))
    description = "assuming that they are a mix of people like that in training"
    if statistics is None or not model.outcomes:
        return _CaseMix(moments=None, mean_covariance=mean_covariance, description=description)

    mean = statistics.target_mean.copy()
    covariance = statistics.target_covariance.copy()
    for index, (outcome, tasks) in enumerate(model.outcome_slices):
        effects = statistics.target_effects[tasks].astype(float)
        other_effects = np.delete(statistics.target_effects, tasks, axis=0)
        summary = aligner.build_profile(effects, other_effects)
        if summary is None:
            continue
        profile, genes = summary
        training = TargetMoments(statistics.target_mean[tasks], statistics.target_covariance[tasks, tasks])
        class_variances = None if statistics.class_variances is None else statistics.class_variances[index]
        posterior = estimate_case_mix(outcome, training, effects[:, genes], profile, class_variances)
        mean[tasks] = posterior.moments.mean
        covariance[tasks, tasks] = posterior.moments.covariance
        mean_covariance[tasks, tasks] = posterior.mean_covariance
        if tasks.start == 0:
            description = _describe_estimate(outcome, mean[tasks], mean_covariance[tasks, tasks])
    return _CaseMix(TargetMoments(mean, covariance), mean_covariance, description)


def _describe_estimate(outcome: Outcome, mean: FloatArray, mean_covariance: FloatArray) -> str:
    standard_error = np.sqrt(mean_covariance.diagonal().max())
    if isinstance(outcome, CategoricalOutcome):
        class_mix = describe_class_mix(outcome, mean)
        return f"with a {class_mix} that was estimated from the genes, with a standard error of {standard_error:.0%}"
    quantity = "mean risk" if outcome.kind == SURVIVAL else f"mean of {outcome.name}"
    return f"with a {quantity} that was estimated from the genes"


def _resolve_target_prior(aligner: CohortAligner, prior: TargetPrior) -> _CaseMix:
    """Derive the cohort's target moments from a declared prevalence or from reference samples."""
    model = aligner.model
    statistics = model.training_statistics
    if prior.prevalence is not None and prior.reference is not None:
        raise InputError("Specify prevalence or reference samples, not both.")
    _require_outcome(model)
    if statistics is None:
        raise InputError(
            "A model of format version 1 does not hold its class frequencies. Fit it again to use a prevalence or "
            "reference samples."
        )
    outcome, tasks = model.outcome_slices[0]
    if prior.reference is None:
        stated = compute_prevalence_moments(outcome, statistics.target_mean[tasks], prior.prevalence)
        moments = replace_first_outcome(statistics.target_moments, stated.mean, stated.covariance)
        return _CaseMix(moments, np.zeros_like(moments.covariance), f"given their {stated.description}")

    rows = np.flatnonzero(prior.reference.observed_mask)
    if not rows.size:
        raise InputError(f"No reference sample has a known {outcome.name!r}.")
    moments = aligner.estimate_target_moments(statistics, outcome.encode_targets(prior.reference)[rows], rows)
    assumption = f"by {rows.size:,} of known {outcome.name}"
    distribution = describe_class_mix(outcome, moments.mean[tasks])
    if distribution:
        assumption += f", which point to a {distribution}"
    return _CaseMix(moments, np.zeros_like(moments.covariance), assumption)


def _correct_for_lost_signal(
    aligner: CohortAligner, result: ScoredSamples, case_mix: _CaseMix, *, can_recenter: bool
) -> tuple[TargetMoments | None, FloatArray]:
    """Return the moments at which to center the genes, and the variance that the alignment adds to each task's η.

    If η varies less in the aligned cohort's `result` than the training data predict, the signature has lost that
    information on this platform. A nominal outcome is then recentered if `can_recenter`, and any other outcome gets the
    lost variance. The uncertainty of the case mix is an unknown offset of η, whose variance is always added.
    """
    model = aligner.model
    weights = compute_feature_weights(model.factors, model.linear_predictor)
    training_variance = np.sum(weights * model.covariance_factors.multiply_by_covariance(weights), axis=1)
    observed_variance = result.eta.var(axis=0) + result.variance.mean(axis=0)
    statistics = model.training_statistics
    if case_mix.moments is None or statistics is None:
        lost_variance = np.maximum(training_variance - observed_variance, 0)
        return None, lost_variance + ASSUMED_TARGETS_VARIANCE_FRACTION * training_variance

    eta_effects = statistics.target_effects @ weights.T
    training_between_variance = _compute_quadratic_forms(eta_effects, statistics.target_covariance)
    within_variance = np.maximum(training_variance - training_between_variance, 0)
    expected_variance = within_variance + _compute_quadratic_forms(eta_effects, case_mix.moments.covariance)
    # The effects were estimated from the training samples, so they can imply more than the variance of new samples.
    optimism = np.maximum(training_between_variance / np.maximum(training_variance, 1e-30), 1)
    lost_variance = np.maximum(expected_variance / optimism - observed_variance, 0)

    offset_effects = statistics.target_effects @ aligner.compute_aligned_weights().T
    offset_variance = _compute_quadratic_forms(offset_effects, case_mix.mean_covariance)
    mean = case_mix.moments.mean.copy()
    for outcome, tasks in model.outcome_slices:
        if can_recenter and isinstance(outcome, CategoricalOutcome):
            retained_fraction = observed_variance[tasks].sum() / np.maximum(expected_variance[tasks].sum(), 1e-30)
            lost_fraction = max(1 - float(retained_fraction), 0)
            step = _compute_recentering_step(outcome, mean[tasks], result.eta[:, tasks], offset_effects[tasks, tasks])
            # The square keeps the step small for a deficit that the uncertainty of the case mix can explain.
            mean[tasks] = np.clip(mean[tasks] + lost_fraction**2 * step, 0, 1)
            lost_variance[tasks] = 0
            offset_variance[tasks] *= OFFSET_VARIANCE_RATIO
    return case_mix.moments._replace(mean=mean), lost_variance + offset_variance


def _compute_recentering_step(
    outcome: CategoricalOutcome, fractions: FloatArray, eta: FloatArray, eta_effects: FloatArray
) -> FloatArray:
    """Compute the change of the mean targets that moves the mean of the N x T `eta` to the log odds of `fractions`.

    Those log odds are the best prediction without any signal. The centers of the classes in training are far apart, so
    a cohort that is placed between them, and varies little, would otherwise get the nearest class in every sample.
    """
    smoothed = (len(eta) * fractions + 1 / 2) / (len(eta) + 1)
    eta_change = outcome.likelihood.eta_scale * np.log(smoothed / (1 - smoothed)) - eta.mean(axis=0)
    if len(fractions) > 1:
        # Only the differences between the classes' η affect the prediction.
        eta_effects = eta_effects - eta_effects.mean(axis=1, keepdims=True)
    return eta_change @ np.linalg.pinv(eta_effects, rcond=1e-3)


def _compute_quadratic_forms(coefficients: FloatArray, covariance: FloatArray) -> FloatArray:
    """Compute the variance of each column's combination of variables that have this `covariance`."""
    return np.sum(coefficients * (covariance @ coefficients), axis=0)


def _build_aligned_model(aligner: CohortAligner, moments: TargetMoments | None) -> FittedModel:
    aligned = aligner.build_model(moments)
    return _marginalize_absent_genes(aligned) if aligned.is_panel else aligned


def _marginalize_absent_genes(panel: FittedModel) -> FittedModel:
    """Drop the genes that the platform lacks from a panel, and project their weights onto the remaining genes."""
    is_present = ~np.isnan(panel.gene_means)
    if is_present.all():
        return panel
    predictor = panel.linear_predictor
    covariance = panel.covariance_factors.multiply_by_covariance(np.eye(len(is_present))[is_present])
    weights = np.zeros_like(predictor.feature_weights)
    weights[:, is_present] = np.linalg.solve(covariance[:, is_present], covariance @ predictor.feature_weights.T).T
    return replace(panel, linear_predictor=replace(predictor, feature_weights=weights)).select_genes(is_present)
