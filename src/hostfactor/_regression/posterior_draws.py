"""Convert the Gibbs draws of each task's regression to a predictor, and to the draws that a model stores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from hostfactor._arrays import FloatArray
from hostfactor._inference import TaskPosterior
from hostfactor._model.linear_predictor import (
    LinearPredictor,
    TaskDraws,
)
from hostfactor._regression.problem import RegressionProblem
from hostfactor._regression.second_stage import (
    AdditiveModel,
)

# A model stores this many posterior draws, so that 20 lie beyond each end of a 90% credible interval.
N_STORED_DRAWS = 400


def summarize_task_posterior(
    problem: RegressionProblem,
    task: int,
    posterior: TaskPosterior,
    point_estimate: LinearPredictor | None,
    rng: np.random.Generator,
) -> tuple[LinearPredictor, TaskDraws]:
    """Convert one task's Gibbs draws to a predictor, and to thinned draws of the deviations from that predictor.

    `point_estimate` supplies the out-of-fold predictions, and the scale of a likelihood that needs calibration. It also
    sets the scale of the mean, but not of the draws, for classes with gene effects. The prior of those effects has seen
    the labels, so the posterior is about equally confident whether the signal is strong or absent.
    """
    likelihood = problem.likelihoods[task]
    mean = LinearPredictor(posterior.intercept, posterior.score_weights[None], posterior.feature_weights[None])
    if likelihood.needs_calibration or (mean.feature_weights.any() and not likelihood.has_noise):
        assert point_estimate is not None
        design = np.column_stack([np.ones(problem.n_samples), _predict_task(problem, mean)])
        shift, mean_scale = np.linalg.lstsq(design, _predict_task(problem, point_estimate))[0]
    else:
        shift = 0.0
        # Averaging the draws' predictions attenuates their mean η.
        mean_scale = likelihood.compute_attenuation(np.float64(posterior.eta_variance))
    draw_scale = mean_scale if likelihood.needs_calibration else 1.0
    predictor = LinearPredictor(
        intercept=shift + mean_scale * mean.intercept,
        factor_weights=mean_scale * mean.factor_weights,
        feature_weights=(mean_scale * mean.feature_weights).astype(np.float32),
        out_of_fold=np.zeros((problem.n_samples, 1)) if point_estimate is None else point_estimate.out_of_fold,
    )

    draw_indices = np.linspace(0, len(posterior.deviations) - 1, N_STORED_DRAWS).astype(int)
    deviations = draw_scale * posterior.deviations[draw_indices]
    # The deviations are relative to the attenuated predictor, so they restore what the attenuation removed: from the
    # intercept, from the factor weights, and from the feature weights, which form one dense term.
    removed_scale = draw_scale - mean_scale
    factor_weights = posterior.score_weights + problem.posterior.loadings @ posterior.feature_weights
    deviations[:, : 1 + len(factor_weights)] += removed_scale * np.append(posterior.intercept, factor_weights)
    deviations[:, 0] -= 0.0 if likelihood.needs_calibration else shift
    dense_weights = mean.feature_weights if mean.feature_weights.any() else mean.feature_weights[:0]
    dense_coefficients = np.full((N_STORED_DRAWS, len(dense_weights)), removed_scale)
    # Stratified sampling: evenly spaced normal quantiles, in random order.
    normal_quantiles = ndtri((np.arange(N_STORED_DRAWS) + 0.5) / N_STORED_DRAWS)
    draws = TaskDraws(
        coefficients=np.column_stack([deviations, dense_coefficients]).astype(np.float32),
        feature_indices=posterior.features,
        dense_weights=dense_weights.astype(np.float32),
        variance=(draw_scale**2 * posterior.variance + posterior.noise_variance)[draw_indices],
        normal_deviates=rng.permutation(normal_quantiles),
    )
    return predictor, draws


def _predict_task(problem: RegressionProblem, predictor: LinearPredictor) -> FloatArray:
    """Compute the training samples' η under a one-row predictor."""
    return predictor.intercept + problem.operator.matmat(problem.compute_total_weights(predictor).T)[:, 0]


def rescale_draws(
    problem: RegressionProblem, draws: Sequence[TaskDraws], first_stage: AdditiveModel, second_stage: AdditiveModel
) -> list[TaskDraws]:
    """Scale the posterior draws as the second stage scaled the linear predictors."""
    rescaled = []
    for task, task_draws in enumerate(draws):
        scale = second_stage.linear_scale[task]
        if problem.likelihoods[task].has_noise:
            # The draws of a continuous target include its noise, so they scale with the out-of-fold residuals.
            y = problem.data.targets[:, task]
            scale = np.nanstd(y - second_stage.out_of_fold[:, task]) / np.nanstd(y - first_stage.out_of_fold[:, task])
        coefficients = (scale * task_draws.coefficients).astype(np.float32)
        rescaled.append(replace(task_draws, coefficients=coefficients, variance=scale**2 * task_draws.variance))
    return rescaled
