"""The summary of the samples that an incremental fit has discarded, with a row per task.

Each sample is expanded once, around the predictor at the time when it leaves the reservoir. The summary is in the
coordinates of one preprocessor, and is converted when a restart fits another.
"""

import numpy as np

from hostfactor._arrays import FloatArray, to_float32
from hostfactor._inference import InferenceResult
from hostfactor._likelihoods import NUISANCE_PRIOR_SD
from hostfactor._outcomes import iter_task_slices
from hostfactor._outcomes.base import ContinuousOutcome
from hostfactor._preprocessing.preprocessor import Preprocessor, TrainingData
from hostfactor._regression.conjugate_gradient import DerivativeSums
from hostfactor._regression.likelihood_summary import LikelihoodSummary, SampleSet
from hostfactor._regression.problem import RegressionProblem, build_nuisance_design
from hostfactor._regression.solvers import fit_ridge


def summarize_discarded(
    result: InferenceResult, discarded: TrainingData, feature_weights: FloatArray
) -> LikelihoodSummary:
    """Expand the likelihood of `discarded` around the T x P `feature_weights`.

    The anchor's intercept and covariate effects are fitted to the samples of `result`.
    """
    problem = RegressionProblem.from_inference(result)
    eta = problem.operator.matmat(feature_weights.T)
    nuisance_coefficients = [
        fit_ridge(fold.link, fold.y, fold.nuisance, offset=eta[fold.mask, fold.task])
        for fold in problem.make_full_folds()
    ]
    anchor = np.hstack([feature_weights, NUISANCE_PRIOR_SD * np.array(nuisance_coefficients)])
    samples = SampleSet(
        result.posterior.impute_operator(discarded.build_operator()),
        build_nuisance_design(discarded),
        [likelihood.link for likelihood in problem.likelihoods],
        targets=discarded.targets,
        weights=np.ones_like(discarded.targets),
    )
    return samples.summarize(to_float32(anchor))


def convert_summary(summary: LikelihoodSummary, source: Preprocessor, target: Preprocessor) -> LikelihoodSummary:
    """Convert `summary` from the standardized features and targets of `source` to those of `target`.

    A feature that `source` lacks gets an anchor and a gradient of 0, and a task that it lacks gets an empty summary.
    """
    return _convert_tasks(_convert_features(summary, source, target), source, target)


def _convert_features(summary: LikelihoodSummary, source: Preprocessor, target: Preprocessor) -> LikelihoodSummary:
    """Convert the columns of `summary`. The covariates' columns are reset to 0 if their levels have changed."""
    source_keys = _list_feature_keys(source)
    target_keys = _list_feature_keys(target)
    _, source_columns, target_columns = np.intersect1d(source_keys, target_keys, return_indices=True)
    source_means, source_sds = _get_feature_scaling(source)[:, source_columns]
    target_means, target_sds = _get_feature_scaling(target)[:, target_columns]
    # Each source feature is feature_shift + feature_scale × the target feature.
    feature_scale = target_sds / source_sds
    feature_shift = (target_means - source_means) / source_sds

    n_source_features = len(source.feature_sds)
    n_features = len(target.feature_sds)
    anchor = np.zeros((len(summary.anchor), n_features + 1 + len(target.covariate_effects)), np.float32)
    gradient = np.zeros_like(anchor)
    source_weights = summary.anchor[:, source_columns]
    intercept_gradient = summary.gradient[:, n_source_features, None]
    anchor[:, target_columns] = source_weights * feature_scale
    gradient[:, target_columns] = summary.gradient[:, source_columns] - intercept_gradient * feature_shift
    gradient[:, target_columns] /= feature_scale
    has_same_covariates = [encoder.levels for encoder in source.covariate_encoders] == [
        encoder.levels for encoder in target.covariate_encoders
    ]
    n_kept = anchor.shape[1] - n_features if has_same_covariates else 1
    anchor[:, n_features:][:, :n_kept] = summary.anchor[:, n_source_features:][:, :n_kept]
    gradient[:, n_features:][:, :n_kept] = summary.gradient[:, n_source_features:][:, :n_kept]
    anchor[:, n_features] += source_weights @ feature_shift
    return LikelihoodSummary(anchor, gradient, summary.sums)


def _convert_tasks(summary: LikelihoodSummary, source: Preprocessor, target: Preprocessor) -> LikelihoodSummary:
    """Convert the rows of `summary`. Each task of `target` is an affine function of one of `source`, or is new."""
    source_rows = {name: row for row, name in enumerate(source.task_names)}
    rows = np.array([source_rows.get(name, 0) for name in target.task_names])
    is_known = np.array([name in source_rows for name in target.task_names])
    source_means, source_sds = _get_target_scaling(source)
    target_means, target_sds = _get_target_scaling(target)
    task_scale = to_float32(is_known * source_sds[rows] / target_sds)
    anchor = task_scale[:, None] * summary.anchor[rows]
    anchor[:, len(target.feature_sds)] += is_known * (source_means[rows] - target_means) / target_sds
    sums = DerivativeSums(
        curvature=is_known * summary.sums.curvature[rows],
        squared_curvature=is_known * summary.sums.squared_curvature[rows],
        absolute_gradient=task_scale * summary.sums.absolute_gradient[rows],
        squared_gradient=task_scale**2 * summary.sums.squared_gradient[rows],
    )
    return LikelihoodSummary(anchor, task_scale[:, None] * summary.gradient[rows], sums)


def _list_feature_keys(preprocessor: Preprocessor) -> list[str]:
    """Identify each feature by its view, its input column and the scale on which it is read."""
    return [
        f"{transform.name}:{transform.scale}:{index}"
        for transform in preprocessor.view_transforms
        for index in transform.selected_indices
    ]


def _get_feature_scaling(preprocessor: Preprocessor) -> FloatArray:
    """Return the means and the standard deviations that standardize the features, as two rows."""
    return np.hstack([[transform.mean, transform.sd] for transform in preprocessor.view_transforms])


def _get_target_scaling(preprocessor: Preprocessor) -> FloatArray:
    """Return the means and the standard deviations that standardize the tasks' targets, as two rows."""
    scaling = np.tile([[0.0], [1.0]], len(preprocessor.task_names))
    for outcome, tasks in iter_task_slices(preprocessor.outcomes):
        if isinstance(outcome, ContinuousOutcome):
            scaling[:, tasks.start] = outcome.mean, outcome.sd
    return scaling
