"""Ridge regressions on all features and factors at once, with empirical Bayes priors or with fixed ones.

Each weight has its own normal prior, so each fit is a convex ridge regression. Between fits, the estimate of each
weight without its prior is computed as in approximate message passing (AMP), and empirical Bayes shrinkage of those
estimates gives the next priors. Arrays have a row per fold, and a column per feature, nuisance term and factor.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._data.chunks import tree_map
from hostfactor._likelihoods import NUISANCE_PRIOR_SD
from hostfactor._model.linear_predictor import LinearPredictor
from hostfactor._regression.adaptive_shrinkage import estimate_normal_prior, fit_adaptive_shrinkage
from hostfactor._regression.conjugate_gradient import CONJUGATE_GRADIENT_TOLERANCE, ConjugateGradientRidge, Response
from hostfactor._regression.likelihood_summary import LikelihoodSummary, SampleSet, SummarizedLikelihood
from hostfactor._regression.problem import RegressionProblem, TaskFold

# The maximum numbers of prior updates under the normal prior, and then under the mixture prior.
MAX_NORMAL_ROUNDS = 2
MAX_MIXTURE_ROUNDS = 10
# The maximum number of conjugate gradient steps in the first fit. A continuous target has this many in every round,
# because its noise variance is estimated from the residuals, which an unconverged fit inflates.
MAX_SOLVER_STEPS = 6
# Other targets have this many per round.
MAX_CLASSIFICATION_STEPS = 2
# The next prior update moves the mode again, so a round may stop with this fraction of its gain remaining.
ROUND_TOLERANCE = 0.01
# The summary of the samples outside memory is renewed while η has moved from its anchor by more than this fraction of
# the noise variance, on average over the folds and tasks. The error that remains is that change times the squared
# relative error of the summary's Hessian.
SUMMARY_TOLERANCE = 0.02
# The fit of each prior renews the summary at most this many times.
MAX_PASSES_PER_PRIOR = 6


class AllFeaturesRidge(ConjugateGradientRidge):
    """A ridge regression per fold on all features, the nuisance terms and the well-determined factors.

    The solver reads only the samples in memory. The other samples of a large dataset, and those that an incremental
    fit has discarded, enter through a `LikelihoodSummary`.
    """

    def __init__(self, problem: RegressionProblem, folds: Sequence[TaskFold]) -> None:
        in_memory = problem.in_memory_problem
        self._in_memory_problem = in_memory
        self._factor_mask = in_memory.is_well_determined
        self._score_weights = in_memory.score_weights[self._factor_mask]
        self._null_coefficients = np.array([fold.null_coefficients for fold in folds])
        self._intercept_column = problem.operator.n_features
        self._nuisance_columns = slice(self._intercept_column, self._intercept_column + len(folds[0].null_coefficients))
        self.factor_columns = slice(self._nuisance_columns.stop, None)
        self.eta_scales = np.array([[fold.link.eta_scale] for fold in folds])
        basis = in_memory.score_design[:, in_memory.basis_mask]
        responses = [_make_response(problem, fold) for fold in folds]
        super().__init__(in_memory.operator, basis, in_memory.covariance_model, responses)

        self._summarized: SummarizedLikelihood | None = None
        self._other_samples = None
        if problem.subsample is not None:
            self._other_samples = _select_other_samples(problem, folds)
            # The subsample prefers rare classes, so its intercepts differ as in a case-control study.
            subsample_folds = [TaskFold(in_memory, fold.task, fold.mask[problem.in_memory_rows]) for fold in folds]
            self._sampling_shift = [fold.null_intercept for fold in subsample_folds] - self._null_coefficients[:, 0]
        elif problem.discarded_samples is not None:
            tasks = [fold.task for fold in folds]
            self._start_from_summary(tree_map(lambda rows: rows[tasks], problem.discarded_samples))

    def solve(self, fit_in_memory: Callable[[], None]) -> list[LinearPredictor]:
        """Alternate `fit_in_memory` with passes over the other samples, until it stays near their summary's anchor."""
        fit_in_memory()
        if self._other_samples is None:
            return self.to_predictors()
        for _ in range(MAX_PASSES_PER_PRIOR):
            if self._summarized is None:
                weights = self.weights.copy()
                weights[:, self._intercept_column] -= self._sampling_shift
                self.set_weights(weights)
            elif self.compute_relative_change(self._anchor_eta).mean() <= SUMMARY_TOLERANCE:
                break
            self._use_summary(self._other_samples.summarize(self._compute_anchor()))
            fit_in_memory()
        return self.to_predictors()

    def _compute_anchor(self) -> FloatArray:
        """Convert the weights to coefficients of the features and the nuisance terms, with the null model added."""
        anchor = self.weights[:, : self.factor_columns.start].copy()
        anchor[:, self.feature_columns] += self.weights[:, self.factor_columns] @ self._score_weights
        anchor[:, self._nuisance_columns] += self._null_coefficients
        return anchor

    def _start_from_summary(self, summary: LikelihoodSummary) -> None:
        """Move to the anchor of `summary`, and add it to the likelihood. An empty summary starts at the null model."""
        weights = np.zeros_like(self.weights)
        weights[:, : self.factor_columns.start] = summary.anchor
        weights[:, self._nuisance_columns] -= self._null_coefficients
        weights[summary.sums.curvature == 0] = 0
        self.set_weights(weights)
        self._use_summary(summary)

    def _use_summary(self, summary: LikelihoodSummary) -> None:
        self._summarized = SummarizedLikelihood(
            self,
            summary,
            score_weights=self._score_weights,
            residual_loadings=self._in_memory_problem.residual_loadings,
            previous=self._summarized,
        )
        self._anchor_eta = self.eta.copy()
        self.set_quadratic_likelihood(self._summarized)

    def to_predictors(self) -> list[LinearPredictor]:
        """Return a copy of what each fold's regression adds to its null model, as a one-row predictor."""
        predictors = []
        for weights in self.weights[:, None]:
            factor_weights = np.zeros((1, len(self._factor_mask)))
            factor_weights[:, self._factor_mask] = weights[:, self.factor_columns]
            intercept = weights[:, self._intercept_column].astype(float)
            predictors.append(LinearPredictor(intercept, factor_weights, weights[:, self.feature_columns].copy()))
        return predictors


def _make_response(problem: RegressionProblem, fold: TaskFold) -> Response:
    """Return the samples of `fold` that are in memory."""
    if problem.subsample is None:
        return Response(likelihood=fold.link, mask=fold.mask, y=fold.y, offset=fold.null_eta)
    mask = fold.mask[problem.in_memory_rows]
    rows = problem.in_memory_rows[mask]
    return Response(
        likelihood=problem.get_likelihood(fold.task, rows).link,
        mask=mask,
        y=problem.data.targets[rows, fold.task],
        offset=problem.nuisance_design[rows] @ fold.null_coefficients,
    )


def _select_other_samples(problem: RegressionProblem, folds: Sequence[TaskFold]) -> SampleSet:
    """Return the samples of each of `folds` that are not in memory."""
    weights = np.stack([fold.mask for fold in folds], axis=1, dtype=np.float32)
    weights[problem.in_memory_rows] = 0
    if problem.sample_weight is not None:
        weights *= problem.sample_weight[:, None]
    return SampleSet(
        problem.operator,
        problem.nuisance_design,
        [problem.likelihoods[fold.task].link for fold in folds],
        targets=problem.data.targets[:, [fold.task for fold in folds]],
        weights=weights,
    )


class EmpiricalBayesFit(NamedTuple):
    """The two regressions of one fold."""

    normal: LinearPredictor  # All features have the same prior variance.
    mixture: LinearPredictor  # The prior is a scale mixture of normals, which learns how many features matter.


def fit_empirical_bayes(problem: RegressionProblem, folds: Sequence[TaskFold]) -> list[EmpiricalBayesFit]:
    """Fit each fold with a learned normal prior, and continue from there with a learned mixture prior."""
    ridge = AllFeaturesRidge(problem, folds)
    prior = _EmpiricalBayesPrior(ridge, folds)
    max_steps = np.where(ridge.has_noise, MAX_SOLVER_STEPS, MAX_CLASSIFICATION_STEPS)

    def run_rounds(update_prior: Callable[[BoolArray], None], max_rounds: int) -> None:
        if not ridge.has_current_fit:
            ridge.optimize(prior.variance, MAX_SOLVER_STEPS)
        is_active = np.ones(len(folds), bool)
        for _ in range(max_rounds):
            previous_eta = ridge.eta.copy()
            update_prior(is_active)
            ridge.optimize(prior.variance, np.where(is_active, max_steps, 0), ROUND_TOLERANCE)
            is_active &= ridge.compute_relative_change(previous_eta) > CONJUGATE_GRADIENT_TOLERANCE
            if not is_active.any():
                break

    normal_fits = ridge.solve(partial(run_rounds, prior.update_normal, MAX_NORMAL_ROUNDS))
    mixture_fits = ridge.solve(partial(run_rounds, prior.update_mixture, MAX_MIXTURE_ROUNDS))
    return [EmpiricalBayesFit(normal, mixture) for normal, mixture in zip(normal_fits, mixture_fits, strict=True)]


# The features' total prior variance in the two fits of the adaptive ridge. The first allows a hazard ratio of about e
# for one standard deviation of risk.
ADAPTIVE_RIDGE_VARIANCES = (4.0, 1.6)
# The lower bound on a feature's communality, so that a feature outside every factor keeps some prior variance.
MIN_COMMUNALITY = 0.02


def fit_adaptive_ridge(problem: RegressionProblem, folds: Sequence[TaskFold]) -> list[LinearPredictor]:
    """Fit each fold with fixed priors, for labels that carry too little information to learn the priors from.

    A feature's prior standard deviation is proportional to its communality (the fraction of its variance that the
    factors explain), because the remainder is mostly noise. A second fit, with prior variances proportional to the
    first fit's absolute weights, is one step of iteratively reweighted ridge regression toward the lasso.
    """
    ridge = AllFeaturesRidge(problem, folds)
    prior_variance = np.full_like(ridge.weights, NUISANCE_PRIOR_SD**2)
    prior_variance[:, ridge.factor_columns] = 1e-6  # The factors are excluded, as they were fitted with the labels.
    relative_variances = np.clip(1 - 1 / problem.posterior.precision[None], MIN_COMMUNALITY, 1) ** 2
    for total_variance in ADAPTIVE_RIDGE_VARIANCES:
        prior_variance[:, ridge.feature_columns] = (
            total_variance * ridge.eta_scales**2 * relative_variances / relative_variances.sum(axis=1, keepdims=True)
        )
        predictors = ridge.solve(partial(ridge.optimize, prior_variance, 2 * MAX_SOLVER_STEPS))
        relative_variances = np.abs(ridge.weights[:, ridge.feature_columns]) + 1e-9
    return predictors


# Initially the features together, and the factors together, may change η by about one unit of log odds.
INITIAL_TOTAL_VARIANCE = 2
# An update of the normal prior changes its variance by at most this ratio, because the first estimates are imprecise.
MAX_VARIANCE_RATIO = 4
# An update of the mixture prior keeps this fraction of the previous prior. Without damping, the priors of correlated
# features oscillate.
DAMPING = 0.5
# The number of fixed-point iterations for the residual degrees of freedom, and the lower bound on their fraction.
N_FIXED_POINT_STEPS = 8
MIN_RESIDUAL_FRACTION = 0.01


class _EmpiricalBayesPrior:
    """The prior variance of each weight of `ridge`, which is learned separately for the features and the factors."""

    def __init__(self, ridge: AllFeaturesRidge, folds: Sequence[TaskFold]) -> None:
        self._ridge = ridge
        self.variance = np.full_like(ridge.weights, NUISANCE_PRIOR_SD**2)
        blocks = (ridge.feature_columns, ridge.factor_columns)
        self._blocks = [block for block in blocks if self.variance[:, block].size]
        for block in self._blocks:
            n_weights = self.variance[:, block].shape[1]
            self.variance[:, block] = INITIAL_TOTAL_VARIANCE * ridge.eta_scales**2 / n_weights
        # The residual degrees of freedom, as a fraction of the effective sample size.
        self._residual_fraction = np.ones((len(folds), 1), np.float32)
        self._selection_dof = np.zeros(len(folds))
        self._design_effect = np.array([len(fold.y) / max(fold.effective_size, 1e-9) or 1 for fold in folds])

    def update_normal(self, is_active: BoolArray) -> None:
        """Set one prior variance per block, in the active folds."""
        z_scores, precision = self._compute_cavity_estimates()
        for block in self._blocks:
            previous = self.variance[is_active, block]
            estimate = estimate_normal_prior(z_scores[is_active, block], precision[is_active, block])
            self.variance[is_active, block] = np.clip(
                estimate, previous / MAX_VARIANCE_RATIO, previous * MAX_VARIANCE_RATIO
            )

    def update_mixture(self, is_active: BoolArray) -> None:
        """Give each weight the normal prior that shrinks it as much as the mixture prior does, in the active folds."""
        z_scores, precision = self._compute_cavity_estimates()
        self._selection_dof[is_active] *= DAMPING
        for block in self._blocks:
            shrinkage, selection_dof = fit_adaptive_shrinkage(z_scores[is_active, block])
            previous = 1 - 1 / (1 + self.variance[is_active, block] * precision[is_active, block])
            shrinkage = np.clip(shrinkage + DAMPING * (previous - shrinkage), 1e-6, 1 - 1e-6)
            self.variance[is_active, block] = shrinkage / (1 - shrinkage) / precision[is_active, block]
            self._selection_dof[is_active] += (1 - DAMPING) * selection_dof

    def _compute_cavity_estimates(self) -> tuple[FloatArray, FloatArray]:
        """Return the z-score of each weight's estimate without its own prior, and its precision in the fit."""
        ridge = self._ridge
        # The Fisher information of each weight if the weights of the other features were known.
        information = np.hstack(
            [np.outer(ridge.sums.curvature, ridge.covariance.residual_variance), self._compute_basis_information()],
            dtype=np.float32,
        )
        information += 1e-12
        # They are estimated too, which leaves only a fraction of the degrees of freedom.
        noise_to_signal = 1 / (self.variance * information)
        fraction = self._residual_fraction
        for _ in range(N_FIXED_POINT_STEPS):
            model_dof = np.sum(fraction / (fraction + noise_to_signal), axis=1) + self._selection_dof
            dof_per_sample = (model_dof / ridge.sums.n_effective)[:, None]
            fraction[:] = np.maximum(fraction / (fraction + dof_per_sample), MIN_RESIDUAL_FRACTION)
        precision = information * fraction
        # The gradients vanish when a fit separates the classes, which must not make its estimates look precise.
        min_dispersion = np.where(ridge.has_noise, 0, fraction[:, 0] / 2)
        dispersion = np.maximum(ridge.sums.dispersion, min_dispersion) * self._design_effect
        z_scores = ridge.weights + ridge.gradient / precision
        z_scores *= np.sqrt(precision * (fraction / dispersion[:, None]).astype(np.float32))
        return z_scores, precision

    def _compute_basis_information(self) -> FloatArray:
        """Compute each basis weight's information with the others marginalized, since scores may be correlated."""
        variance = self.variance[:, self._ridge.basis_columns].astype(float)
        sds = np.sqrt(variance)
        scaled_precision = self._ridge.basis_information * sds[:, None] * sds[:, :, None] + np.eye(variance.shape[1])
        scaled_variance = np.diagonal(np.linalg.inv(scaled_precision), axis1=1, axis2=2)
        return np.maximum(1 / scaled_variance - 1, 0) / variance
