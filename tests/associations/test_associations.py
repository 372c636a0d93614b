"""`compute_associations`, and the files and summaries that rest on it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from hostfactor import (
    FactorClassifier,
    FactorModel,
    FactorOrdinal,
    FactorSurvival,
    InputError,
    compute_associations,
    load,
)
from hostfactor._associations import analysis
from hostfactor._associations.design import sort_visits
from hostfactor._simulation import make_factor_data, make_survival_target
from hostfactor.bundled import influenza
from hostfactor.interpretation._associations import COMPOSITION_TYPES
from hostfactor.interpretation._cell_types import score_cell_types
from hostfactor.report import make_report
from tests.support.command_line import read_text, read_tsv, run_command

SUBJECTS = np.repeat(np.arange(30), 3)
VISITS = np.tile(["day 0", "day 3", "day 14"], 30)
ARMS = np.where(SUBJECTS % 2, "drug", "placebo")


@pytest.fixture(scope="module")
def trial():
    """Return expression in which subjects differ, and the drug raises the first 20 genes on day 14 only."""
    rng = np.random.default_rng(0)
    values = 8 + make_factor_data(90, 200, 3, density=0.2).X + 0.7 * rng.normal(size=(30, 200))[SUBJECTS]
    values[(ARMS == "drug") & (VISITS == "day 14"), :20] += 4
    X = pd.DataFrame(values).add_prefix("G").add_prefix("s", axis=0)
    return X, pd.DataFrame({"arm": ARMS, "subject": SUBJECTS, "visit": VISITS}, X.index)


@pytest.fixture(scope="module")
def unsupervised(cohort):
    return FactorModel().fit(cohort.X)


def test_two_classes_give_the_t_test_of_the_scores(cohort, classifier):
    table = compute_associations(classifier, cohort.X, cohort.y)
    scores = np.asarray(classifier.transform(cohort.X))
    is_sick = (cohort.y == "sick").to_numpy()
    expected = stats.ttest_ind(scores[is_sick], scores[~is_sick])
    np.testing.assert_allclose(table["p"], expected.pvalue, rtol=1e-6)
    np.testing.assert_allclose(table[["lower", "upper"]].T, expected.confidence_interval(), rtol=1e-6)
    assert set(table["contrast"]) == {"sick vs well"}
    passing = table[table["q"] <= 0.05]
    assert {"factor_3", "factor_4"} <= set(passing["factor"])
    assert passing["direction"].tolist() == [
        f"{'higher' if effect > 0 else 'lower'} in sick than in well" for effect in passing["effect"]
    ]
    assert set(table.drop(passing.index)["direction"]) == {""}


def test_network_that_is_formed_from_random_labels_does_not_pass(cohort, classifier):
    """Its loadings are the genes' chance correlations with the labels, so its own p-value is tiny."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(8 + rng.normal(size=cohort.X.shape), cohort.X.index, cohort.X.columns)
    model = classifier.model_
    loadings = model.factors.loadings.copy()
    loadings[0] = X[model.modeled_genes].corrwith(cohort.y == "sick")
    table = compute_associations(replace(model, factors=replace(model.factors, loadings=loadings)), X, cohort.y)
    assert table["p"][0] < 1e-10
    assert table["q"].min() > 0.05


def test_gene_effects_are_adjusted_log_differences_on_the_complete_cases(cohort, unsupervised):
    age = (cohort.level + np.random.default_rng(0).normal(size=120)).mask(np.arange(120) < 5).rename("age")
    table = compute_associations(unsupervised, cohort.X, cohort.y, covariates=age, features="genes")
    design = np.column_stack([cohort.y == "sick", age, np.ones(120)])[5:]
    expected = np.linalg.lstsq(design, cohort.X[table["gene"]][5:])[0][0]
    np.testing.assert_allclose(table["effect"], expected, atol=1e-4)


def test_each_kind_of_outcome_has_its_contrasts(cohort, unsupervised):
    rng = np.random.default_rng(0)
    y = make_survival_target(cohort.level.to_numpy() / 2, rng).set_index(cohort.X.index)
    y["level"] = cohort.level
    y["three"] = pd.qcut(cohort.level, 3, ["healthy", "flu", "sepsis"]).astype(str)
    y["six"] = pd.qcut(cohort.level, 6, list("abcdef")).astype(str)
    table = compute_associations(unsupervised, cohort.X, y)
    assert table.groupby("outcome")["contrast"].unique().map(list).to_dict() == {
        "time": ["log hazard ratio"],
        "level": ["per unit"],
        "three": ["flu vs healthy", "sepsis vs flu", "sepsis vs healthy"],
        "six": [f"{label} vs others" for label in "abcdef"],
    }
    best_q = table.groupby(["factor", "outcome"])["q"].min()
    assert best_q[["factor_3", "factor_4"]].max() <= 0.05 < best_q["factor_1"].min()
    means = pd.DataFrame(np.asarray(unsupervised.transform(cohort.X))).groupby(y["six"].to_numpy()).mean()
    effects = table["effect"][table["contrast"] == "a vs others"]
    np.testing.assert_allclose(effects, means.loc["a"] - means.drop("a").mean(), atol=1e-6)


def test_ordered_classes_are_tested_for_a_trend(cohort):
    grade = pd.qcut(cohort.level, 3, ["low", "mid", "high"])
    model = FactorOrdinal(direct_genes=False).fit(cohort.X, grade)
    table = compute_associations(model, cohort.X, grade)
    expected = [stats.linregress(grade.cat.codes, scores) for scores in np.asarray(model.transform(cohort.X)).T]
    np.testing.assert_allclose(table[["effect", "p"]], [(fit.slope, fit.pvalue) for fit in expected], rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*cohort")
def test_cohorts_are_allowed_for_even_if_they_are_not_passed_again(cohort):
    """The cohorts differ in their baseline hazards and in one network, which says nothing within a cohort."""
    rng = np.random.default_rng(0)
    is_second = np.arange(120) >= 60
    y = make_survival_target(3.0 * is_second, rng)
    X = cohort.X.reset_index(drop=True)
    model = FactorSurvival(direct_genes=False).fit(X, y, cohorts=is_second)
    expected = compute_associations(model, X, y, cohorts=is_second)
    np.testing.assert_allclose(np.log(model.hazard_ratios(X, y)["hazard_ratio"]), expected["effect"], atol=0.03)

    shifted = X + 3 * np.outer(is_second, cohort.loadings[0])
    pooled = FactorModel().fit(shifted)
    assert compute_associations(pooled, shifted, y)["q"].min() < 1e-4
    assert compute_associations(pooled, shifted, y, covariates={"site": is_second})["q"].min() > 0.05


def test_groups_of_the_fit_apply_to_its_samples_and_are_requested_for_others(trial):
    X, metadata = trial
    model = FactorClassifier(direct_genes=False).fit(X, metadata["arm"], groups=metadata["subject"])
    expected = compute_associations(model, X, metadata["arm"], metadata["subject"])
    pd.testing.assert_frame_equal(compute_associations(model, X, metadata["arm"]), expected)
    independent = compute_associations(model, X, metadata["arm"], np.arange(90))
    assert (independent["upper"] - independent["lower"]).sum() < (expected["upper"] - expected["lower"]).sum()
    with pytest.warns(UserWarning, match="pass groups"):
        compute_associations(model, X[6:], metadata["arm"][6:])


def test_time_is_the_outcome_if_there_is_no_other_or_if_it_repeats_the_outcome(trial):
    X, metadata = trial
    model = FactorModel().fit(X)
    expected = compute_associations(model, X, metadata["visit"], metadata["subject"])
    for y in (None, metadata["visit"]):
        table = compute_associations(model, X, y, metadata["subject"], time=metadata["visit"])
        pd.testing.assert_frame_equal(table, expected)


@pytest.mark.parametrize(
    "expected",
    [["day 0", "day 3", "day 14"], ["pre", "post"], ["screening", "D1", "D7", "discharge"], ["-7", "0", "2", "10"]],
)
def test_visits_start_with_the_baseline(expected):
    assert sort_visits(set(expected)) == expected


def test_confounded_outcome_is_reported_as_untestable(cohort, unsupervised):
    table = compute_associations(unsupervised, cohort.X, cohort.y, covariates={"site": cohort.y})
    assert table[["effect", "p", "q"]].isna().all(axis=None)


def test_genes_of_many_samples_are_tested_in_a_subsample(cohort, classifier, monkeypatch):
    expected = compute_associations(classifier, cohort.X, cohort.y)
    monkeypatch.setattr(analysis, "SUBSAMPLE_SIZE", 80)
    table = compute_associations(classifier, cohort.X, cohort.y)
    np.testing.assert_allclose(table["p"], expected["p"])
    assert (table["q"] <= 0.05).equals(expected["q"] <= 0.05)
    assert table["q"].min() > expected["q"].min()


def test_selection_of_a_panel_by_random_labels_is_allowed_for(cohort):
    y = np.random.default_rng(0).permutation(cohort.y)
    table = compute_associations(FactorClassifier(panel_size=5).fit(cohort.X, y), cohort.X, y, features="genes")
    assert table["p"].min() < 0.01
    assert table["q"].min() > 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": None}, "nothing to test"),
        ({"features": "pathways"}, "'pathways'"),
        ({"features": "cell_types"}, "does not look like blood"),
        ({"time": ["a"] * 120}, "at least 2 values"),
        ({"time": [f"visit_{row}_x" for row in range(120)]}, "at most 20 visits"),
        ({"time": [0, 1, 2.5]}, "3 values, for 120"),
    ],
)
def test_invalid_arguments(cohort, classifier, arguments, message):
    with pytest.raises(InputError, match=message):
        compute_associations(classifier, cohort.X, **{"y": cohort.y} | arguments)


@pytest.mark.slow
def test_cell_composition_explains_a_marker_but_not_an_induced_gene():
    X, _ = influenza()
    rng = np.random.default_rng(0)
    cell_scores = score_cell_types(X)
    y = (cell_scores["neutrophil"] + rng.normal(size=len(X)) > 0).rename("y")
    X = X.assign(MARKER=8 + 2 * cell_scores["neutrophil"], INDUCED=8 + 3 * y)
    X[["MARKER", "INDUCED"]] += rng.normal(size=(len(X), 2))
    model = FactorModel(max_genes=200, n_factors=3).fit(X, groups=np.arange(len(X)))
    genes = compute_associations(model, X, y, features="genes").set_index("gene")
    assert genes.loc[["MARKER", "INDUCED"], "q"].max() < 1e-6
    assert genes.loc["MARKER", "q_cell_adjusted"] > 0.05
    design = np.column_stack([y, np.ones(len(X)), cell_scores[list(COMPOSITION_TYPES)].dropna(axis=1)])
    expected = np.linalg.lstsq(design, X["INDUCED"])[0][0]
    assert genes.loc["INDUCED", "effect_cell_adjusted"] == pytest.approx(expected, rel=0.01)
    cells = compute_associations(model, X, y, features="cell_types").set_index("cell_type")
    assert cells.loc["neutrophil", "direction"] == "higher in True than in False"


@pytest.mark.slow
def test_command_line_tests_the_interaction_with_time_and_report_rebuilds_it(trial, tmp_path, monkeypatch):
    X, metadata = trial
    monkeypatch.chdir(tmp_path)
    X.T.rename_axis("gene").to_csv("x.tsv", sep="\t")
    metadata.rename_axis("sample").to_csv("s.tsv", sep="\t")
    output = run_command("fit x.tsv --samples s.tsv --outcome arm --group subject --time visit --out out").stdout
    assert "higher in drug than in placebo in the change from visit day 0 to day 14" in output

    genes = read_tsv("out/gene_associations.tsv")
    passing = genes[genes["q"] <= 0.01].groupby("contrast")["symbol"].agg(set)
    assert passing["drug vs placebo, change from visit day 0 to day 14"] == set(X.columns[:20])
    assert "drug vs placebo, change from visit day 0 to day 3" not in passing
    expected = compute_associations(load("out"), X, metadata["arm"], metadata["subject"], time=metadata["visit"])
    np.testing.assert_allclose(read_tsv("out/associations.tsv")[["effect", "q"]], expected[["effect", "q"]], rtol=1e-3)

    texts = {name: read_text(f"out/{name}") for name in ("report.html", "associations.tsv")}
    for name in texts:
        (tmp_path / "out" / name).unlink()
    assert run_command("report out").stdout == output
    assert texts == {name: read_text(f"out/{name}") for name in texts}


def test_report_on_random_labels_per_subject_states_no_direction(trial):
    X, metadata = trial
    y = pd.Series(np.random.default_rng(0).choice(["A", "B"], 30)[SUBJECTS], X.index, name="coin")
    report = make_report(FactorClassifier().fit(X, y, groups=metadata["subject"]), X, y)
    page = report.html()
    assert f"5%: none of {report.model.n_factors} networks and none of 200 genes." in page
    assert "is higher in" not in page.replace("a score is higher in", "")
    assert "are higher in" not in page
    assert "None is significant" in report.charts["Networks: coin, B vs A"].caption
