"""Event columns whose name says that 1 means no event, in Python and on the command line."""

import anndata
import numpy as np
import pandas as pd
import pytest

import hostfactor
from hostfactor import FactorSurvival, InputError
from hostfactor._simulation import make_survival_target
from tests.support.command_line import read_json, run_command


@pytest.fixture(scope="module")
def survival(cohort):
    return make_survival_target(cohort.level.to_numpy() / 2, np.random.default_rng(0)).set_index(cohort.X.index)


@pytest.fixture(scope="module")
def adam(survival):
    """Return the outcome in CDISC's ADaM coding, with two reasons for censoring."""
    reasons = 1 + np.arange(len(survival)) % 2
    return pd.DataFrame({"AVAL": survival["time"], "CNSR": np.where(survival["event"], 0, reasons)})


@pytest.fixture(scope="module")
def reference_model(cohort, survival):
    return FactorSurvival().fit(cohort.X, survival)


def test_estimator_reads_the_column_name(cohort, survival, adam, reference_model):
    expected = reference_model.score(cohort.X, survival)
    assert expected > 0.7
    model = FactorSurvival().fit(cohort.X, adam)
    np.testing.assert_allclose(model.predict(cohort.X), reference_model.predict(cohort.X))
    structured = survival[["event", "time"]].astype({"event": bool}).rename(columns={"event": "cens"})
    for y in (adam, survival, structured.to_records(index=False)):
        assert model.score(cohort.X, y) == expected
        assert reference_model.score(cohort.X, y) == expected
    # An array has no names, so it has the coding of training.
    assert model.score(cohort.X, adam.to_numpy()) == expected


def test_estimator_refuses_an_ambiguous_name(cohort, survival):
    with pytest.raises(InputError, match=r"In Python.* a column named 'event'"):
        FactorSurvival().fit(cohort.X, survival.rename(columns={"event": "censor"}))


def test_annotate_reads_the_column_name(cohort, adam, reference_model):
    model = FactorSurvival()
    hostfactor.annotate(anndata.AnnData(cohort.X, obs=adam), model, outcome=["AVAL", "CNSR"])
    np.testing.assert_allclose(model.predict(cohort.X), reference_model.predict(cohort.X), atol=1e-3)


def test_fit_and_validate_read_the_column_name(cohort, survival, adam, reference_model):
    adam.assign(dead=survival["event"].astype(int)).rename_axis("sample").to_csv("adtte.csv")
    inputs = "x.tsv --samples adtte.csv"
    assert "'0' is read as the event" in run_command(f"fit {inputs} --survival AVAL,CNSR --out model").stderr
    expected = reference_model.score(cohort.X, survival)
    for options in ("", "--outcome AVAL --outcome dead"):
        run_command(f"validate model {inputs} {options} --out out")
        assert read_json("out/metrics.json")["AVAL"]["c_index"] == pytest.approx(expected, abs=0.01)
    assert "--survival AVAL,CNSR" in run_command(f"fit {inputs} --outcome AVAL --out other", exit_code=2).stderr


def test_training_coding_applies_to_a_cohort_without_events(cohort, survival):
    model = FactorSurvival().fit(cohort.X, survival.assign(event=survival["event"] + 1))
    column = model.model_.outcomes[0].parse_labels({"time": [1, 2], "event": [1, 1]})
    assert column.values == [(1, 0), (2, 0)]
