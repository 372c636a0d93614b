"""Add clinical predictors to the linear predictors by pre-validation, and calibrate the outcomes.

A linear predictor overfits its training samples, so in a joint regression it would displace every other term. The
second stage therefore regresses on its out-of-fold predictions (pre-validation; Tibshirani and Efron 2002).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._data.metadata import MetadataColumn
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._model.linear_predictor import ClinicalTerms, KernelTerm, LinearPredictor
from hostfactor._outcomes import Outcome, iter_task_slices
from hostfactor._preprocessing.covariates import CovariateEncoder
from hostfactor._regression.problem import RegressionProblem, TaskFold
from hostfactor._regression.solvers import LaplaceFit, average_by_evidence


@dataclass(frozen=True, kw_only=True)
class AdditiveModel:
    """The linear predictors, and the terms that the second stage has added to them."""

    linear: LinearPredictor
    out_of_fold: FloatArray  # N x T: the out-of-fold η of all terms together, up to a constant per task.
    linear_scale: FloatArray  # T: what the second stage has multiplied the linear predictors by.
    clinical: ClinicalTerms | None = None
    kernels: list[KernelTerm] | None = None

    @classmethod
    def from_linear(cls, linear: LinearPredictor) -> AdditiveModel:
        """Create a model without second-stage terms."""
        assert linear.out_of_fold is not None
        return cls(linear=linear, out_of_fold=linear.out_of_fold, linear_scale=np.ones(linear.n_tasks))

    @property
    def centered_out_of_fold(self) -> FloatArray:
        return self.out_of_fold - self.out_of_fold.mean(axis=0)

    def rescale(self, intercept: FloatArray, scale: FloatArray, out_of_fold: FloatArray) -> AdditiveModel:
        """Multiply each task's terms by its `scale`, and replace the intercepts and the out-of-fold predictions."""
        factor_weights = self.linear.factor_weights * scale[:, None]
        feature_weights = (self.linear.feature_weights * scale[:, None]).astype(np.float32)
        clinical = self.clinical
        if clinical is not None:
            clinical = replace(
                clinical,
                weights=clinical.weights * scale[:, None],
                covariance=clinical.covariance * scale[:, None, None] ** 2,
            )
        return replace(
            self,
            linear=LinearPredictor(intercept, factor_weights, feature_weights),
            out_of_fold=out_of_fold,
            linear_scale=self.linear_scale * scale,
            clinical=clinical,
        )


def calibrate_outcomes(problem: RegressionProblem, intercept: FloatArray, out_of_fold: FloatArray) -> list[Outcome]:
    """Fit the parameters with which each outcome converts η to probabilities, on out-of-fold predictions."""
    # Every term of η is centered, so the intercept is the mean of the model's predictions.
    eta = out_of_fold - out_of_fold.mean(axis=0) + intercept
    weights = np.ones(len(eta)) if problem.sample_weight is None else problem.sample_weight
    targets = problem.data.targets
    outcomes = []
    for outcome, tasks in iter_task_slices(problem.data.preprocessor.outcomes):
        is_labeled = ~np.isnan(targets[:, tasks.start])
        outcomes.append(outcome.calibrate(targets[is_labeled, tasks], eta[is_labeled, tasks], weights[is_labeled]))
    return outcomes


# The regression with clinical predictors is averaged over these priors (Bayesian model averaging), so that
# uninformative predictors, or uninformative genes, cost almost no accuracy.
# Maps the prior standard deviation of a clinical weight, in log odds per standard deviation, to its probability.
CLINICAL_PRIOR_SDS = {0.0: 0.4, 0.25: 0.2, 0.7: 0.2, 2.0: 0.2}
# Maps the prior mean and standard deviation of the linear predictor's weight to their probability: the linear predictor
# is omitted, or keeps about its full weight.
LINEAR_WEIGHT_PRIORS = {(0.0, 0.0): 0.3, (1.0, 0.3): 0.7}


class ClinicalDesign(NamedTuple):
    """The encoded clinical predictors."""

    encoders: list[CovariateEncoder]
    values: FloatArray  # N x C, standardized. A missing value is imputed by the mean.


def encode_clinical_predictors(columns: Sequence[MetadataColumn]) -> ClinicalDesign:
    """Validate and standardize the clinical predictors."""
    for column in columns:
        n_observed = len(column.observed_values)
        if not n_observed:
            raise InputError(f"Predictor {column.name!r} has no values.")
        if len(column.levels) > max(2, n_observed / 2):
            raise InputError(
                f"Predictor {column.name!r} has {len(column.levels):,} levels among {n_observed:,} samples: "
                f"{format_items(sorted(column.levels))}. It looks like an identifier, which cannot predict new samples."
            )
    encoders = [CovariateEncoder.fit(column) for column in columns]
    blocks = [encoder.transform(column.values) for encoder, column in zip(encoders, columns, strict=True)]
    return ClinicalDesign(encoders, np.nan_to_num(np.hstack(blocks)))


def add_clinical_terms(problem: RegressionProblem, model: AdditiveModel, design: ClinicalDesign) -> AdditiveModel:
    """Regress each task on the clinical predictors together with the out-of-fold predictions of `model`."""
    folds = problem.make_full_folds()
    linear_eta = model.centered_out_of_fold
    fits = [_fit_combined_model(fold, design.values, linear_eta[:, fold.task]) for fold in folds]
    intercept = np.array([fit.intercept for fit in fits])
    linear_scale = np.array([fit.weights[0] for fit in fits])
    weights = np.array([fit.weights[1:] for fit in fits])
    out_of_fold = intercept + linear_eta * linear_scale + design.values @ weights.T
    for fold, fit in zip(folds, fits, strict=True):
        out_of_fold[fold.mask, fold.task] = fit.leave_one_out

    baseline_coefficients, baseline_outcomes = _fit_clinical_baseline(problem, folds, design.values)
    clinical = ClinicalTerms(
        variables=design.encoders,
        weights=weights,
        covariance=np.array([fit.covariance[1:, 1:] for fit in fits]),
        variance_fractions=np.zeros((len(folds), len(design.encoders))),
        baseline_coefficients=baseline_coefficients,
        baseline_outcomes=baseline_outcomes,
    )
    return replace(model.rescale(intercept, linear_scale, out_of_fold), clinical=clinical)


def _fit_combined_model(fold: TaskFold, design: FloatArray, linear_eta: FloatArray) -> LaplaceFit:
    """Regress on the centered `linear_eta`, whose weight is first and is never negative, and on `design`."""
    columns = np.column_stack([linear_eta, design])[fold.mask]
    fits = []
    for (linear_mean, linear_sd), linear_probability in LINEAR_WEIGHT_PRIORS.items():
        for clinical_sd, clinical_probability in CLINICAL_PRIOR_SDS.items():
            prior_sds = np.append(linear_sd, np.full(design.shape[1], clinical_sd * fold.link.eta_scale))
            fit = fold.fit_laplace(columns, prior_sds, offset=linear_mean * columns[:, 0])
            fit.weights[0] += linear_mean
            if fit.weights[0] >= 0:
                log_prior = np.log(linear_probability * clinical_probability)
                fits.append(fit._replace(log_evidence=fit.log_evidence + log_prior))
    return average_by_evidence(fits)


def _fit_clinical_baseline(
    problem: RegressionProblem, folds: Sequence[TaskFold], design: FloatArray
) -> tuple[FloatArray, list[Outcome]]:
    """Fit the model without genes, and return its T x (1 + C) coefficients and its calibrated outcomes."""
    fits = []
    for fold in folds:
        unit_sds = np.full(design.shape[1], fold.link.eta_scale)
        candidates = [fold.fit_laplace(design[fold.mask], sd * unit_sds) for sd in CLINICAL_PRIOR_SDS if sd > 0]
        fits.append(average_by_evidence(candidates))
    coefficients = np.array([[fit.intercept, *fit.weights] for fit in fits])
    intercept = coefficients[:, 0]
    out_of_fold = intercept + design @ coefficients[:, 1:].T
    for fold, fit in zip(folds, fits, strict=True):
        out_of_fold[fold.mask, fold.task] = fit.leave_one_out
    return coefficients, calibrate_outcomes(problem, intercept, out_of_fold)
