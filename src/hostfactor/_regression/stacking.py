"""Stacking: non-negative weights for an ensemble's members, from their out-of-fold predictions (Breiman 1996)."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from hostfactor._arrays import BoolArray, FloatArray, IndexArray, to_float32
from hostfactor._data.operator_chunks import OperatorChunk
from hostfactor._likelihoods import NUISANCE_PRIOR_SD, Likelihood
from hostfactor._model.linear_predictor import LinearPredictor
from hostfactor._regression.problem import RegressionProblem, TaskFold
from hostfactor._regression.solvers import compute_log_likelihood, fit_non_negative_ridge


class TaskFits(NamedTuple):
    """The fits of one task's members."""

    full_fold: TaskFold
    training_masks: list[BoolArray]
    predictors: list[LinearPredictor]  # One per member, with a row per training mask.
    uses_all_features: bool  # See `ensemble.Member`.


class StackingInput(NamedTuple):
    """One task's members as fitted to all samples, and their out-of-fold predictions."""

    task: int
    members: LinearPredictor  # A row per member, which adds to the null model.
    null_intercept: float
    rows: IndexArray  # The samples that an inner fold held out.
    null_eta: FloatArray  # Their η under the null model, or NaN for an unlabeled sample.
    out_of_fold: FloatArray  # What each member (column) adds to `null_eta`.


def predict_out_of_fold(problem: RegressionProblem, task_fits: Sequence[TaskFits]) -> list[StackingInput]:
    """Compute the out-of-fold predictions of all members of several tasks, in one pass over X."""
    inner_masks = [mask for fits in task_fits for mask in fits.training_masks[:-1]]
    is_held_out = ~np.all(inner_masks, axis=0)
    rows = np.flatnonzero(is_held_out)
    in_memory = problem.in_memory_problem
    all_weights = np.vstack(
        [_compute_inner_weights(in_memory, fits, member) for fits in task_fits for member in fits.predictors]
    )
    products = problem.operator.stack_chunks(partial(_multiply_selected_rows, all_weights.T), is_held_out)
    n_inner_folds = [len(member.intercept) - 1 for fits in task_fits for member in fits.predictors]
    products_by_member = iter(np.hsplit(products, np.cumsum(n_inner_folds)))

    inputs = []
    for fold, masks, members, _ in task_fits:
        is_test = ~np.array(masks[:-1])[:, rows].T
        out_of_fold = np.zeros((len(rows), len(members)))
        for index, member in enumerate(members):
            out_of_fold[:, index] = np.sum(member.intercept[:-1] + next(products_by_member), axis=1, where=is_test)
        null_eta = np.full(problem.n_samples, np.nan)
        null_eta[fold.mask] = fold.null_eta
        is_predicted = is_test.any(axis=1)
        full_fits = LinearPredictor(
            intercept=np.array([member.intercept[-1] for member in members]),
            factor_weights=np.array([member.factor_weights[-1] for member in members]),
            feature_weights=np.array([member.feature_weights[-1] for member in members]),
        )
        stacking_input = StackingInput(
            task=fold.task,
            members=full_fits,
            null_intercept=fold.null_intercept,
            rows=rows[is_predicted],
            null_eta=null_eta[rows[is_predicted]],
            out_of_fold=out_of_fold[is_predicted],
        )
        inputs.append(stacking_input)
    return inputs


def _compute_inner_weights(problem: RegressionProblem, fits: TaskFits, member: LinearPredictor) -> FloatArray:
    """Compute the feature weights of `member` in each inner fold, including those that act through the scores."""
    factor_weights = member.factor_weights[:-1]
    if not factor_weights.any():
        return member.feature_weights[:-1]
    if fits.uses_all_features:
        factor_weights = factor_weights * problem.is_well_determined
    return member.feature_weights[:-1] + to_float32(factor_weights) @ problem.score_weights


def _multiply_selected_rows(matrix: FloatArray, chunk: OperatorChunk, mask: BoolArray) -> FloatArray:
    return chunk.matmat(chunk.to_device(matrix))[chunk.to_device(mask)]


class _StackingPrior(NamedTuple):
    """A mixture of two normal priors on the stacking weights, around the same mean.

    Weights that are fitted to few samples are noisy, and are lowest exactly when the remaining test samples are
    easiest. So the narrow prior only tilts the average toward the better members. The wide one lets any member
    dominate, and has equal weight when it improves the out-of-fold log likelihood by `break_even_gain`.
    """

    narrow_sd: float
    wide_sd: float
    break_even_gain: float


STACKING_PRIOR = _StackingPrior(narrow_sd=0.1, wide_sd=0.5, break_even_gain=2.0)
# Unconstrained weights gain 0.5 per member by chance, and seldom more than 8 in total.
DIFFUSE_STACKING_PRIOR = _StackingPrior(narrow_sd=0.02, wide_sd=0.5, break_even_gain=8.0)
# Data without factors may be pure noise, in which the best of P features gains about log P over the null model. Unless
# the ensemble gains this much more, all members get the weight 0.
MIN_GAIN_OVER_NOISE = 4.0


def stack_members(
    problem: RegressionProblem, inputs: Sequence[StackingInput], prior_weights: FloatArray
) -> list[LinearPredictor]:
    """Combine each task's members, with stacking weights that these tasks of one outcome share."""
    intercept_shift, weights = _fit_stacking_weights(problem, inputs, prior_weights)
    predictors = []
    for task_input in inputs:
        members = task_input.members
        out_of_fold = np.zeros((problem.n_samples, 1))
        out_of_fold[task_input.rows, 0] = task_input.out_of_fold @ weights
        predictor = LinearPredictor(
            intercept=task_input.null_intercept + intercept_shift + weights[None] @ members.intercept,
            factor_weights=weights[None] @ members.factor_weights,
            feature_weights=(weights[None] @ members.feature_weights).astype(np.float32),
            out_of_fold=out_of_fold,
        )
        predictors.append(predictor)
    return predictors


def _fit_stacking_weights(
    problem: RegressionProblem, inputs: Sequence[StackingInput], prior_weights: FloatArray
) -> tuple[float, FloatArray]:
    """Fit an intercept shift and non-negative member weights to the concatenated out-of-fold predictions."""
    tasks = [task_input.task for task_input in inputs]
    y = np.concatenate([problem.data.targets[task_input.rows, task_input.task] for task_input in inputs])
    is_labeled = ~np.isnan(y)
    y = y[is_labeled]
    rows = np.concatenate([task_input.rows for task_input in inputs])[is_labeled]
    null_eta = np.concatenate([task_input.null_eta for task_input in inputs])[is_labeled]
    out_of_fold = np.concatenate([task_input.out_of_fold for task_input in inputs])[is_labeled]
    nuisance = NUISANCE_PRIOR_SD * problem.nuisance_design[rows]
    likelihood = problem.get_likelihood(tasks[0], rows)
    n_labels = np.count_nonzero(~np.isnan(problem.data.targets[:, tasks]))
    label_weight = sum(problem.compute_effective_size(task) for task in tasks) / n_labels

    def refit_link(eta: FloatArray) -> Likelihood:
        """Return the link with its parameters, such as the noise variance, estimated at `eta`."""
        return likelihood.link.update_parameters(likelihood.link.compute_statistics(y, eta, np.zeros(1)))

    def compute_profile_likelihood(eta: FloatArray) -> float:
        return label_weight * float(compute_log_likelihood(refit_link(eta), y, eta).sum())

    prior = DIFFUSE_STACKING_PRIOR if likelihood.is_diffuse else STACKING_PRIOR
    link = refit_link(null_eta + out_of_fold @ prior_weights)
    narrow_fit, wide_fit = (
        fit_non_negative_ridge(
            link,
            y,
            nuisance=nuisance,
            columns=out_of_fold,
            offset=null_eta,
            prior_mean=prior_weights,
            prior_sd=prior_sd,
            likelihood_weight=label_weight,
        )
        for prior_sd in (prior.narrow_sd, prior.wide_sd)
    )
    wide_likelihood = compute_profile_likelihood(wide_fit.eta)
    if problem.posterior.n_factors == 0:
        min_gain = np.log(problem.operator.n_features) + MIN_GAIN_OVER_NOISE
        if wide_likelihood - compute_profile_likelihood(null_eta) < min_gain:
            return 0.0, np.zeros_like(prior_weights)

    wide_probability = expit(wide_likelihood - compute_profile_likelihood(narrow_fit.eta) - prior.break_even_gain)
    # Under the narrow prior, only an uncalibrated η, such as a margin, needs a new intercept.
    narrow_shift = NUISANCE_PRIOR_SD * narrow_fit.nuisance_coefficients[0] if likelihood.needs_calibration else 0.0
    wide_shift = NUISANCE_PRIOR_SD * wide_fit.nuisance_coefficients[0]
    intercept_shift = narrow_shift + wide_probability * (wide_shift - narrow_shift)
    weights = narrow_fit.weights + wide_probability * (wide_fit.weights - narrow_fit.weights)
    return intercept_shift, weights
