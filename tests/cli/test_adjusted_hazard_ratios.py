"""Flags and hazard ratios of a network that a declared predictor explains."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp

from hostfactor import FactorSurvival, InputError, load
from hostfactor._simulation import make_factor_data, make_survival_target
from hostfactor.report import make_report
from tests.support.command_line import read_text, read_tsv, run_command

N_SAMPLES = 200


@pytest.fixture(scope="module")
def study():
    """Return expression and metadata in which the treatment shifts one network, and alone determines the hazard."""
    rng = np.random.default_rng(0)
    is_treated = np.arange(N_SAMPLES) % 2 == 1
    values = make_factor_data(N_SAMPLES, 200, 2, density=0.2).X + 8
    values[:, :30] += 4 * is_treated[:, None]
    X = pd.DataFrame(values).add_prefix("G").add_prefix("s", axis=0)
    metadata = make_survival_target(-1.0 * is_treated, rng).set_index(X.index)
    metadata["time"] = metadata["time"].round(1)
    return X, metadata.assign(treatment=np.where(is_treated, "new", "old"), age=rng.uniform(20, 80, N_SAMPLES).round())


def fit_reference_cox(times, events, design):
    """Return the first coefficient that maximizes Breslow's partial likelihood, by a generic optimizer."""
    is_at_risk = times[None, :] >= times[events, None]

    def compute_loss(slopes):
        risk = design @ slopes
        return np.sum(logsumexp(np.where(is_at_risk, risk, -np.inf), axis=1) - risk[events])

    return minimize(compute_loss, np.zeros(design.shape[1])).x[0]


def test_predictor_is_flagged_and_adjusted_for(study):
    X, metadata = study
    X.T.rename_axis("gene").to_csv("study.tsv", sep="\t")
    metadata.rename_axis("sample").to_csv("study.csv")
    options = "--survival time,event --predictor treatment --covariate age"
    run_command(f"fit study.tsv --samples study.csv {options} --out out")
    networks = read_tsv("out/networks.tsv")
    (flagged,) = networks.index[networks["follows"].str.contains("treatment", na=False)]
    assert networks.loc[flagged, "q(time)"] > 0.05
    assert "by a Cox model, adjusted for age and treatment" in read_text("out/report.html")

    model = load("out")
    y = metadata[["time", "event"]]
    table = model.hazard_ratios(X, y, covariates=metadata[["age"]], predictors=metadata[["treatment"]])
    assert table["hazard_ratio"].to_numpy() == pytest.approx(networks["hazard_ratio(time)"], rel=1e-3)
    with pytest.raises(InputError, match="'treatment' is not given"):
        model.hazard_ratios(X, y, covariates=metadata[["age"]])


def test_hazard_ratios_match_a_reference_on_the_complete_cases(study):
    X, metadata = study
    y = metadata[["time", "event"]]
    predictors = metadata[["treatment", "age"]].assign(age=metadata["age"].mask(np.arange(N_SAMPLES) % 9 == 0))
    model = FactorSurvival().fit(X, y, predictors=predictors)
    table = model.hazard_ratios(X, y, predictors=predictors)
    is_complete = predictors["age"].notna().to_numpy()
    complete = metadata[is_complete]
    for score, ratio in zip(model.transform(X)[is_complete].T, table["hazard_ratio"], strict=True):
        design = np.column_stack([score / score.std(), complete["treatment"] == "new", complete["age"] / 20])
        expected = fit_reference_cox(complete["time"].to_numpy(), complete["event"].to_numpy(bool), design)
        assert np.log(ratio) == pytest.approx(expected, abs=0.01)

    for arguments in ({"predictors": predictors}, {"sheet": predictors}):
        data = make_report(model, X, y, **arguments).data
        assert "treatment" in {flag.cause for flag in data.flags}
        assert data.build_network_table()["q(time)"].to_numpy() == pytest.approx(table["q"])
    data = make_report(model, X, y).data
    assert "q(time)" not in data.build_network_table()
    assert "associations_omitted" in {diagnostic.code for diagnostic in data.diagnostics}
