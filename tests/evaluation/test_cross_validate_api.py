"""The arguments of the public function `cross_validate`."""

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier, FactorModel, FactorRegressor, InputError, cross_validate
from hostfactor.report import make_report


def test_accepts_fit_arguments_and_result_feeds_report(cohort, classifier):
    estimator = FactorClassifier()
    subjects = pd.Series(np.arange(120) // 4, cohort.X.index)
    covariates = pd.DataFrame({"batch": ["a", "b"] * 60}, cohort.X.index)
    validation = cross_validate(estimator, cohort.X, cohort.y[::-1], subjects[::-1], covariates, n_folds=3)
    assert not hasattr(estimator, "model_")
    assert validation.metrics["status"]["auc"] > 0.9
    assert list(validation.predictions.index) == list(cohort.X.index)
    assert validation.predictions["fold"].groupby(subjects).nunique().eq(1).all()
    assert "ROC: status" in make_report(classifier, cohort.X, cohort.y, validation=validation).charts


def test_leave_out_defines_folds(cohort):
    sites = np.arange(120) % 3
    validation = cross_validate(FactorRegressor(), cohort.X, cohort.level, leave_out=sites)
    assert validation.predictions["fold"].tolist() == (sites + 1).tolist()
    assert validation.metrics["level"]["r2"] > 0.7


@pytest.mark.parametrize(
    ("estimator", "options", "pattern"),
    [
        (FactorModel(), {}, "with an outcome"),
        (FactorClassifier(), {"n_folds": 3, "leave_out": [0, 1] * 60}, "not both"),
        (FactorClassifier(), {"leave_out": [0, 1]}, "2 values, for 120"),
    ],
)
def test_invalid_arguments_raise(cohort, estimator, options, pattern):
    with pytest.raises(InputError, match=pattern):
        cross_validate(estimator, cohort.X, cohort.y, **options)


def test_sample_weights_apply_to_each_fold(cohort):
    """Two thirds of the labels are inverted, and those samples have a weight of 0.01 or 0."""
    weights = np.resize([1, 0.01, 0.01, 1, 0.01, 0], 300)
    is_correct = np.arange(300) % 3 == 0
    y = (cohort.new_y == "sick") == is_correct
    validation = cross_validate(
        FactorClassifier(), cohort.new_X, y, sample_weight=weights, by=is_correct, n_folds=2, jobs=1
    )
    assert len(validation.predictions) == 250
    assert validation.metrics["status"]["by"]["by"]["True"]["auc"] > 0.9
