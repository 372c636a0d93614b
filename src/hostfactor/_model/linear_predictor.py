"""The coefficients of the linear predictor η, their posterior draws, and the clinical and kernel terms added to η."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.name_matching import normalize_labels
from hostfactor._data.view import make_view_slices
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_count, format_items
from hostfactor._outcomes import Outcome
from hostfactor._preprocessing.covariates import CovariateEncoder

# The name of the kernel terms in result tables.
NONLINEAR_TERM = "nonlinear"
# A predictor this many standard deviations from its training mean is probably a data entry error, or in other units.
PREDICTOR_OUTLIER_SDS = 6.0


@dataclass(frozen=True)
class LinearPredictor:
    """The coefficients of one linear predictor per row. A row is a task, or a member of an ensemble.

    With factor scores s and standardized features x, from which the covariates' effects are removed,

        η = intercept + factor_weights · s + feature_weights · x.

    A fitted model holds the equivalent residual form, which separates the effects that act through the factors from
    the direct effects:

        η = intercept + factor_weights · s + feature_weights · (x − loadingsᵀ s).

    Attributes
    ----------
    intercept : array of shape (T,)
    factor_weights : array of shape (T, K)
    feature_weights : array of shape (T, P)
    out_of_fold : array of shape (N, T), optional
        The training samples' η from the inner folds, up to a constant.
    variance_fractions : array of shape (T, K + 1), optional
        The fraction of the training variance of η that is due to each factor, and last to the direct effects.
    is_residual_form : bool
    """

    intercept: FloatArray
    factor_weights: FloatArray
    feature_weights: FloatArray
    out_of_fold: FloatArray | None = None
    variance_fractions: FloatArray | None = None
    is_residual_form: bool = False

    @classmethod
    def from_zeros(cls, n_rows: int, n_factors: int, n_features: int) -> LinearPredictor:
        """Allocate `n_rows` predictors whose coefficients are all zero."""
        return cls(
            intercept=np.zeros(n_rows),
            factor_weights=np.zeros((n_rows, n_factors)),
            feature_weights=np.zeros((n_rows, n_features), np.float32),
        )

    @classmethod
    def from_rows(cls, predictors: Sequence[LinearPredictor]) -> LinearPredictor:
        """Concatenate the rows of `predictors`, and their out-of-fold predictions if all of them have any."""
        out_of_fold = [predictor.out_of_fold for predictor in predictors if predictor.out_of_fold is not None]
        return cls(
            intercept=np.concatenate([predictor.intercept for predictor in predictors]),
            factor_weights=np.concatenate([predictor.factor_weights for predictor in predictors]),
            feature_weights=np.concatenate([predictor.feature_weights for predictor in predictors]),
            out_of_fold=np.hstack(out_of_fold) if len(out_of_fold) == len(predictors) else None,
        )

    @property
    def n_tasks(self) -> int:
        return len(self.intercept)

    def to_residual_form(self, loadings: FloatArray) -> LinearPredictor:
        """Move the part of `feature_weights` that acts through the factors into `factor_weights`.

        The out-of-fold predictions are dropped, because a fitted model holds no per-sample data.
        """
        if self.is_residual_form:
            raise ValueError("The linear predictor is already in residual form.")
        factor_weights = self.factor_weights + self.feature_weights @ loadings.T
        return replace(self, factor_weights=factor_weights, out_of_fold=None, is_residual_form=True)

    def select_features(self, mask: BoolArray) -> LinearPredictor:
        return replace(self, feature_weights=self.feature_weights[:, mask])


@dataclass(frozen=True)
class TaskDraws:
    """D posterior draws of the deviation of one task's η from its point estimate.

    For a sample with scores s and residuals r, a draw is coefficients · (1, s, r[feature_indices], dense_weights · r),
    plus its normal deviate times the standard deviation of all that the features leave undetermined.

    Attributes
    ----------
    coefficients : array of shape (D, 1 + K + G + F)
    feature_indices : array of shape (G,)
    dense_weights : array of shape (F, P)
    variance : array of shape (D,)
        The variance due to the sample's unknown true scores and, for a continuous target, to its noise.
    normal_deviates : array of shape (D,)
    """

    coefficients: FloatArray
    feature_indices: IndexArray
    dense_weights: FloatArray
    variance: FloatArray
    normal_deviates: FloatArray


@dataclass(frozen=True)
class ClinicalTerms:
    """The term weights · z of η, where z holds the C standardized design columns of the clinical predictors.

    Attributes
    ----------
    variables : list of CovariateEncoder
    weights : array of shape (T, C)
    covariance : array of shape (T, C, C)
        The posterior covariance of the weights.
    variance_fractions : array of shape (T, n_variables)
        Each variable's fraction of the training variance of η.
    baseline_coefficients : array of shape (T, 1 + C)
        The intercept and weights of the model without genes, against which the genes' gain is measured.
    baseline_outcomes : list of Outcome
        The outcomes, calibrated for that model.
    """

    variables: list[CovariateEncoder]
    weights: FloatArray
    covariance: FloatArray
    variance_fractions: FloatArray
    baseline_coefficients: FloatArray
    baseline_outcomes: list[Outcome]

    @property
    def column_slices(self) -> list[slice]:
        """The design columns of each variable."""
        return list(make_view_slices([len(variable.mean) for variable in self.variables]))

    def build_design(self, values_by_name: Mapping[str, Sequence[Any]]) -> tuple[FloatArray, list[Diagnostic]]:
        """Build the design matrix, with NaN for a missing value or a level that training did not have."""
        absent_names = [variable.name for variable in self.variables if variable.name not in values_by_name]
        if absent_names:
            raise InputError(
                f"The model also predicts from {format_items(absent_names)}. Provide the values in --samples, or as "
                "predictors in Python. An unknown value may be left blank."
            )
        designs = []
        diagnostics = []
        for variable in self.variables:
            values = normalize_labels(values_by_name[variable.name], variable.levels)
            design = variable.transform(values_by_name[variable.name])
            designs.append(design)
            diagnostics += _diagnose_predictor(variable, values, design)
        return np.hstack(designs), diagnostics


def _diagnose_predictor(variable: CovariateEncoder, values: list[Any], design: FloatArray) -> list[Diagnostic]:
    """Report the missing values, unseen levels and outliers of one clinical predictor."""
    name = variable.name
    diagnostics = []
    unknown_rows = np.flatnonzero(np.isnan(design[:, 0]))
    if unknown_rows.size:
        unseen_levels = dict.fromkeys(values[row] for row in unknown_rows if values[row] is not None)
        cause = f"missing or was not seen in training ({format_items(unseen_levels)})" if unseen_levels else "missing"
        sample_count = format_count(unknown_rows.size, "sample")
        message = f"{name!r} is {cause} for {sample_count}, so the training mean is imputed."
        diagnostics.append(make_info("predictor_imputed", message, name=name, n_samples=unknown_rows.size))
    outlier_rows = np.flatnonzero(np.abs(design[:, 0]) > PREDICTOR_OUTLIER_SDS)
    if outlier_rows.size:
        message = (
            f"{name!r} is {format_items(values[row] for row in outlier_rows)}, far from its training mean of "
            f"{variable.mean[0]:.3g}. Check the values and their units."
        )
        diagnostics.append(make_info("predictor_outlier", message, name=name, n_samples=outlier_rows.size))
    return diagnostics


@dataclass(frozen=True)
class KernelTerm:
    """A Gaussian process term of one task's η, in a radial basis function expansion of a few factor scores s.

    The term is weights · (1, s, exp(−|s − center|² / (2 length_scale²)) for each center).
    """

    task: int
    factor_indices: IndexArray
    centers: FloatArray
    length_scale: float
    weights: FloatArray
    covariance_root: FloatArray  # The posterior covariance of the weights is this matrix times its transpose.
    variance_fraction: float  # The term's fraction of the training variance of η.

    def compute_basis(self, scores: FloatArray) -> FloatArray:
        """Evaluate the basis functions that `weights` multiply, from the scores of all factors."""
        inputs = scores[:, self.factor_indices]
        kernel = compute_rbf_kernel(inputs, self.centers, self.length_scale)
        return np.column_stack([np.ones(len(inputs)), inputs, kernel])


def compute_rbf_kernel(points: FloatArray, centers: FloatArray, length_scale: float) -> FloatArray:
    """Compute the radial basis function (squared exponential) kernel between `points` and `centers`."""
    squared_distances = np.sum(points**2, axis=1)[:, None] - 2 * points @ centers.T + np.sum(centers**2, axis=1)
    return np.exp(-squared_distances / (2 * length_scale**2))


class AdditiveTerms(NamedTuple):
    """The clinical and kernel terms of η for some samples. Each array has shape (N, T)."""

    terms: dict[str, FloatArray]  # By the name that result tables show.
    missing_variance: FloatArray  # The variance of η that is due to missing predictors.
    coefficient_variance: FloatArray  # The variance of the terms that is due to the uncertainty of their weights.


def compute_additive_terms(
    clinical: ClinicalTerms | None,
    design: FloatArray,
    kernels: Sequence[KernelTerm] | None,
    scores: FloatArray,
    n_tasks: int,
) -> AdditiveTerms:
    """Evaluate the clinical terms on their `design` matrix, and the kernel terms on the factor `scores`."""
    terms: dict[str, FloatArray] = {}
    missing_variance = np.zeros((len(scores), n_tasks))
    coefficient_variance = np.zeros((len(scores), n_tasks))
    if clinical is not None:
        imputed = np.nan_to_num(design)
        coefficient_variance += np.einsum("nc,tcd,nd->nt", imputed, clinical.covariance, imputed, optimize=True)
        for variable, columns in zip(clinical.variables, clinical.column_slices, strict=True):
            weights = clinical.weights[:, columns]
            terms[format_term_name(variable)] = imputed[:, columns] @ weights.T
            is_missing = np.isnan(design[:, columns.start])
            missing_variance += np.outer(is_missing, _compute_term_variance(variable, weights))
    if kernels is not None:
        terms[NONLINEAR_TERM] = np.zeros((len(scores), n_tasks))
        for kernel in kernels:
            basis = kernel.compute_basis(scores)
            terms[NONLINEAR_TERM][:, kernel.task] = basis @ kernel.weights
            coefficient_variance[:, kernel.task] += np.sum((basis @ kernel.covariance_root) ** 2, axis=1)
    return AdditiveTerms(terms, missing_variance, coefficient_variance)


def format_term_name(variable: CovariateEncoder) -> str:
    return f"predictor({variable.name})"


def _compute_term_variance(variable: CovariateEncoder, weights: FloatArray) -> FloatArray:
    """Compute, per task, the variance of one variable's term over the training samples."""
    if not variable.levels:
        return weights[:, 0] ** 2
    level_effects = weights / variable.sd
    level_frequencies = variable.mean
    return np.maximum(level_effects**2 @ level_frequencies - (level_effects @ level_frequencies) ** 2, 0)
