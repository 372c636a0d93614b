import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from hostfactor import FactorClassifier, FactorModel, FactorOrdinal, FactorRegressor, FactorSurvival


class UncensoredSurvival(FactorSurvival):
    """FactorSurvival for the one-dimensional targets of scikit-learn's checks, which become times of events."""

    def _parse_y(self, y, X):
        return super()._parse_y(self._convert_to_survival(y), X)

    def _parse_test_y(self, y, X):
        return super()._parse_test_y(self._convert_to_survival(y), X)

    @staticmethod
    def _convert_to_survival(y):
        times = np.asarray(y, float) + 1
        return {"time": times, "event": np.ones(len(times), bool)}


def get_expected_failures(estimator):
    reason = "Inner folds are drawn by row, and a repeated row also weighs in the factors, which a weight does not."
    failures = {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")}
    if isinstance(estimator, FactorOrdinal):
        failures["check_classifiers_classes"] = "Text labels have no order unless they are an ordered Categorical."
    return failures


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [FactorModel(), FactorClassifier(), FactorRegressor()], expected_failed_checks=get_expected_failures
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow  # These classes inherit all their input handling from the base classes of those above.
@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([FactorOrdinal(), UncensoredSurvival()], expected_failed_checks=get_expected_failures)
def test_estimator_checks_of_ordinal_and_survival_models(estimator, check):
    check(estimator)


def test_factor_model_works_in_a_pipeline(cohort):
    pipeline = make_pipeline(FactorModel(), LogisticRegression()).fit(cohort.X, cohort.y)
    assert pipeline.score(cohort.new_X, cohort.new_y) > 0.8


@pytest.mark.filterwarnings("ignore:The cap")
def test_grid_search_selects_enough_factors(cohort):
    search = GridSearchCV(FactorClassifier(joint=False), {"max_factors": [1, 10]}, cv=3, scoring="roc_auc")
    assert search.fit(cohort.X, cohort.y).best_params_ == {"max_factors": 10}


def test_pandas_output_has_sample_and_factor_names(cohort):
    model = FactorModel().set_output(transform="pandas")
    scores = model.fit_transform(cohort.X)
    assert isinstance(scores, pd.DataFrame)
    assert list(scores.index) == list(cohort.X.index)
    assert list(scores.columns) == ["factor_1", "factor_2", "factor_3", "factor_4"]
    np.testing.assert_array_equal(model.feature_names_in_, cohort.X.columns)
