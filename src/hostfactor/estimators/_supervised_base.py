"""The base class of the estimators that have outcomes."""

from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from hostfactor._arrays import FloatArray
from hostfactor._data.metadata import MetadataColumn, get_class_key
from hostfactor._errors import InputError
from hostfactor._model import tables
from hostfactor._model.fitted_model import FittedModel
from hostfactor.estimators._base import FactorEstimator
from hostfactor.estimators._inputs import (
    apply_sample_weight,
    convert_columns,
    convert_sample_weight,
)


class _OutcomePrediction(NamedTuple):
    """The linear predictors of one outcome's tasks, and their variances."""

    outcome: Any  # An `Outcome` of the estimator's kind.
    eta: FloatArray
    variance: FloatArray


class SupervisedEstimator(FactorEstimator):
    """The methods that the estimators with outcomes share."""

    __metadata_request__fit: ClassVar = {"groups": True, "covariates": True, "predictors": True, "cohorts": True}
    __metadata_request__predict: ClassVar = {"covariates": True, "predictors": True}
    __metadata_request__score: ClassVar = {"covariates": True, "predictors": True}

    def fit(
        self,
        X: Any,
        y: Any = None,
        groups: Any = None,
        covariates: Any = None,
        *,
        predictors: Any = None,
        cohorts: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Fit the factors and the outcome model.

        Parameters
        ----------
        X : array-like, sparse matrix, DataFrame or AnnData of shape (n_samples, n_genes), dict of them, or MuData
            The measurements, with NaN for missing values. The views of a dict or a MuData are joined by sample id.
        y : array-like, Series or DataFrame
            The outcomes, as the class describes them. If both `X` and `y` have sample ids, they are joined by id, as
            are the arguments below.
        groups : array-like of shape (n_samples,), optional
            The subject of each sample, if a subject can have several samples.
        covariates : DataFrame, dict or array-like, optional
            Variables, such as the batch, whose effects are removed from the genes.
        predictors : DataFrame, dict or array-like, optional
            Clinical variables that predict the outcomes together with the genes.
        cohorts : array-like of shape (n_samples,), optional
            The cohort of each sample. Each cohort is normalized separately.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each sample in the outcome model. Only the ratios matter. A sample of weight 0 is dropped.

        Returns
        -------
        self
        """
        dataset = self._build_dataset(X, y, groups, covariates, predictors, cohorts)
        if sample_weight is not None:
            dataset = apply_sample_weight(dataset, convert_sample_weight(sample_weight, X, dataset.n_samples))
        return self._fit_dataset(dataset)

    def predict(self, X: Any, covariates: Any = None, predictors: Any = None) -> np.ndarray:
        """Predict each sample's class, value or risk.

        Parameters
        ----------
        X, covariates, predictors
            As in `predict_table`.

        Returns
        -------
        ndarray of shape (n_samples,), or (n_samples, n_outcomes) for several outcomes
        """
        predictions = self._predict_outcomes(X, covariates, predictors)
        columns = [outcome.predict(eta, variance) for outcome, eta, variance in predictions]
        if len(columns) == 1:
            return columns[0]
        if len({column.dtype.kind for column in columns}) > 1:
            columns = [column.astype(object) for column in columns]
        return np.column_stack(columns)

    def score(self, X: Any, y: Any, sample_weight: Any = None, covariates: Any = None, predictors: Any = None) -> float:
        """Compute the accuracy, R² or Harrell's C over the samples that have a label.

        Parameters
        ----------
        X, covariates, predictors
            As in `predict_table`.
        y : as in `fit`
            The true outcomes. Several are matched by column name, or else by position.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each sample in the metric.

        Returns
        -------
        float
            The mean over the outcomes.
        """
        predicted = self.predict(X, covariates, predictors)
        n_samples = len(predicted)
        weights = convert_sample_weight(1.0 if sample_weight is None else sample_weight, X, n_samples)
        scores = []
        for column, predicted_values in zip(self._parse_test_y(y, X), predicted.reshape(n_samples, -1).T, strict=True):
            column.validate_length(n_samples)
            is_labeled = column.observed_mask
            if not weights[is_labeled].any():
                raise InputError(f"No sample has both a label for {column.name!r} and a positive weight.")
            scores.append(
                self._compute_score(column.observed_values, predicted_values[is_labeled], weights[is_labeled])
            )
        return float(np.mean(scores))

    def explain(self, X: Any, covariates: Any = None, predictors: Any = None, *, by_view: bool = False) -> pd.DataFrame:
        """Decompose each sample's linear predictor into additive contributions.

        Parameters
        ----------
        X, covariates, predictors
            As in `predict_table`.
        by_view : bool, default=False
            If True, the genes' contribution is split by view, and not into networks and direct effects.

        Returns
        -------
        DataFrame
            One row per sample and task, with the intercept, each network, the direct effects and any other terms.
        """
        prediction = self._predict_samples(X, covariates, predictors)
        return tables.build_contribution_table(self.model_, prediction, by_view=by_view)

    def signature(self) -> pd.DataFrame:
        """Return the weight of each gene in the linear predictor.

        Returns
        -------
        DataFrame
            One row per task and gene, with `weight`, its parts `networks` and `direct`, `mean` and `intercept`.
        """
        check_is_fitted(self)
        return tables.build_signature_table(self.model_)

    def weight_intervals(self) -> pd.DataFrame:
        """Return the weight of each factor in the linear predictor, after Gibbs sampling.

        Returns
        -------
        DataFrame
            One row per task and factor, with the weight and its 90% credible interval.
        """
        check_is_fitted(self)
        return tables.build_weight_interval_table(self.model_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _set_fitted_attributes(self, model: FittedModel) -> None:
        super()._set_fitted_attributes(model)
        self.shares_ = tables.build_variance_fraction_table(model)
        self.view_shares_ = tables.build_view_fraction_table(model)
        self.predictor_weights_ = None if model.clinical is None else tables.build_predictor_weight_table(model)
        self.panel_ = tables.build_panel_table(model) if model.is_panel else None

    def _parse_outcomes(self, y: Any, X: Any) -> list[MetadataColumn]:
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        return self._parse_y(y, X)

    def _parse_y(self, y: Any, X: Any) -> list[MetadataColumn]:
        """Parse `y` into one column per outcome of the estimator's kind."""
        columns = convert_columns(y, X, "y")
        return [MetadataColumn.from_values(name, values, self.outcome_kind) for name, values in columns.items()]

    def _compute_score(self, true_values: list[Any], predicted_values: np.ndarray, weights: FloatArray) -> float:
        """Compute the metric of one outcome. The default is the accuracy, whatever the labels' case and spacing."""
        is_correct = [
            true == predicted or get_class_key(true) == get_class_key(predicted)
            for true, predicted in zip(true_values, predicted_values, strict=True)
        ]
        return np.average(is_correct, weights=weights)

    def _predict_outcomes(
        self, X: Any, covariates: Any, predictors: Any, *, reject_shift: bool = True
    ) -> list[_OutcomePrediction]:
        result = self._predict_samples(X, covariates, predictors, reject_shift=reject_shift).result
        return [
            _OutcomePrediction(outcome, result.eta[:, tasks], result.variance[:, tasks])
            for outcome, tasks in self.model_.outcome_slices
        ]
