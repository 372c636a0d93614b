"""The estimators that fit the factors and an outcome model together: one for each type of outcome."""

from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from hostfactor._arrays import FloatArray
from hostfactor._associations.analysis import estimate_hazard_ratios
from hostfactor._associations.samples import validate_adjustments
from hostfactor._data.metadata import CLASSES, CONTINUOUS, MetadataColumn
from hostfactor._data.name_matching import normalize_labels
from hostfactor._errors import InputError, emit_warning
from hostfactor._formatting import format_items
from hostfactor._model.fitted_model import FittedModel
from hostfactor._outcomes import (
    ORDERED,
    SURVIVAL,
    CategoricalOutcome,
    OrdinalOutcome,
    Polarity,
    SurvivalOutcome,
    detect_polarity,
    find_event_column,
    parse_ordinal_column,
    parse_survival_target,
    split_time_event,
)
from hostfactor._outcomes.survival_statistics import StepFunction, make_harrell_metric
from hostfactor._settings import OutcomeSettings, Settings
from hostfactor.estimators._base import FactorEstimator, FactorModel
from hostfactor.estimators._docstrings import (
    CLASS_ATTRIBUTES,
    SUPERVISED_ATTRIBUTES,
    SURVIVAL_ATTRIBUTES,
    THRESHOLD_ATTRIBUTES,
    complete_docstring,
)
from hostfactor.estimators._inputs import (
    convert_columns,
    convert_model_dataset,
    convert_variables,
    select_outcome_cells,
)
from hostfactor.estimators._supervised_base import SupervisedEstimator


@dataclass(frozen=True, eq=False)
class SurvivalFunction:
    """One sample's probability `y` of no event up to each time of `x`, with scikit-survival's attribute names."""

    x: FloatArray
    y: FloatArray

    def __call__(self, times: Any) -> FloatArray:
        return StepFunction(self.x, np.append(1.0, self.y)).evaluate(times)


class ProbabilisticClassifier(ClassifierMixin, SupervisedEstimator):
    """The methods that the estimators of unordered and of ordered classes share."""

    __metadata_request__predict_proba: ClassVar = {"covariates": True, "predictors": True}
    score = SupervisedEstimator.score  # The mixin's version takes no covariates and no unlabeled samples.

    def predict_proba(self, X: Any, covariates: Any = None, predictors: Any = None) -> Any:
        """Predict the probability of each class.

        Parameters
        ----------
        X, covariates, predictors
            As in `predict_table`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or a list of them for several outcomes
            The columns are in the order of `classes_`.
        """
        predictions = self._predict_outcomes(X, covariates, predictors)
        return _unwrap_single([outcome.predict_estimates(eta, variance) for outcome, eta, variance in predictions])

    def _parse_test_y(self, y: Any, X: Any) -> list[MetadataColumn]:
        """Parse `y` as plain labels, so that a class which training lacked counts as an error and does not raise."""
        columns = select_outcome_cells(y, X, self.model_.outcome_column_names)
        return [MetadataColumn(name, normalize_labels(cells.values), CLASSES) for name, cells in columns.items()]

    def _set_fitted_attributes(self, model: FittedModel) -> None:
        super()._set_fitted_attributes(model)
        outcomes = [outcome for outcome in model.outcomes if isinstance(outcome, CategoricalOutcome | OrdinalOutcome)]
        self.classes_ = _unwrap_single([np.array(outcome.classes) for outcome in outcomes])


def _has_one_outcome(estimator: FactorEstimator) -> bool:
    """Return False only if `estimator` is a classifier that was fitted to several outcomes."""
    return not isinstance(getattr(estimator, "classes_", None), list)


@complete_docstring(
    "fit(X, metadata['label'], groups=metadata['subject'])",
    [SUPERVISED_ATTRIBUTES, CLASS_ATTRIBUTES, THRESHOLD_ATTRIBUTES],
)
class FactorClassifier(ProbabilisticClassifier, Settings):
    """Classification from expression, through sparse factors and direct gene effects that are fitted jointly.

    `y` may have several columns, and None or NaN for an unlabeled sample. For several outcomes, `classes_` and
    `predict_proba` are lists.
    """

    outcome_kind = CLASSES
    __metadata_request__decision_function: ClassVar = {"covariates": True, "predictors": True}

    @available_if(_has_one_outcome)
    def decision_function(self, X: Any, covariates: Any = None, predictors: Any = None) -> FloatArray:
        """Compute the log odds, for a model of one outcome. Their ranking is valid even for shifted data.

        Parameters
        ----------
        X, covariates, predictors
            As in `predict_table`.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            The log odds of the second of two classes, or of each of several classes against the rest.
        """
        outcome, eta, variance = self._predict_outcomes(X, covariates, predictors, reject_shift=False)[0]
        log_odds = outcome.compute_log_odds(eta, variance)
        return log_odds[:, 0] if log_odds.shape[1] == 1 else log_odds

    def _parse_y(self, y: Any, X: Any) -> list[MetadataColumn]:
        columns = []
        for name, values in convert_columns(y, X, "y").items():
            labels = normalize_labels(values)
            non_integers = [
                label for label in dict.fromkeys(labels) if isinstance(label, float) and not label.is_integer()
            ]
            if non_integers:
                raise InputError(
                    f"Unknown label type: {name!r} is continuous ({format_items(non_integers, 3)}). Use "
                    "FactorRegressor for it."
                )
            columns.append(MetadataColumn(name, labels, CLASSES))
        return columns

    def _set_fitted_attributes(self, model: FittedModel) -> None:
        super()._set_fitted_attributes(model)
        outcomes = [outcome for outcome in model.outcomes if isinstance(outcome, CategoricalOutcome)]
        self.threshold_ = _unwrap_single([outcome.threshold_probability for outcome in outcomes])


@complete_docstring("fit(X, metadata['hours'], groups=metadata['subject'])", [SUPERVISED_ATTRIBUTES])
class FactorRegressor(RegressorMixin, SupervisedEstimator, OutcomeSettings):
    """Regression from expression, through sparse factors and direct gene effects that are fitted jointly.

    `y` may have several columns, and NaN for a missing value.
    """

    outcome_kind = CONTINUOUS
    score = SupervisedEstimator.score  # The mixin's version takes no covariates and no missing values.

    def _parse_y(self, y: Any, X: Any) -> list[MetadataColumn]:
        columns = super()._parse_y(y, X)
        for column in columns:
            event_column = find_event_column(column, columns)
            if event_column is not None:
                raise InputError(
                    f"{column.name!r} looks like the time to {event_column.name!r}, so some of its values are "
                    "censored. Use FactorSurvival, with the two named 'time' and 'event'. If it is an uncensored "
                    "continuous target, rename it."
                )
        return columns

    def _compute_score(self, true_values: list[Any], predicted_values: np.ndarray, weights: FloatArray) -> float:
        return r2_score(true_values, predicted_values, sample_weight=weights)


@complete_docstring("fit(X, metadata['hours'], groups=metadata['subject'])", [SUPERVISED_ATTRIBUTES, CLASS_ATTRIBUTES])
class FactorOrdinal(ProbabilisticClassifier, OutcomeSettings):
    """Ordinal regression, such as of grades, by proportional odds on sparse factors and direct gene effects.

    `y` has numbers, or is an ordered Categorical. `classes_` and the columns of `predict_proba` are in that order.
    """

    outcome_kind = ORDERED

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # One score cannot separate the three blobs that scikit-learn's checks use, because they are not collinear.
        tags.classifier_tags.poor_score = True
        return tags

    def _parse_y(self, y: Any, X: Any) -> list[MetadataColumn]:
        columns = convert_columns(y, X, "y")
        if isinstance(y, pd.DataFrame | dict):
            orders = [_get_category_order(y[name]) for name in y]
        else:
            orders = [_get_category_order(y)] * len(columns)
        return [
            parse_ordinal_column(name, values, order)
            for (name, values), order in zip(columns.items(), orders, strict=True)
        ]


@complete_docstring(
    "fit(X, {'time': metadata['age'], 'event': metadata['label'] == 'symptomatic'}, groups=metadata['subject'])"
    "  # Artificial times.",
    [SUPERVISED_ATTRIBUTES, SURVIVAL_ATTRIBUTES],
)
class FactorSurvival(SupervisedEstimator, OutcomeSettings):
    """Survival analysis from expression, by proportional hazards on sparse factors and direct gene effects.

    `y` is a DataFrame with the columns `time` and `event`, or scikit-survival's structured array. Columns of other
    names are taken in that order, and under a name such as `CNSR` or `alive`, 0 is the event. `predict` returns the
    risk: the log hazard ratio against an average sample, which is higher for an earlier event. `score` is Harrell's C.
    """

    outcome_kind = SURVIVAL
    __metadata_request__predict_survival: ClassVar = {"covariates": True, "predictors": True}

    def predict_survival(self, X: Any, times: Any, covariates: Any = None, predictors: Any = None) -> Any:
        """Predict the survival function: the probability of no event up to each time.

        Parameters
        ----------
        X, covariates, predictors
            As in `predict_table`.
        times : float or array-like of shape (n_times,)
            Nonnegative times, in the unit of the training data.

        Returns
        -------
        ndarray of shape (n_samples, n_times), or a list of them for several outcomes
        """
        times = np.atleast_1d(np.asarray(times, float))
        if times.ndim > 1 or not np.all(times >= 0):
            raise InputError(f"times must be a list of nonnegative numbers; got {format_items(times)}.")
        curves = []
        for outcome, eta, variance in self._predict_outcomes(X, covariates, predictors):
            if np.any(times > outcome.last_time):
                emit_warning(
                    f"No training sample was followed beyond {outcome.last_time:g}, so the curves are flat after it."
                )
            curves.append(outcome.predict_survival(eta, variance, times))
        return _unwrap_single(curves)

    def predict_survival_function(
        self, X: Any, covariates: Any = None, predictors: Any = None, *, return_array: bool = False
    ) -> np.ndarray:
        """Predict each sample's survival function, in the form that scikit-survival's scorers expect.

        Parameters
        ----------
        X, covariates, predictors
            As in `predict_table`.
        return_array : bool, default=False
            Whether to return the probabilities at `unique_times_`, instead of functions.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_times)
            Step functions of time, with the times of their steps in `x` and the probabilities in `y`.
        """
        outcome, eta, variance = self._predict_outcomes(X, covariates, predictors)[0]
        probabilities = outcome.predict_survival(eta, variance, self.unique_times_)
        if return_array:
            return probabilities
        return np.array([SurvivalFunction(self.unique_times_, row) for row in probabilities])

    def hazard_ratios(self, X: Any, y: Any, covariates: Any = None, predictors: Any = None) -> pd.DataFrame:
        """Estimate each network's hazard ratio in these samples, by a Cox model with the covariates and predictors.

        This is the test of `compute_associations`, which also takes the subjects and cohorts of new samples.

        Parameters
        ----------
        X, covariates, predictors
            As in `predict_table`. Samples that lack the value of a covariate or predictor are excluded.
        y : as in `fit`
            The times and events of these samples.

        Returns
        -------
        DataFrame
            One row per factor, with the adjusted hazard ratio per standard deviation of its score, and its test.
        """
        scores = self._predict_samples(X, covariates, predictors, signature_only=True).result.scores
        model = self.model_
        variables = convert_variables(X, covariates, predictors)
        validate_adjustments(model, variables)
        return estimate_hazard_ratios(model, convert_model_dataset(model, X, y, variables=variables), scores)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.target_tags.multi_output = False
        return tags

    def _set_fitted_attributes(self, model: FittedModel) -> None:
        super()._set_fitted_attributes(model)
        outcome = cast("SurvivalOutcome", model.outcomes[0])
        self.unique_times_ = np.union1d(outcome.event_times, outcome.last_time)

    def _parse_y(self, y: Any, X: Any) -> list[MetadataColumn]:
        times, events = select_outcome_cells(y, X, ["time", "event"]).values()
        # A name such as CNSR determines the coding, so the model keeps it.
        event_name = events.source_name or "event"
        if detect_polarity(event_name) is Polarity.EVENT:
            event_name = "event"
        return [parse_survival_target(["time", event_name], times.values, events.values)]

    def _compute_score(self, true_values: list[Any], predicted_values: np.ndarray, weights: FloatArray) -> float:
        times, events = split_time_event(true_values)
        compute_concordance = make_harrell_metric(times, events, predicted_values, np.zeros(len(times), np.intp))
        return compute_concordance(weights[None]).item()


def make_estimator(model: FittedModel) -> FactorEstimator:
    """Wrap `model` in the estimator for its kind of outcome, or in a `FactorModel` if it has none or several kinds."""
    kinds = {outcome.kind for outcome in model.outcomes}
    estimator: FactorEstimator = FactorModel()
    for estimator_class in (FactorClassifier, FactorRegressor, FactorOrdinal, FactorSurvival):
        if kinds == {estimator_class.outcome_kind}:
            estimator = estimator_class()
    settings = model.fit_record.settings
    estimator.set_params(**{name: settings[name] for name in estimator.get_params() if name in settings})
    estimator._set_fitted_attributes(model)
    return estimator


def _get_category_order(values: Any) -> list[Any] | None:
    """Return the categories of an ordered Categorical, or None for any other column."""
    dtype = getattr(values, "dtype", None)
    return dtype.categories.tolist() if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered else None


def _unwrap_single(per_outcome: list[Any]) -> Any:
    """Return the only element for one outcome, and the list for several, as scikit-learn does."""
    return per_outcome[0] if len(per_outcome) == 1 else per_outcome
