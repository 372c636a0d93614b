"""The inputs of the outcome regressions: the training data with their factors, and one task's part of one fold."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.groups import assign_folds, compute_intraclass_correlation
from hostfactor._data.operator import DataOperator
from hostfactor._inference import InferenceResult
from hostfactor._likelihoods import NUISANCE_PRIOR_SD, Likelihood, WeightedLikelihood
from hostfactor._model.atlas import Atlas
from hostfactor._model.linear_predictor import LinearPredictor
from hostfactor._model.posterior import FactorPosterior
from hostfactor._outcomes import compute_strata
from hostfactor._preprocessing.preprocessor import TrainingData
from hostfactor._regression.conjugate_gradient import CovarianceModel
from hostfactor._regression.feature_prior import FeaturePrior
from hostfactor._regression.likelihood_summary import LikelihoodSummary, fit_residual_loadings
from hostfactor._regression.solvers import LaplaceFit, compute_derivatives, fit_laplace, fit_ridge

# Five inner folds give enough out-of-fold predictions for calibration, at six times the cost of one fit.
N_INNER_FOLDS = 5
# The score of a well-determined factor has a lower posterior variance than this, given the features. For a factor that
# only reflects the features' correlations with the labels, that variance is about 1/2.
MAX_SCORE_VARIANCE = 1 / 3


def build_nuisance_design(data: TrainingData) -> FloatArray:
    """Build the design of the null model: a column of ones, and the centered covariates."""
    return np.column_stack([np.ones(data.n_samples), data.design])


@dataclass(frozen=True, kw_only=True)
class RegressionProblem:
    """Training data with their fitted factors.

    Attributes
    ----------
    data : TrainingData
    operator : DataOperator
        The standardized matrix of `data`, with missing values imputed from the factors.
    posterior : FactorPosterior
    atlas : Atlas or None
        The fit's atlas, matched to the features.
    sample_weight : array of shape (N,) or None
        Normalized to a mean of 1.
    has_second_stage : bool
        Whether clinical predictors or a Gaussian process will be fitted to the out-of-fold predictions.
    subsample, subsample_rows : RegressionProblem and array, or None
        For a large dataset, the samples that are held in memory, and their indices in `data`.
    discarded_samples : LikelihoodSummary or None
        For an incremental fit, the samples that are no longer in `data`, with a row per task.
    """

    data: TrainingData
    operator: DataOperator
    posterior: FactorPosterior
    atlas: Atlas | None = None
    sample_weight: FloatArray | None = None
    has_second_stage: bool = False
    subsample: RegressionProblem | None = None
    subsample_rows: IndexArray | None = None
    discarded_samples: LikelihoodSummary | None = None

    @classmethod
    def from_inference(
        cls,
        result: InferenceResult,
        *,
        sample_weight: FloatArray | None = None,
        has_second_stage: bool = False,
        discarded_samples: LikelihoodSummary | None = None,
    ) -> RegressionProblem:
        """Create the problem of all samples, including those outside the subsample that inference held in memory."""
        if sample_weight is not None:
            sample_weight = sample_weight / sample_weight.mean()
        problem = cls(
            data=result.data,
            operator=result.operator,
            posterior=result.posterior,
            atlas=result.atlas,
            sample_weight=sample_weight,
            has_second_stage=has_second_stage,
            discarded_samples=discarded_samples,
        )
        if result.full_data is None or result.full_operator is None:
            return problem
        subsample_weight = None if sample_weight is None else sample_weight[result.subsample_rows]
        return replace(
            problem,
            data=result.full_data,
            operator=result.full_operator,
            subsample=replace(problem, sample_weight=subsample_weight),
            subsample_rows=result.subsample_rows,
        )

    @property
    def n_samples(self) -> int:
        return len(self.data.targets)

    @property
    def in_memory_problem(self) -> RegressionProblem:
        """The subsample of a large dataset, or else this problem."""
        return self if self.subsample is None else self.subsample

    @property
    def in_memory_rows(self) -> IndexArray:
        """The indices of the samples of `in_memory_problem`."""
        return np.arange(self.n_samples) if self.subsample_rows is None else self.subsample_rows

    @cached_property
    def likelihoods(self) -> list[Likelihood]:
        """The unweighted likelihood of each task."""
        return list(self.data.preprocessor.likelihoods)

    @property
    def has_covariates(self) -> bool:
        return self.data.design.size > 0

    @property
    def needs_out_of_fold(self) -> bool:
        """Whether a later step reads the out-of-fold predictions. If none does, they may be left at 0."""
        needs_calibration = any(likelihood.needs_calibration for likelihood in self.likelihoods)
        return self.has_second_stage or self.has_covariates or needs_calibration

    @cached_property
    def feature_prior(self) -> FeaturePrior:
        sds = self.data.preprocessor.feature_sds
        return FeaturePrior.from_features(sds, self.operator.layout.view_slices, self.atlas)

    @cached_property
    def nuisance_design(self) -> FloatArray:
        return build_nuisance_design(self.data)

    @cached_property
    def score_weights(self) -> FloatArray:
        """The K x P weights that compute the scores from the features."""
        return self.posterior.compute_score_weights()

    @cached_property
    def scores(self) -> FloatArray:
        """The scores from the features alone, without the labels, as for new samples."""
        return self.operator.matmat(self.score_weights.T)

    @cached_property
    def is_well_determined(self) -> BoolArray:
        """Whether the features determine each factor's score.

        Any other factor may have been learned from the labels, which leaks them even into out-of-fold predictions.
        """
        return np.diag(self.posterior.compute_score_covariance()) < MAX_SCORE_VARIANCE

    @cached_property
    def score_design(self) -> FloatArray:
        """The nuisance design, and then the scores."""
        return np.hstack([self.nuisance_design, self.scores])

    @cached_property
    def score_design_products(self) -> FloatArray:
        """The product of the transposed `score_design` with X."""
        return self.operator.rmatmat(self.score_design).T

    @cached_property
    def basis_mask(self) -> BoolArray:
        """The columns of `score_design` that the regressions on all features use: all but the ill-determined scores."""
        return np.append(np.ones(self.nuisance_design.shape[1], bool), self.is_well_determined)

    @cached_property
    def covariance_model(self) -> CovarianceModel:
        """The regression of the features on the columns in `basis_mask`."""
        basis = self.score_design[:, self.basis_mask]
        return CovarianceModel.fit(self.operator, basis, self.score_design_products[self.basis_mask])

    @cached_property
    def residual_loadings(self) -> FloatArray:
        """The leading directions of the features' covariance that `covariance_model` lacks."""
        basis = self.score_design[:, self.basis_mask]
        return fit_residual_loadings(self.operator, basis, self.covariance_model)

    def make_training_masks(self, rng: np.random.Generator) -> list[BoolArray]:
        """Return the mask of the training samples of each inner fold, and last a mask of all samples."""
        strata = compute_strata(self.data.preprocessor.outcomes, self.data.targets)
        fold_indices = assign_folds(strata, self.data.groups, N_INNER_FOLDS, rng)
        inner_masks = [fold_indices != fold for fold in np.unique(fold_indices)]
        return [*inner_masks, np.ones(self.n_samples, bool)]

    def make_full_folds(self) -> list[TaskFold]:
        """Return the fold of all labeled samples of each task."""
        return [TaskFold(self, task) for task in range(len(self.likelihoods))]

    def make_zero_predictor(self, n_rows: int = 1) -> LinearPredictor:
        """Return a predictor whose coefficients are all 0."""
        return LinearPredictor.from_zeros(n_rows, self.posterior.n_factors, self.operator.n_features)

    def get_likelihood(self, task: int, rows: BoolArray | IndexArray) -> Likelihood:
        """Return the task's likelihood for the samples `rows`, with their weights if there are any."""
        if self.sample_weight is None:
            return self.likelihoods[task]
        return WeightedLikelihood(self.likelihoods[task], self.sample_weight[rows])

    def compute_effective_size(self, task: int, mask: BoolArray | None = None) -> float:
        """Compute the effective sample size of the task's labeled samples in `mask`, by Kish's design effects."""
        y = self.data.targets[:, task]
        is_used = ~np.isnan(y)
        if mask is not None:
            is_used &= mask
        n_labeled = np.count_nonzero(is_used)
        if not n_labeled:
            return 0.0
        effective_size = float(n_labeled)
        if self.sample_weight is not None:
            weights = self.sample_weight[is_used]
            effective_size = float(weights.sum() ** 2 / np.sum(weights**2))
        if self.data.groups is not None:
            # A group counts as one sample to the extent that its members have the same label.
            groups = self.data.groups[is_used]
            mean_group_size = n_labeled / np.count_nonzero(np.bincount(groups))
            effective_size /= 1 + (mean_group_size - 1) * compute_intraclass_correlation(y[is_used], groups)
        return float(effective_size)

    def compute_total_weights(self, predictor: LinearPredictor) -> FloatArray:
        """Compute the T x P feature weights that are equivalent to `predictor`, including its factor weights."""
        return predictor.feature_weights + predictor.factor_weights @ self.score_weights


class TaskFold:
    """The labeled training samples of one task in one fold, with their null model of intercept and covariates.

    Without `training_mask`, the fold has all labeled samples.

    Attributes
    ----------
    mask : array of shape (N,)
        Selects the fold's samples. The other arrays have a row per selected sample.
    likelihood, link : Likelihood
        The likelihood that is fitted, and the one that converts η to predictions. They differ for the hinge loss.
    link_scale : float
        Converts η from the scale of `likelihood` to that of `link`.
    nuisance : array
        The design of the null model, scaled so that its coefficients have standard normal priors.
    null_coefficients, null_eta : arrays
        The null model's coefficients of `nuisance_design`, and its linear predictor, on the scale of `link`.
    """

    def __init__(self, problem: RegressionProblem, task: int, training_mask: BoolArray | None = None) -> None:
        self.task = task
        self.mask = ~np.isnan(problem.data.targets[:, task])
        if training_mask is not None:
            self.mask &= training_mask
        self.y = problem.data.targets[self.mask, task]
        self.effective_size = problem.compute_effective_size(task, self.mask)
        self.likelihood = problem.get_likelihood(task, self.mask)
        self.link = self.likelihood.link
        self.link_scale = self.link.eta_scale / self.likelihood.eta_scale

        self.nuisance = NUISANCE_PRIOR_SD * problem.nuisance_design[self.mask]
        if problem.has_covariates or problem.sample_weight is not None:
            scaled_coefficients = fit_ridge(self.link, self.y, self.nuisance)
        else:
            # Samples with the same label are then alike, and each Newton step needs only one of them.
            labels, counts = np.unique_counts(self.y)
            weighted_link = WeightedLikelihood(self.link, counts.astype(float))
            scaled_coefficients = fit_ridge(weighted_link, labels, self.nuisance[: len(labels)])
        self.null_coefficients = NUISANCE_PRIOR_SD * scaled_coefficients
        self.null_intercept = self.null_coefficients[0]
        self.null_eta = self.nuisance @ scaled_coefficients

    @cached_property
    def working_response(self) -> FloatArray:
        """The labels on the scale of `link`: one Newton step from the null model."""
        gradient, curvature = compute_derivatives(self.link, self.y, self.null_eta)
        return gradient * len(gradient) / np.maximum(curvature.sum(), 1e-8)

    def fit_laplace(self, columns: FloatArray, prior_sds: FloatArray, offset: FloatArray | float = 0.0) -> LaplaceFit:
        """Fit a Bayesian regression on `columns`, which has only the fold's rows, at the effective sample size."""
        return fit_laplace(
            self.link,
            self.y,
            nuisance=self.nuisance,
            columns=columns,
            prior_sds=prior_sds,
            offset=offset,
            likelihood_weight=self.effective_size / len(self.y),
        )
