"""The models that each release saved must load and predict as they did.

To release a new FORMAT_VERSION, run this file as a script, which adds that version's fixtures, and append the version
to FIXTURE_VERSIONS. Never replace the fixtures of a released version.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from hostfactor import FactorClassifier, FactorModel, FactorOrdinal, FactorRegressor, FactorSurvival, load
from hostfactor._diagnostics import Severity
from hostfactor._model.migrations import LEGACY_DIAGNOSTIC_CODE
from hostfactor._model.serialization import FORMAT_VERSION, load_model
from hostfactor._simulation import make_factor_data, make_ordinal_target, make_survival_target
from hostfactor.bundled import influenza

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FIXTURE_DIRECTORY = Path(__file__).parent / "saved"
FIXTURE_VERSIONS = (1, 2, 3)
SHORT_CHAIN = {"n_burnin": 20, "n_draws": 20, "n_chains": 1}
# The kinds of model, by the first format version that could save them.
ESTIMATORS_BY_VERSION = {
    1: {
        "factors": FactorModel(),
        "classes": FactorClassifier(head="probit"),
        "panel": FactorRegressor(panel_size=6),
        "gibbs": FactorClassifier(inference="gibbs", **SHORT_CHAIN),
        "buffet": FactorRegressor(prior="ibp", tree=True, **SHORT_CHAIN),
    },
    2: {
        "survival": FactorSurvival(),
        "ordinal": FactorOrdinal(),
        "nonlinear": FactorRegressor(nonlinear=True),
        "views": FactorRegressor(likelihood={"calls": "rank"}),
        "cohorts": FactorClassifier(),
        "aligned": FactorClassifier(),
        "threshold": FactorClassifier(sensitivity=0.8),
    },
}
ESTIMATORS = {kind: estimator for group in ESTIMATORS_BY_VERSION.values() for kind, estimator in group.items()}
FIXTURES = [
    (kind, version)
    for first_version, group in ESTIMATORS_BY_VERSION.items()
    for kind in group
    for version in FIXTURE_VERSIONS
    if version >= first_version
]


def simulate_study():
    """Return a table of 100 training samples, one of 4 new samples, and the outcome for each kind of model."""
    rng = np.random.default_rng(0)
    logs, scores, _ = make_factor_data(104, 40, 3, density=0.35, size=(0.7, 1.2), noise=0.4)
    table = pd.DataFrame(rng.poisson(2 ** (logs + 6))).add_prefix("G")
    table = table.assign(age=rng.integers(20, 80, 104), sex=rng.choice(["f", "m"], 104)).rename_axis("sample")
    training_table = table[:100]
    new_table = table[100:].reset_index(drop=True).rename_axis("sample")
    scores = scores[:100]

    labels = np.array(list("xyz"))[scores.argmax(axis=1)]
    outcomes = {
        kind: scores[:, 0] if isinstance(estimator, FactorRegressor) else labels
        for kind, estimator in ESTIMATORS.items()
    }
    outcomes["survival"] = make_survival_target(scores[:, 0], rng)
    outcomes["ordinal"] = make_ordinal_target(2 * scores[:, 0], rng)
    outcomes["nonlinear"] = scores[:, 0] + 2 * np.cos(2 * scores[:, 1]) + training_table["age"].to_numpy() / 20
    outcomes["threshold"] = np.where(scores[:, 0] + rng.normal(size=100) > 0, "x", "y")
    return training_table, new_table, outcomes


def split_inputs(kind, table):
    """Return the arguments X, covariates and predictors that a model of this kind takes from `table`."""
    covariates = {"batch": ["a", "b"] * (len(table) // 2)}
    predictors = table.filter(["age", "sex"]) if kind == "nonlinear" else None
    X = table.filter(like="G")
    if kind == "views":
        X = {"rna": X.iloc[:, :30], "calls": (X.iloc[1:, 30:] > 64).astype(int)}
    return X, covariates, predictors


def convert_to_other_platform(X):
    return np.log2(X + 1) + np.arange(X.shape[1]) % 4


def fit_estimator(kind, table, y):
    X, covariates, predictors = split_inputs(kind, table)
    options = {} if predictors is None else {"predictors": predictors}
    if kind == "cohorts":
        X = pd.concat([X[:50], convert_to_other_platform(X[50:])])
        options["cohorts"] = np.repeat(["seq", "array"], 50)
    estimator = clone(ESTIMATORS[kind]).fit(X, y, covariates=covariates, **options)
    if kind == "nonlinear":
        assert estimator.model_.kernels
    if kind == "aligned":
        return estimator.aligned_to(convert_to_other_platform(X), covariates)
    return estimator


def collect_outputs(kind, estimator, table):
    """Return the predictions and scores for `table`, and each array attribute of `estimator`."""
    X, covariates, predictors = split_inputs(kind, table)
    if kind in ("cohorts", "aligned"):
        X = convert_to_other_platform(X)
    outputs = {
        name: value
        for name, value in vars(estimator).items()
        if isinstance(value, np.ndarray) and value.dtype != object
    }
    predictions = estimator.predict_table(X, covariates, predictors)
    outputs["calls"] = predictions.select_dtypes(exclude="number").to_numpy(str)
    outputs["predictions"] = predictions.select_dtypes("number").to_numpy()
    outputs["scores"] = estimator.transform(X, covariates)
    return outputs


def read_header(path):
    with np.load(path) as archive:
        return json.loads(archive["header"].item())


@pytest.mark.parametrize(("kind", "version"), FIXTURES)
def test_released_model_reproduces_its_recorded_outputs(kind, version):
    directory = FIXTURE_DIRECTORY / str(version)
    table = pd.read_csv(directory / "new.csv").rename_axis("sample")
    outputs = collect_outputs(kind, load(directory / f"{kind}.npz"), table)
    for name, expected in np.load(directory / f"{kind}_gave.npz").items():
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(outputs[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)
        else:
            np.testing.assert_array_equal(outputs[name], expected, err_msg=name)


@pytest.mark.parametrize(("kind", "version"), [(kind, version) for kind, version in FIXTURES if version <= 2])
def test_migration_keeps_every_array_and_message(kind, version, tmp_path):
    old_path = FIXTURE_DIRECTORY / str(version) / f"{kind}.npz"
    new_path = tmp_path / "model.npz"
    load(old_path).save(new_path)

    new_arrays = [array.tobytes() for array in np.load(new_path).values()]
    for name, array in np.load(old_path).items():
        assert name == "header" or array.tobytes() in new_arrays, name

    old_model = read_header(old_path)["model"]
    record = old_model["record"]
    alignment_messages = old_model["alignment"]["notices"] if old_model.get("alignment") else []
    estimator = load(new_path)
    assert estimator.notices_ == record["notices"] + record["cautions"] + alignment_messages
    diagnostics = estimator.model_.fit_record.diagnostics
    assert {diagnostic.code for diagnostic in diagnostics} == {LEGACY_DIAGNOSTIC_CODE}
    assert sum(diagnostic.severity is Severity.WARNING for diagnostic in diagnostics) == len(record["cautions"])


@pytest.mark.filterwarnings("error")
def test_version_1_panel_predicts_its_training_samples_as_it_did():
    """The panel has no reference genes and no range of levels, and its genes rise together in the cases."""
    X, _ = influenza()
    panel = load(FIXTURE_DIRECTORY / "1" / "influenza_panel.npz")
    expected = np.load(FIXTURE_DIRECTORY / "1" / "influenza_panel_gave.npz")["probabilities"]
    X = X[panel.panel_.index]
    np.testing.assert_allclose(panel.predict_proba(X), expected, atol=1e-5)
    for row in np.argsort(X.mean(axis=1).to_numpy())[[0, 1, -2, -1]]:
        np.testing.assert_allclose(panel.predict_proba(X.iloc[[row]])[0], expected[row], atol=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_migration_marks_the_traces_that_must_converge(version):
    traces = load_model(FIXTURE_DIRECTORY / str(version) / "gibbs.npz").traces
    assert traces.must_converge[traces.names.index("log likelihood")]
    assert not traces.must_converge.all()


def test_migration_converts_a_log_conversion(tmp_path):
    """No fixture has a conversion, so one is inserted in the form that version 2 had."""
    fixture_path = FIXTURE_DIRECTORY / "2" / "factors.npz"
    header = read_header(fixture_path)
    header["model"]["views"][0]["conversion"] = {"kind": "fractions", "whole": 100.0, "margin": 0.01}
    arrays = dict(np.load(fixture_path)) | {"header": json.dumps(header)}
    np.savez(tmp_path / "model.npz", **arrays)
    conversion = load_model(tmp_path).views[0].conversion
    assert (conversion.kind, conversion.total, conversion.margin) == ("fractions", 100.0, 0.01)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_current_format_round_trips(kind, tmp_path):
    training_table, new_table, outcomes = simulate_study()
    estimator = fit_estimator(kind, training_table, outcomes[kind])
    estimator.save(tmp_path / "model.npz")
    loaded = load(tmp_path)

    assert read_header(tmp_path / "model.npz")["format_version"] == FORMAT_VERSION
    assert loaded.model_.fit_record.diagnostics == estimator.model_.fit_record.diagnostics
    assert loaded.notices_ == estimator.notices_
    np.testing.assert_equal(collect_outputs(kind, loaded, new_table), collect_outputs(kind, estimator, new_table))


def write_fixtures():
    directory = FIXTURE_DIRECTORY / str(FORMAT_VERSION)
    directory.mkdir()
    training_table, new_table, outcomes = simulate_study()
    new_table.to_csv(directory / "new.csv", index=False)
    for kind, y in outcomes.items():
        estimator = fit_estimator(kind, training_table, y)
        estimator.save(directory / f"{kind}.npz")
        np.savez_compressed(directory / f"{kind}_gave.npz", **collect_outputs(kind, estimator, new_table))


if __name__ == "__main__":
    write_fixtures()
