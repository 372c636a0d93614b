import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score, roc_auc_score

from hostfactor import FactorClassifier, FactorOrdinal, FactorRegressor, InputError, load
from hostfactor._data.metadata import CLASSES, CONTINUOUS, MetadataColumn
from hostfactor._simulation import compute_recovery, make_factor_data


def test_multiclass_probabilities_sum_to_one():
    X, scores, _ = make_factor_data(400, 300, 3, density=0.2)
    y = np.array(["a", "b", "c"])[scores.argmax(axis=1)]
    model = FactorClassifier().fit(X[:200], y[:200])
    np.testing.assert_allclose(model.predict_proba(X[200:]).sum(axis=1), 1)
    assert model.score(X[200:], y[200:]) > 0.8


@pytest.mark.parametrize("estimator_class", [FactorClassifier, FactorOrdinal])
def test_intervals_of_pandas_cut_are_classes_and_are_saved_as_text(estimator_class, cohort, tmp_path):
    y = pd.cut(cohort.level, [-99, -2, 2, 99])
    model = estimator_class().fit(cohort.X, y)
    model.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    assert list(loaded.classes_) == ["(-99, -2]", "(-2, 2]", "(2, 99]"]
    assert loaded.score(cohort.X, y) == model.score(cohort.X, y) > 0.7


def test_fewer_factors_than_requested_are_reported(cohort):
    with pytest.warns(UserWarning, match="n_factors is 10, but .* only 8"):
        FactorRegressor(n_factors=10).fit(cohort.X[:12], np.arange(12.0), covariates=list("abcd") * 3)


def test_several_outcomes_may_have_missing_labels(cohort):
    y = pd.DataFrame({"status": cohort.y, "grade": pd.cut(cohort.level, [-99, -2, 2, 99], labels=False)})
    y.iloc[:20, 0] = None
    y.iloc[100:, 1] = np.nan
    model = FactorClassifier().fit(cohort.X, y)
    assert [probabilities.shape for probabilities in model.predict_proba(cohort.new_X)] == [(300, 2), (300, 3)]
    assert np.mean(model.predict(cohort.new_X)[:, 0] == cohort.new_y) > 0.85
    assert model.score(cohort.X, y) > 0.8


def test_unlabeled_samples_improve_the_factors(cohort):
    def compute_loading_correlation(model):
        return compute_recovery(cohort.loadings, model.components_, model.support_).correlation

    y = cohort.y.where(np.arange(120) < 16)
    semi_supervised = FactorClassifier().fit(cohort.X, y)
    supervised = FactorClassifier().fit(cohort.X[:16], y[:16])
    assert compute_loading_correlation(semi_supervised) > max(0.95, compute_loading_correlation(supervised) + 0.1)
    assert roc_auc_score(cohort.new_y, semi_supervised.decision_function(cohort.new_X)) > 0.85


def test_continuous_targets_are_predicted_in_their_units(cohort):
    y = np.column_stack([1000 + 50 * cohort.level, -cohort.level])
    y[:30, 1] = np.nan
    predicted = FactorRegressor().fit(cohort.X, y).predict(cohort.new_X)
    assert r2_score(np.column_stack([1000 + 50 * cohort.new_level, -cohort.new_level]), predicted) > 0.85


def test_ordinal_partial_fit_accepts_classes_that_the_first_batch_lacks(cohort):
    grades = pd.Series(np.digitize(cohort.level, [-2, 2]), cohort.X.index)
    is_first_batch = grades < 2
    model = FactorOrdinal().partial_fit(cohort.X[is_first_batch], grades[is_first_batch], classes=[2, 0, 1])
    assert model.classes_.tolist() == [0, 1, 2]
    model.partial_fit(cohort.X[~is_first_batch], grades[~is_first_batch])
    assert model.score(cohort.new_X, np.digitize(cohort.new_level, [-2, 2])) > 0.7


def test_ordinal_partial_fit_keeps_the_order_of_a_categorical(cohort):
    grades = pd.cut(cohort.level, [-99, -2, 2, 99], labels=["low", "medium", "high"])
    model = FactorOrdinal().partial_fit(cohort.X, grades, classes=["high", "low", "medium"])
    assert model.classes_.tolist() == ["low", "medium", "high"]


def test_labels_are_joined_by_id_and_normalized(cohort, classifier):
    inconsistent_y = cohort.y.copy()
    inconsistent_y.iloc[::5] = " " + inconsistent_y.iloc[::5].str.upper()
    model = FactorClassifier().fit(cohort.X, inconsistent_y.iloc[::-1])
    np.testing.assert_array_equal(model.predict_proba(cohort.new_X), classifier.predict_proba(cohort.new_X))
    with pytest.warns(UserWarning, match="no row for sample 's0'"):
        FactorClassifier().fit(cohort.X, cohort.y[1:])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a"] * 120, "only one class, 'a'"),
        ([None] * 120, "has no labels"),
        ([f"id{index}" for index in range(120)], "120 classes among 120 samples"),
        (np.linspace(0, 1, 120), "Use FactorRegressor"),
        (["a", "b"], "2 values, for 120 samples"),
        (["a", 1] * 60, "mixes text and numbers"),
        (pd.Series(["a", "b"] * 60, [f"x{index}" for index in range(120)]), "share no sample id"),
    ],
)
def test_invalid_labels_are_rejected(cohort, y, message):
    with pytest.raises(InputError, match=message):
        FactorClassifier().fit(cohort.X, y)


@pytest.mark.parametrize(
    ("values", "expected_kind"),
    [
        (["1", "2", "3"] * 10, CLASSES),
        (["0.5", "1.5"] * 10, CLASSES),
        (["0.5", "1.5", "2"] * 10, CONTINUOUS),
        ([str(age) for age in range(20, 50)], CONTINUOUS),
        (["1", "2", "3a"] * 10, CLASSES),
    ],
)
def test_class_codes_are_distinguished_from_a_continuous_target(values, expected_kind):
    assert MetadataColumn.from_values("y", values).kind == expected_kind


def test_text_in_a_continuous_target_is_rejected():
    with pytest.raises(InputError, match=r"'low' for the sample at index 30\. The column is continuous"):
        MetadataColumn.from_values("y", [*map(str, range(30)), "low"])


def test_class_codes_ignore_a_decimal_zero():
    assert set(MetadataColumn.from_values("y", ["4", "4.0", "5"] * 5).values) == {"4", "5"}
