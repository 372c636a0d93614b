"""Arguments of `cross_validate` and `validate` that could corrupt the metrics without an error."""

import numpy as np
import pytest

from hostfactor import FactorClassifier, FactorRegressor, InputError, cross_validate, validate
from hostfactor._data.metadata import CLASSES, MetadataColumn
from hostfactor._evaluation.metrics import split_into_subgroups
from hostfactor.estimators._inputs import convert_metadata


def test_outcome_cannot_have_the_name_of_a_result_column(cohort):
    with pytest.raises(InputError, match="'fold' is reserved"):
        cross_validate(FactorRegressor(), cohort.X, cohort.level.rename("fold"), n_folds=2)
    model = FactorClassifier().fit(cohort.X, cohort.y.rename("cohort"))
    with pytest.raises(InputError, match="'cohort' is reserved"):
        validate(model, cohort.new_X, cohort.new_y)


def test_sample_with_a_missing_group_is_independent(cohort, classifier):
    groups = np.append(np.arange(100) // 2, np.full(200, np.nan))
    assert validate(classifier, cohort.new_X, cohort.new_y, groups).metrics["status"]["n_groups"] == 250


def test_unknown_scale_raises(cohort, classifier):
    with pytest.raises(InputError, match="scale must be one of"):
        validate(classifier, cohort.new_X, cohort.new_y, scale="log2")


def test_subgroups_are_sorted_by_number_in_any_notation():
    levels = ["\N{MINUS SIGN}1", "2", "10"]
    assert list(split_into_subgroups(MetadataColumn("dose", levels[::-1], CLASSES))) == levels


@pytest.mark.parametrize("container", [list, dict])
def test_reference_series_is_joined_to_any_container(cohort, classifier, container):
    X = cohort.new_X
    reference = cohort.new_y.where(np.arange(len(X)) < 40)
    expected = validate(classifier, X, cohort.new_y, reference=reference).predictions["status:sick"]
    if container is list:
        validation = validate(classifier, X.to_numpy().tolist(), cohort.new_y, reference=reference)
    else:
        validation = validate(classifier, {"expression": X}, cohort.new_y, reference=reference.dropna())
    np.testing.assert_allclose(validation.predictions["status:sick"], expected, atol=1e-4)


def test_column_of_y_keeps_its_name_if_another_is_renamed(cohort):
    y = cohort.level.to_frame().assign(age=cohort.X["G0"])
    model = FactorRegressor().fit(cohort.X, y)
    assert model.score(cohort.X, y[["age", "level"]].rename(columns={"age": "years"})) == model.score(cohort.X, y)


def test_invalid_metadata_column_without_a_role_is_skipped(cohort):
    metadata = cohort.X[[]].assign(drugs=[["a", "b"]] * 120, region=["NA", "EU"] * 60, site=["a", "b"] * 60)
    assert "site" in [column.name for column in convert_metadata(metadata, cohort.X, ())]
