"""The default outcome model: an ensemble of linear regressions per task, combined by stacking.

An outcome may depend on one gene, on dozens, on all of them a little, or on the factors. A hundred samples cannot
distinguish these cases, and model selection by cross-validation loses more than it gains. So each case has a member in
`ENSEMBLE_MEMBERS`, and their weights depart from the plain average only as far as out-of-fold predictions require.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, chain, islice
from typing import Literal, NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._likelihoods import Likelihood
from hostfactor._model.linear_predictor import LinearPredictor
from hostfactor._outcomes import iter_task_slices
from hostfactor._regression.all_features import EmpiricalBayesFit, fit_adaptive_ridge, fit_empirical_bayes
from hostfactor._regression.fold_ridge import ColumnPrior, FoldRidge
from hostfactor._regression.problem import RegressionProblem, TaskFold
from hostfactor._regression.screened_priors import compute_marker_priors, compute_sparse_priors
from hostfactor._regression.screening import FeatureAssociation, LinearMixedModel
from hostfactor._regression.stacking import StackingInput, TaskFits, predict_out_of_fold, stack_members

# The sum of a ridge regression's prior variances, in squared log odds. Weaker shrinkage fits the training cohort's
# covariance, which other cohorts do not share. The stacking weights scale up a predictor that deserves more confidence.
TOTAL_PRIOR_VARIANCE = 4.0
# With fewer effective samples per task, out-of-fold predictions cannot show when the empirical Bayes members are
# better than the others.
MIN_EMPIRICAL_BAYES_SAMPLES = 100
# For a diffuse signal, fixed priors are more accurate up to this many.
MIN_DIFFUSE_EMPIRICAL_BAYES_SAMPLES = 1000
# The empirical Bayes members take most of the ensemble's time. With fewer class labels than this, and at least
# MIN_FEATURES_PER_LABEL features for each, they improve only on a sparse signal outside the factors. So they are fitted
# only if some feature's log likelihood ratio in the mixed model exceeds log P by MIN_SPARSE_EVIDENCE, which happens by
# chance in about 1 task of 40.
MAX_SPARSITY_TEST_SAMPLES = 500
MIN_FEATURES_PER_LABEL = 4
MIN_SPARSE_EVIDENCE = 2.0


@dataclass
class TaskContext:
    """One task's folds, and the intermediate results that its members share. The last fold has all samples."""

    problem: RegressionProblem
    folds: list[TaskFold]
    in_memory_folds: list[TaskFold]  # The same folds of `problem.in_memory_problem`, on which features are screened.
    associations: list[FeatureAssociation]
    empirical_bayes_fits: list[EmpiricalBayesFit]  # Empty unless the task has such a member.

    @cached_property
    def ridge(self) -> FoldRidge:
        return FoldRidge(self.in_memory_folds)

    def fit_feature_ridge(self, priors: Sequence[ColumnPrior]) -> LinearPredictor:
        """Regress each fold on the features that its prior selects, and return a row per fold."""
        features = np.unique(np.concatenate([prior.columns for prior in priors]))
        values = self.problem.in_memory_problem.operator.take_columns(features)
        value_priors = [prior._replace(columns=np.searchsorted(features, prior.columns)) for prior in priors]
        intercepts, weights = self.ridge.fit(values, value_priors, TOTAL_PRIOR_VARIANCE)
        predictor = self.problem.make_zero_predictor(len(priors))
        predictor.intercept[:] = intercepts
        for index, prior in enumerate(priors):
            predictor.feature_weights[index, prior.columns] = weights[index]
        return predictor


class Member(ABC):
    """A member of the ensemble: one way of fitting a task's linear predictor."""

    # Whether the member uses all features and samples. Factors that are not well determined then get no credit in the
    # task's out-of-fold predictions, where their label leakage would outweigh this member.
    uses_all_features = False

    def is_applicable(self, problem: RegressionProblem, likelihood: Likelihood, effective_size: float) -> bool:
        """Return whether to fit the member to tasks with this likelihood and this mean effective sample size."""
        return True

    @abstractmethod
    def fit(self, context: TaskContext) -> LinearPredictor:
        """Return a predictor with a row per fold, which adds to the fold's null model."""


@dataclass(frozen=True)
class SparseRidge(Member):
    """Ridge regression on the features that are associated with the labels beyond what the factors explain."""

    def fit(self, context: TaskContext) -> LinearPredictor:
        feature_prior = context.problem.in_memory_problem.feature_prior
        return context.fit_feature_ridge(compute_sparse_priors(feature_prior, context.associations))


@dataclass(frozen=True)
class MarkerRidge(Member):
    """Ridge regression on the features with the largest marginal effects."""

    def fit(self, context: TaskContext) -> LinearPredictor:
        feature_prior = context.problem.in_memory_problem.feature_prior
        return context.fit_feature_ridge(compute_marker_priors(feature_prior, context.associations))


@dataclass(frozen=True)
class FactorRidge(Member):
    """Ridge regression on the scores, with prior variances proportional to their squared covariance with the labels."""

    def fit(self, context: TaskContext) -> LinearPredictor:
        scores = context.problem.in_memory_problem.scores
        factors = np.arange(scores.shape[1])
        covariances = [fold.working_response @ scores[fold.mask] for fold in context.in_memory_folds]
        priors = [ColumnPrior(factors, covariance**2) for covariance in covariances]
        intercepts, weights = context.ridge.fit(scores, priors, TOTAL_PRIOR_VARIANCE)
        predictor = context.problem.make_zero_predictor(len(priors))
        return replace(predictor, intercept=intercepts, factor_weights=np.array(weights))


@dataclass(frozen=True)
class MixedModelBLUP(Member):
    """The best linear unbiased predictor of the linear mixed model, which gives every feature a small weight."""

    def fit(self, context: TaskContext) -> LinearPredictor:
        predictor = context.problem.make_zero_predictor(len(context.folds))
        return replace(predictor, feature_weights=np.array([association.blup for association in context.associations]))


@dataclass(frozen=True)
class EmpiricalBayesRidge(Member):
    """Ridge regression on all features and factors, with a learned prior. See `fit_empirical_bayes`."""

    prior: Literal["normal", "mixture"]
    uses_all_features = True

    def is_applicable(self, problem: RegressionProblem, likelihood: Likelihood, effective_size: float) -> bool:
        if likelihood.is_diffuse:
            return effective_size >= MIN_DIFFUSE_EMPIRICAL_BAYES_SAMPLES
        return effective_size >= MIN_EMPIRICAL_BAYES_SAMPLES

    def fit(self, context: TaskContext) -> LinearPredictor:
        return LinearPredictor.from_rows([getattr(fits, self.prior) for fits in context.empirical_bayes_fits])


@dataclass(frozen=True)
class AdaptiveRidge(Member):
    """Ridge regression on all features with fixed priors, for a diffuse signal. See `fit_adaptive_ridge`."""

    uses_all_features = True

    def is_applicable(self, problem: RegressionProblem, likelihood: Likelihood, effective_size: float) -> bool:
        return likelihood.is_diffuse

    def fit(self, context: TaskContext) -> LinearPredictor:
        return LinearPredictor.from_rows(fit_adaptive_ridge(context.problem, context.folds))


# Any member can be removed or added independently of the others. benchmarks/ablation.py measures what each contributes.
ENSEMBLE_MEMBERS: tuple[Member, ...] = (
    SparseRidge(),
    MarkerRidge(),
    FactorRidge(),
    MixedModelBLUP(),
    # Only with enough samples.
    EmpiricalBayesRidge("normal"),
    EmpiricalBayesRidge("mixture"),
    # Only for survival and ordinal outcomes.
    AdaptiveRidge(),
)

# This many out-of-fold labels determine the few stacking weights well, so no further inner fold is fitted.
SUFFICIENT_OUT_OF_FOLD_LABELS = 2000
# Tasks share their passes over X, as long as an array with a row per fold and task has at most this many values.
MAX_BATCH_VALUES = 20_000_000
# With a diffuse signal, the samples seldom show which features matter or how far to shrink them. The stacking weights'
# prior mean is then this much of the plain average, and `AdaptiveRidge` has the remainder.
DIFFUSE_AVERAGE_WEIGHT = 0.2


class _TaskPlan(NamedTuple):
    """What to fit for one task. The last mask selects all samples."""

    task: int
    training_masks: list[BoolArray]
    members: list[Member]


def fit_ensemble(problem: RegressionProblem, rng: np.random.Generator) -> list[LinearPredictor]:
    """Fit and stack the ensemble, and return a one-row predictor per task with its out-of-fold predictions."""
    training_masks = problem.make_training_masks(rng)
    mixed_model = LinearMixedModel(problem.in_memory_problem)
    stacks = []
    for _, task_slice in iter_task_slices(problem.data.preprocessor.outcomes):
        stacks += _plan_stacks(problem, mixed_model, range(task_slice.start, task_slice.stop), training_masks)

    plans = list(chain.from_iterable(stacks))
    max_folds = max(len(plan.training_masks) for plan in plans)
    values_per_task = max_folds * max(problem.n_samples, problem.operator.n_features)
    batches = batched(plans, max(MAX_BATCH_VALUES // values_per_task, 1))  # noqa: B911
    # Batches are fitted lazily, so that the members of only one batch are in memory at a time.
    inputs = chain.from_iterable(_fit_members(problem, mixed_model, batch) for batch in batches)

    predictors = []
    for stack in stacks:
        prior_weights = _compute_prior_weights(stack[0].members)
        predictors += stack_members(problem, list(islice(inputs, len(stack))), prior_weights)
    return predictors


def _plan_stacks(
    problem: RegressionProblem, mixed_model: LinearMixedModel, tasks: range, training_masks: list[BoolArray]
) -> list[list[_TaskPlan]]:
    """Group the tasks of one outcome by the stacking weights that they share.

    Each task has its own weights, unless the tasks together have enough labels to omit some inner folds.
    """
    n_labels = sum(problem.compute_effective_size(task) for task in tasks)
    effective_size = n_labels / len(tasks)
    n_folds = len(training_masks) - 1
    if not problem.needs_out_of_fold:
        n_required_folds = math.ceil(n_folds * SUFFICIENT_OUT_OF_FOLD_LABELS / n_labels)
        if n_required_folds < n_folds:
            required_masks = [*training_masks[:n_required_folds], training_masks[-1]]
            members = _select_members(problem, mixed_model, tasks, effective_size)
            return [[_TaskPlan(task, required_masks, members) for task in tasks]]
    return [
        [_TaskPlan(task, training_masks, _select_members(problem, mixed_model, [task], effective_size))]
        for task in tasks
    ]


def _select_members(
    problem: RegressionProblem, mixed_model: LinearMixedModel, tasks: Sequence[int], effective_size: float
) -> list[Member]:
    """Select the members to fit to `tasks`, which share their stacking weights."""
    likelihood = problem.likelihoods[tasks[0]]
    members = [member for member in ENSEMBLE_MEMBERS if member.is_applicable(problem, likelihood, effective_size)]
    fixed_prior_members: list[Member] = [member for member in members if not isinstance(member, EmpiricalBayesRidge)]
    n_features = problem.operator.n_features
    has_few_labels = effective_size < min(MAX_SPARSITY_TEST_SAMPLES, n_features / MIN_FEATURES_PER_LABEL)
    if likelihood.has_noise or not has_few_labels or members == fixed_prior_members:
        return members

    associations = mixed_model.compute_associations([TaskFold(problem.in_memory_problem, task) for task in tasks])
    max_log_ratio = max(association.log_likelihood_ratios.max() for association in associations)
    has_sparse_signal = max_log_ratio > math.log(n_features) + MIN_SPARSE_EVIDENCE
    return members if has_sparse_signal else fixed_prior_members


def _compute_prior_weights(members: Sequence[Member]) -> FloatArray:
    """Compute the prior mean of the members' stacking weights."""
    weights = np.full(len(members), 1 / len(members))
    is_adaptive_ridge = np.array([isinstance(member, AdaptiveRidge) for member in members])
    if is_adaptive_ridge.any():
        weights *= DIFFUSE_AVERAGE_WEIGHT
        weights[is_adaptive_ridge] += 1 - DIFFUSE_AVERAGE_WEIGHT
    return weights


def _fit_members(
    problem: RegressionProblem, mixed_model: LinearMixedModel, plans: Sequence[_TaskPlan]
) -> list[StackingInput]:
    """Fit the members of several tasks, which share their passes over X."""
    folds = {}
    in_memory_folds = {}
    empirical_bayes_folds = {}
    for task, masks, members in plans:
        folds[task] = [TaskFold(problem, task, mask) for mask in masks]
        if problem.subsample is None:
            in_memory_folds[task] = folds[task]
        else:
            in_memory_folds[task] = [TaskFold(problem.subsample, task, mask[problem.subsample_rows]) for mask in masks]
        has_empirical_bayes = any(isinstance(member, EmpiricalBayesRidge) for member in members)
        empirical_bayes_folds[task] = folds[task] if has_empirical_bayes else []

    batch_folds = list(chain.from_iterable(empirical_bayes_folds.values()))
    empirical_bayes_fits = iter(fit_empirical_bayes(problem, batch_folds) if batch_folds else [])
    associations = iter(mixed_model.compute_associations(list(chain.from_iterable(in_memory_folds.values()))))

    task_fits = []
    for task, masks, members in plans:
        context = TaskContext(
            problem=problem,
            folds=folds[task],
            in_memory_folds=in_memory_folds[task],
            associations=list(islice(associations, len(masks))),
            empirical_bayes_fits=list(islice(empirical_bayes_fits, len(empirical_bayes_folds[task]))),
        )
        fits = TaskFits(
            full_fold=folds[task][-1],
            training_masks=masks,
            predictors=[member.fit(context) for member in members],
            uses_all_features=any(member.uses_all_features for member in members),
        )
        task_fits.append(fits)
    return predict_out_of_fold(problem, task_fits)
