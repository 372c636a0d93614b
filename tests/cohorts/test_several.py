"""Training on several cohorts."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from typer.testing import CliRunner

from hostfactor import FactorClassifier, InputError, cross_validate, load
from hostfactor._data.view import View
from hostfactor._regression.screening import compute_meta_analysis_z
from hostfactor.cli.app import app
from hostfactor.pipeline import predict_samples

pytestmark = pytest.mark.filterwarnings("ignore:Each sample is read|.*are absent")


def concatenate_cohorts(cohorts):
    """Return X, y and the cohort of each sample, from a dict of (X, y) by cohort name."""
    X = pd.concat([cohort_X for cohort_X, _ in cohorts.values()])
    y = pd.concat([cohort_y for _, cohort_y in cohorts.values()])
    return X, y, np.repeat(list(cohorts), [len(cohort_y) for _, cohort_y in cohorts.values()])


def draw_three_platforms(simulator, seed, prevalences=(0.2, 0.5, 0.8)):
    """Draw cohorts of logs, of counts and of intensities. The last lacks 20 genes."""
    array_X, array_y = simulator.draw_cohort(50, seed, prevalences[0], platform=1)
    seq_X, seq_y = simulator.draw_cohort(50, seed + 1, prevalences[1], platform=2)
    old_X, old_y = simulator.draw_cohort(50, seed + 2, prevalences[2], platform=3)
    return {
        "array": (array_X, array_y),
        "seq": (simulator.draw_counts(seq_X), seq_y),
        "old": (2 ** old_X.iloc[:, 20:], old_y),
    }


@pytest.fixture(scope="module")
def pooled_model(simulator):
    X, y, cohorts = concatenate_cohorts(draw_three_platforms(simulator, 10))
    return FactorClassifier().fit(X, y, cohorts=cohorts)


def test_platforms_do_not_become_factors(pooled_model):
    assert np.sum(pooled_model.explained_variance_ratio_ > 0.01) == 4
    expected = "'seq' (50 samples, raw counts), 'old' (50 samples, linear"
    assert any(expected in message for message in pooled_model.notices_)


def test_new_samples_of_a_training_platform_need_no_alignment(simulator, pooled_model, tmp_path):
    pooled_model.save(tmp_path / "model.npz")
    model = load(tmp_path / "model.npz")
    # The prevalences are the reverse of those in training, which plain centering would attribute to the platforms.
    cohorts = draw_three_platforms(simulator, 20, (0.8, 0.5, 0.2))
    all_X, _, _ = concatenate_cohorts(cohorts)
    probabilities = model.predict_table(all_X)["status:sick"]
    for X, y in cohorts.values():
        healthy_mean, sick_mean = pd.Series(model.decision_function(X), X.index).groupby(y).mean()
        assert abs(healthy_mean + sick_mean) / 2 < (sick_mean - healthy_mean) / 8
        np.testing.assert_allclose(model.predict_proba(X[:1])[0, 1], probabilities[X.index[0]], atol=1e-6)


def test_new_platform_needs_an_alignment(simulator, pooled_model):
    X, y = simulator.draw_cohort(60, 30, platform=9)
    with pytest.raises(InputError, match="shifted"):
        pooled_model.predict(X)
    assert pooled_model.aligned_to(X).score(X, y) > 0.85


def test_cohort_of_cases_is_aligned_to_the_other_cases(simulator):
    X, y, cohorts = concatenate_cohorts(
        {
            "a": simulator.draw_cohort(40, 1, 0.5, platform=1),
            "b": simulator.draw_cohort(40, 2, 0.5, platform=2),
            "c": simulator.draw_cohort(40, 3, 1, platform=3),
        }
    )
    model = FactorClassifier().fit(X, y, cohorts=cohorts)
    new_X, new_y = simulator.draw_cohort(100, 40, platform=3)
    assert model.score(new_X, new_y) > 0.85


def test_cohort_of_cts_is_negated(simulator):
    pcr_X, pcr_y = simulator.draw_cohort(50, 2, platform=1)
    X, y, cohorts = concatenate_cohorts({"array": simulator.draw_cohort(50, 1), "pcr": (36 - pcr_X, pcr_y)})
    model = FactorClassifier().fit(X, y, cohorts=cohorts)
    new_X, new_y = simulator.draw_cohort(60, 3, platform=1)
    assert model.score(36 - new_X, new_y) > 0.85


def test_panel_is_fitted_to_several_cohorts(simulator):
    X, y, cohorts = concatenate_cohorts(draw_three_platforms(simulator, 10))
    panel = FactorClassifier(panel_size=10).fit(X, y, cohorts=cohorts)
    for new_X, new_y in draw_three_platforms(simulator, 20).values():
        assert panel.score(new_X[new_X.columns.intersection(panel.panel_.index)], new_y) > 0.8


def test_declared_cohort_replays_training_where_a_panel_cannot_identify_it(simulator, tmp_path):
    similar_cohorts = {
        name: simulator.draw_cohort(40, platform, platform=platform, offset_sd=0.15)
        for platform, name in enumerate("abc", 1)
    }
    X, y, cohorts = concatenate_cohorts(similar_cohorts)
    panel = FactorClassifier(panel_size=6).fit(X, y, cohorts=cohorts)
    cohort_X = X.loc[cohorts == "b", panel.panel_.index]
    (transform,) = panel.model_.cohorts[1].views
    predictor = panel.model_.linear_predictor
    eta = transform.transform(X[cohorts == "b"].to_numpy()) @ predictor.feature_weights[0] + predictor.intercept
    assert np.abs(panel.predict_proba(cohort_X)[:, 1] - expit(eta)).max() > 0.01
    np.testing.assert_allclose(panel.select_cohort("b").predict_proba(cohort_X)[:, 1], expit(eta), atol=1e-5)

    panel.save(tmp_path / "panel.npz")
    cohort_X.T.rename_axis("gene").to_csv(tmp_path / "b.tsv", sep="\t")
    arguments = ["predict", f"{tmp_path}/panel.npz", f"{tmp_path}/b.tsv", "--out", f"{tmp_path}/out.tsv"]
    assert CliRunner().invoke(app, [*arguments, "--training-cohort", "b"]).exit_code == 0
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.tsv", sep="\t")["status:sick"], expit(eta), atol=1e-4)
    assert CliRunner().invoke(app, [*arguments, "--training-cohort", "b", "--align"]).exit_code == 2


def test_unknown_training_cohort_is_rejected(pooled_model, model):
    with pytest.raises(InputError, match="no training cohort 'new'; it has 'array', "):
        pooled_model.select_cohort("new")
    with pytest.raises(InputError, match="has one platform"):
        model.select_cohort("array")


@pytest.mark.slow
def test_cross_validation_leaves_out_a_cohort_without_reading_its_labels(simulator):
    X, y, cohorts = concatenate_cohorts(draw_three_platforms(simulator, 10, (0.5, 0.5, 0.5)))
    validation = cross_validate(FactorClassifier(), X, y, cohorts=cohorts, baselines=True, jobs=1)
    assert validation.predictions.groupby("cohort")["fold"].nunique().tolist() == [1, 1, 1]
    metrics = validation.metrics["status"]
    assert list(metrics["cohorts"]) == ["array", "seq", "old"]
    assert min(entry["auc"] for entry in [*metrics["cohorts"].values(), *metrics["baselines"].values()]) > 0.9

    is_seq = cohorts == "seq"
    relabeled_y = y.where(~is_seq, np.where(np.arange(len(y)) % 5, "sick", "healthy"))
    relabeled_predictions = cross_validate(FactorClassifier(), X, relabeled_y, cohorts=cohorts, jobs=1).predictions
    expected = validation.predictions["status:sick"][is_seq]
    np.testing.assert_allclose(relabeled_predictions["status:sick"][is_seq], expected, atol=1e-6)


def test_cohorts_that_differ_only_in_prevalence_give_no_signal(simulator):
    rng = np.random.default_rng(0)
    data_by_cohort = {}
    for number, prevalence in enumerate([0.15, 0.85, 0.15, 0.85], 1):
        X, y = simulator.draw_cohort(40, number, 0, platform=number)
        data_by_cohort[str(number)] = (X, y.where(rng.random(40) > prevalence, "sick"))
    X, y, cohorts = concatenate_cohorts(data_by_cohort)
    probabilities = cross_validate(FactorClassifier(), X, y, cohorts=cohorts, n_folds=4, jobs=1).predictions[
        "status:sick"
    ]
    assert np.corrcoef(probabilities, y == "sick")[0, 1] < 0.25


def test_effects_that_are_consistent_across_cohorts_get_more_weight(simulator):
    data_by_cohort = {}
    for number, effect in enumerate([8, 8, 0, 0, -2, 0], 1):
        X, y = simulator.draw_cohort(30, number, platform=number)
        gene_effects = effect * simulator.loadings[1] - 1.7 * simulator.loadings[0]
        data_by_cohort[str(number)] = (X + np.outer(y == "sick", gene_effects), y)
    X, y, cohorts = concatenate_cohorts(data_by_cohort)
    weights = FactorClassifier().fit(X, y, cohorts=cohorts).signature()["weight"].to_numpy()
    consistent_weight, heterogeneous_weight = simulator.loadings[:2] @ weights
    assert consistent_weight > 2 * heterogeneous_weight


@given(st.integers(0, 1000))
def test_meta_analysis_matches_a_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    correlations = rng.uniform(-0.8, 0.8, (4, 6))
    cohort_sizes = rng.integers(8, 60, 4)
    variances = 1 / (cohort_sizes - 3)
    effects_by_gene = np.arctanh(correlations).T

    # The DerSimonian-Laird estimate of each gene's between-cohort variance.
    between_variances = []
    for effects in effects_by_gene:
        cochran_q = sum((effects - np.average(effects, weights=1 / variances)) ** 2 / variances)
        denominator = sum(1 / variances) - sum(variances**-2) / sum(1 / variances)
        between_variances.append(max(0, (cochran_q - 3) / denominator))
    expected = []
    for effects, between_variance in zip(effects_by_gene, between_variances, strict=True):
        weights = 1 / (variances + (between_variance + np.mean(between_variances)) / 2)
        expected.append(np.average(effects, weights=weights) * np.sqrt(sum(weights)))
    np.testing.assert_allclose(compute_meta_analysis_z(correlations, cohort_sizes), expected)


def test_invalid_cohorts_are_rejected(simulator):
    X, y, cohorts = concatenate_cohorts(
        {"a": simulator.draw_cohort(20, 1, platform=1), "b": simulator.draw_cohort(20, 2, platform=2)}
    )
    renamed_y = y.where(cohorts == "a", y.map({"sick": "case", "healthy": "control"}))
    for labels, cohort_names, message in [
        (y, cohorts[:5], "has 5 values, for 40 samples"),
        (y, [None, *cohorts[1:]], "missing for sample 'p1_0'"),
        (y, ["c", *cohorts[1:]], "In cohort 'c': There are 1 sample"),
        (cohorts, cohorts, "confounded with the cohorts' platforms"),
        (renamed_y, cohorts, "--label"),
    ]:
        with pytest.raises(InputError, match=message):
            FactorClassifier().fit(X, labels, cohorts=cohort_names)


def test_cohort_too_small_to_leave_out_is_rejected_before_any_fit(simulator, monkeypatch):
    monkeypatch.delattr("hostfactor._evaluation.comparison_models.fit_factors")
    X, y = simulator.draw_cohort(65, 1)
    with pytest.raises(InputError, match="Cohort 'c' has only 5 samples"):
        cross_validate(FactorClassifier(), X, y, cohorts=np.repeat(["a", "b", "c"], [30, 30, 5]))


def test_pooled_ranks_impute_missing_values(simulator):
    X, y, cohorts = concatenate_cohorts({name: simulator.draw_cohort(40, name, platform=name) for name in (1, 2)})
    model = FactorClassifier(likelihood="rank").fit(X, y, cohorts=cohorts)
    gene = X.columns[0]
    imputation = model.impute(X[:40].assign(**{gene: np.nan}))
    assert imputation.values[gene].corr(X[gene][:40]) > 0.6
    assert (imputation.upper90[gene] > imputation.lower90[gene]).all()


@pytest.mark.parametrize("id_type", ["symbol", "ensembl"])
def test_genes_that_a_training_cohort_lacks_are_not_expected_of_it(simulator, pooled_model, id_type):
    X, _ = draw_three_platforms(simulator, 20)["old"]
    view = View(X.to_numpy(), simulator.gene_ids[id_type][20:].tolist())
    prediction = predict_samples(pooled_model.model_, [view])
    assert "genes_absent" not in [diagnostic.code for diagnostic in prediction.diagnostics]
