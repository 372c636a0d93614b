"""The unit, decimal mark and missing-value codes of a metadata column are decided in training, and replayed."""

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier, FactorRegressor, InputError, load
from hostfactor._data.metadata import CLASSES, CONTINUOUS, MetadataColumn
from tests.support.command_line import read_json, read_tsv, run_command

FIT_COMMAND = "fit x.tsv --samples clinical.tsv --outcome status --predictor marker --out out"


@pytest.fixture
def marker(cohort):
    """Return integers from 18 to 45 that predict the class."""
    noise = np.random.default_rng(0).integers(0, 16, len(cohort.y))
    return (18 + 12 * (cohort.y == "sick") + noise).rename("marker")


def write_metadata(**columns):
    pd.DataFrame(columns).rename_axis("sample").to_csv("clinical.tsv", sep="\t")


def predict_first_sample(cohort, cells):
    """Predict the first samples with the marker values `cells`, and return the probability for the first one."""
    X = cohort.X[: len(cells)]
    X.T.rename_axis("gene").to_csv("some.tsv", sep="\t")
    write_metadata(marker=pd.Series(cells, X.index))
    run_command("predict out some.tsv --samples clinical.tsv --out p.tsv")
    return read_tsv("p.tsv")["status:sick"].iloc[0]


def test_age_of_99_is_a_value_whatever_the_other_samples(cohort, marker):
    write_metadata(status=cohort.y, marker=marker)
    run_command(FIT_COMMAND)
    alone = predict_first_sample(cohort, ["99"])
    assert predict_first_sample(cohort, ["99", "30", "41"]) == pytest.approx(alone, abs=1e-5)
    missing = predict_first_sample(cohort, [""])
    assert alone > missing
    for cells in (["999"], ["999", "700", "20"], ["-99"]):
        assert predict_first_sample(cohort, cells) == pytest.approx(missing, abs=1e-5)


def test_code_of_the_training_data_is_missing_in_a_single_sample(cohort, marker):
    write_metadata(status=cohort.y, marker=marker.mask(np.arange(120) % 20 == 7, 99))
    assert "6 samples have no 'marker', as '99' is read as a code" in run_command(FIT_COMMAND).stderr
    assert predict_first_sample(cohort, ["99"]) == predict_first_sample(cohort, [""])


def test_percentages_with_decimal_commas_are_numbers(cohort, marker):
    write_metadata(status=cohort.y, marker=marker.astype(str) + ",5%")
    assert "a continuous variable with the unit '%'" in run_command(FIT_COMMAND).stderr
    assert read_json("out/summary.json")["predictors"] == {"marker": "continuous"}
    assert load("out").model_.predictors[0].mean == pytest.approx(marker.mean() + 0.5)
    expected = predict_first_sample(cohort, ["31.5"])
    for cell in ("31,500%", "31.5 percent"):
        assert predict_first_sample(cohort, [cell]) == expected


def test_filter_compares_numbers_with_a_unit(cohort, marker):
    cells = (marker.astype(str) + " years").mask(marker == 45, "999")
    write_metadata(status=cohort.y, marker=cells)
    run_command(f"{FIT_COMMAND} --where marker>20")
    assert read_json("out/summary.json")["n_samples"] == marker.between(21, 44).sum()


def test_unit_gives_the_model_of_the_bare_numbers(cohort, marker):
    bare = FactorClassifier().fit(cohort.X, cohort.y, predictors=marker)
    cells = marker.astype(str) + " mg/dL"
    model = FactorClassifier().fit(cohort.X, cohort.y, predictors=cells)
    expected = bare.predict_proba(cohort.X, predictors=marker)
    np.testing.assert_allclose(model.predict_proba(cohort.X, predictors=cells), expected)
    with pytest.raises(InputError, match=r"'2 mmol/L' for sample 's0'. The column had the unit 'mg/dL' in training"):
        model.predict(cohort.X[:1], predictors={"marker": ["2 mmol/L"]})
    with pytest.raises(InputError, match="had no unit in training"):
        bare.predict(cohort.X[:1], predictors={"marker": ["6 months"]})
    with pytest.raises(InputError, match="decimal or thousands"):
        bare.predict(cohort.X[:1], predictors={"marker": ["1,200"]})


def test_later_batch_has_the_kinds_and_codes_of_the_first(cohort, marker):
    age = 2 * marker
    model = FactorRegressor().partial_fit(cohort.X[:100], age[:100], covariates={"weight": 50 + np.arange(100) % 40})
    model.partial_fit(cohort.X[100:103], [36, 40, 99], covariates={"weight": [30, 30, 99]})
    reservoir = model._streaming_fit._reservoir
    assert reservoir.outcomes[0].values[-1] == 99
    assert reservoir.covariates[0].values[-3:] == [30, 30, 99]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["30", "999", "61", "45"], [30, None, 61, 45]),
        (["700", "999", "20"], [700, 999, 20]),
        (["12%", "3 %", "99%", "0"], [12, 3, 99, 0]),
        (["1 year", "2.5 years", "30 yrs", "-99"], [1, 2.5, 30, None]),
        (["1,5", "2", "\N{MINUS SIGN}3", "1,200"], [1.5, 2, -3, 1.2]),
        (["4 µg/L", "5 ug/l", "6μg/L"], [4, 5, 6]),
        (["4.1 x10^9/L", "5 x10^9/L", "7 x10^9/L"], [4.1, 5, 7]),
        (["36.5°C", "38 °C", "40°C"], [36.5, 38, 40]),
        (["21 kg/m2", "25 kg/m2", "1e1 kg/m2"], [21, 25, 10]),
    ],
)
def test_numbers_are_parsed(cells, expected):
    column = MetadataColumn.from_values("x", cells)
    assert column.kind == CONTINUOUS
    assert column.values == expected


@pytest.mark.parametrize(
    ("cells", "pattern"),
    [
        (["90 mg/dL", "5.5 mmol/L", "110 mg/dL"], "mixes the units 'mg/dL', 'mmol/L'"),
        (["45", "6 months", "61"], "mixes the units 'no unit', 'months'"),
        (["1,200", "15", "700"], "decimal or thousands"),
        (["1.200", "1,5", "7"], "decimal or thousands"),
        (["1,234.5", "15", "700"], "must not have a thousands separator"),
    ],
)
def test_mixed_notations_raise(cells, pattern):
    with pytest.raises(InputError, match=pattern):
        MetadataColumn.from_values("x", cells)
    assert MetadataColumn.from_values("x", cells, CLASSES).levels == {cell.replace("1,5", "1.5") for cell in cells}


@pytest.mark.parametrize(
    "levels", [["1A", "1B", "2A", "3"], ["6 h", "24 h", "7 d"], ["10-19", "20-29", "30-39"], ["1+", "2+", "3+"]]
)
def test_few_repeated_labels_with_digits_are_classes(levels):
    assert MetadataColumn.from_values("x", levels * 5).levels == set(levels)


def test_code_among_class_codes_is_missing_unless_classes_are_declared():
    cells = ["0", "1", "99"] * 4
    assert MetadataColumn.from_values("x", cells).levels == {"0", "1"}
    assert MetadataColumn.from_values("x", cells, CLASSES).levels == {"0", "1", "99"}


def test_undetermined_cell_of_a_data_frame_is_a_ct_of_40(cohort):
    cts = 35 - cohort.X.iloc[:, :40].astype(float)
    cts.iloc[:3, 0] = 40
    expected = FactorClassifier(scale="ct").fit(cts, cohort.y).predict_proba(cts)
    cells = cts.astype(object).mask(cts == 40, "Undetermined")
    np.testing.assert_allclose(FactorClassifier().fit(cells, cohort.y).predict_proba(cells), expected)
