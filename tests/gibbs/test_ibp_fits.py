"""The IBP prior, through the estimators and the command line."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.cluster import hierarchy
from sklearn.metrics import r2_score, roc_auc_score
from typer.testing import CliRunner

from hostfactor import FactorClassifier, FactorModel, FactorRegressor, InputError, load
from hostfactor._inference.gibbs.ibp_sampler import IBPSampler
from hostfactor._simulation import compute_recovery, make_factor_data, make_factor_data_with_background
from hostfactor.cli.app import app
from tests.support.gibbs_recovery import (
    correlate_rows,
    make_ibp_data,
    measure_family_recovery,
    measure_ibp_recovery,
    measure_imputation_errors,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
SHORT_RUN = {"prior": "ibp", "n_burnin": 30, "n_draws": 80, "n_chains": 1}


@pytest.mark.parametrize("method", ["sticks", "collapsed"])
def test_true_factors_are_recovered_and_noise_genes_are_rejected(method):
    metrics = measure_ibp_recovery("b", 0, buffet_sampler=method, n_burnin=100, n_draws=200, n_chains=1)
    assert metrics["factors"] == 8
    assert metrics["F1"] >= 0.95
    assert metrics["noise rejected"] >= 0.94
    assert metrics["signal selected"] == 1


def test_the_true_tree_is_recovered():
    metrics = measure_ibp_recovery("d", 0, n_burnin=100, n_draws=100, n_chains=2)
    assert metrics["factors"] == 8
    assert metrics["true clades"] == 6
    assert metrics["false clades"] == 0


@pytest.mark.slow
def test_hidden_genes_are_imputed_better_than_by_factor_analysis():
    error, baseline_error = measure_imputation_errors(0, n_chains=2, n_draws=300)
    assert error < 0.8 * baseline_error


@pytest.mark.slow
def test_the_tree_prior_recovers_the_correlation_of_siblings_from_few_samples():
    # The gain in one data set is within the Monte Carlo error of such short chains, so six are averaged.
    settings = SHORT_RUN | {"n_burnin": 150, "n_chains": 3}
    with_tree, without_tree = (
        pd.DataFrame(measure_family_recovery(seed, tree=tree, **settings) for seed in range(6)).mean()
        for tree in (True, False)
    )
    assert with_tree["sibling error"] < 0.6 * without_tree["sibling error"]
    assert with_tree["held-out log likelihood"] > without_tree["held-out log likelihood"]


def test_the_tree_prior_invents_no_correlation_among_weak_factors_in_a_bulk():
    rng = np.random.default_rng(0)
    loadings = rng.standard_normal((12, 1500)) * np.geomspace(0.6, 0.14, 12)[:, None]
    X = rng.standard_normal((80, 12)) @ loadings + rng.standard_normal((80, 1500))
    model = FactorModel(**SHORT_RUN | {"n_burnin": 200}, tree=True, scale="log").fit(X)
    assert model.n_factors_ >= 10
    assert np.median(np.abs(model.factor_correlation_[np.triu_indices(model.n_factors_, 1)])) < 0.15


def test_many_samples_of_few_genes_give_no_false_factor():
    truth = make_factor_data(3000, 40, 3, density=0.3)
    model = FactorModel(**SHORT_RUN).fit(truth.X)
    assert model.n_factors_ == 3
    assert compute_recovery(truth.loadings, model.components_, model.support_).support_f1 >= 0.95


def test_pure_noise_has_no_factor(tmp_path):
    X = np.random.default_rng(0).standard_normal((60, 300))
    with pytest.warns(UserWarning, match="No factor was found"):
        FactorModel(**SHORT_RUN, tree=True).fit(X).save(tmp_path / "model.npz")
    model = load(tmp_path)
    assert model.n_factors_ == 0
    assert model.tree_.shape == (0, 4)
    assert model.gene_selection_.max() < 0.5


def test_duplicated_genes_do_not_degrade_the_fit():
    X, scores, loadings = make_ibp_data("b", 0)
    columns = [*range(100), 0, 99]  # Gene 0 has signal, and gene 99 has none.
    model = FactorModel(**SHORT_RUN).fit(X[:, columns])
    assert model.n_factors_ == 8
    assert compute_recovery(loadings[:, columns], model.components_, model.support_).support_f1 >= 0.95
    assert np.abs(correlate_rows(scores.T, model.transform(X[:, columns]).T)).max(axis=1).min() > 0.93


def test_max_factors_limits_the_factors_with_a_warning(cohort):
    with pytest.warns(UserWarning, match="cap of 2 factors"):
        model = FactorModel(**SHORT_RUN, max_factors=2).fit(cohort.X)
    assert model.n_factors_posterior_.to_dict() == {2: 1}


def test_networks_are_separated_from_a_full_rank_bulk():
    rng = np.random.default_rng(0)
    truth = make_factor_data_with_background(100, 600, 4, background_sd=0.1, density=0.03, size=(1.0, 1.4))
    bulk_scores = rng.standard_normal((100, 200))
    bulk_loadings = rng.normal(0, 0.6, (200, 600)) / np.arange(1, 201)[:, None] ** 0.7
    model = FactorModel(**SHORT_RUN, scale="log").fit(truth.X + bulk_scores @ bulk_loadings)
    assert model.likelihood_power_ == 1
    assert model.n_factors_ < 20
    assert set(model.n_factors_posterior_.index) == {4}
    assert compute_recovery(truth.loadings, model.components_, model.support_).support_f1 > 0.9


def test_many_sparse_factors_in_few_samples_are_all_kept():
    X = make_factor_data(30, 300, 11, density=0.15, size=(0.8, 1.5), noise=0.5).X
    assert FactorModel(**SHORT_RUN | {"n_chains": 2, "n_jobs": 1}).fit(X).n_factors_ == 11


def test_factor_count_and_network_sizes_are_bounded_on_riboflavin(shared_data):
    X = pd.read_csv(shared_data / "sets" / "riboflavin" / "expression.tsv.gz", sep="\t", index_col=0).T
    model = FactorModel(**SHORT_RUN, max_genes=1000).fit(X)
    assert 2 < model.n_factors_posterior_.index.min() <= model.n_factors_ < len(X) / 2
    assert model.support_.sum(axis=1).max() < 150


@pytest.mark.parametrize(("head", "joint"), [("logistic", True), ("probit", True), ("svm", True), ("logistic", False)])
def test_each_head_classifies_new_samples(cohort, head, joint):
    model = FactorClassifier(**SHORT_RUN, head=head, joint=joint, direct_genes=False).fit(cohort.X, cohort.y)
    assert roc_auc_score(cohort.new_y == "well", model.predict_proba(cohort.new_X)[:, 1]) > 0.95


def test_intervals_cover_several_outcomes_with_missing_values(cohort):
    rng = np.random.default_rng(0)
    level = pd.concat([cohort.level, cohort.new_level])
    y = pd.DataFrame({"level": level, "other": 5 - level + rng.standard_normal(len(level))})
    X_train = cohort.X.mask(rng.random(cohort.X.shape) < 0.05)
    y_train = y[:120].mask(rng.random((120, 2)) < 0.2)
    table = FactorRegressor(**SHORT_RUN, direct_genes=False).fit(X_train, y_train).predict_table(cohort.new_X)
    for name, truth in y[120:].items():
        assert r2_score(truth, table[name]) > 0.75
        assert 0.82 < truth.between(table[f"lower90({name})"], table[f"upper90({name})"]).mean() < 0.97


def test_a_saved_model_keeps_the_ibp_attributes(cohort, tmp_path):
    X = cohort.X.assign(G0=1.0)
    model = FactorClassifier(**SHORT_RUN, tree=True, gene_selection="sampled").fit(X, cohort.y)
    model.save(tmp_path / "model.npz")
    loaded = load(tmp_path)
    assert model.gene_selection_.shape == (400,)
    assert model.gene_selection_[0] == 0
    assert hierarchy.num_obs_linkage(model.tree_) == len(model.components_) == 4
    for name in ("gene_selection_", "tree_", "tree_support_", "support_", "n_factors_posterior_", "likelihood_power_"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(model, name))
    assert loaded.to_newick() == model.to_newick()
    assert loaded.get_params()["inference"] == "gibbs"
    pd.testing.assert_frame_equal(loaded.predict_table(cohort.new_X), model.predict_table(cohort.new_X))


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_result(cohort, tmp_path, count_sweeps):
    X = cohort.X.iloc[:, :100].mask(np.random.default_rng(0).random((120, 100)) < 0.02)
    settings = {"prior": "ibp", "tree": True, "n_burnin": 25, "n_draws": 20, "n_chains": 2}
    uninterrupted = FactorClassifier(**settings, n_jobs=2).fit(X, cohort.y)

    model = FactorClassifier(**settings, n_jobs=1, checkpoint=tmp_path)
    counter = count_sweeps(IBPSampler)
    for n_sweeps in (10, 25):  # Interrupt once in the burn-in, and once among the draws.
        counter.interrupt_after(n_sweeps)
        with pytest.raises(KeyboardInterrupt):
            model.fit(X, cohort.y)
    counter.reset()
    model.fit(X, cohort.y)
    assert counter.count == 10 + 45
    np.testing.assert_array_equal(model.components_, uninterrupted.components_)
    np.testing.assert_array_equal(model.tree_, uninterrupted.tree_)


@pytest.mark.parametrize(
    ("settings", "expected_name"),
    [
        ({"tree": True}, "tree"),
        ({"inference": "gibbs", "gene_selection": "off"}, "gene_selection"),
        ({"buffet_beta": 2}, "buffet_beta"),
        ({"prior": "ibp", "inference": "online"}, "online"),
        ({"prior": "ibp", "n_factors": 3}, "n_factors"),
        ({"prior": "ibp", "n_initial_factors": 6, "max_factors": 5}, "n_initial_factors"),
        ({"inference": "gibbs", "n_initial_factors": 3}, "n_initial_factors"),
        ({"prior": "ibp", "tpbn_a": 1}, "tpbn_a"),
        ({"prior": "ibp", "max_iter": 10}, "max_iter"),
        ({"prior": "ibp", "likelihood_power": 2}, "likelihood_power"),
        ({"prior": "ibp", "gene_selection": "off", "selection_a": 3}, "selection_a"),
    ],
)
def test_an_inapplicable_setting_raises(cohort, settings, expected_name):
    with pytest.raises(InputError, match=expected_name):
        FactorModel(**settings).fit(cohort.X)


@pytest.mark.slow
def test_command_line_writes_the_ibp_results(cohort, tmp_path):
    expression_path = tmp_path / "expression.tsv"
    metadata_path = tmp_path / "samples.tsv"
    output_directory = tmp_path / "out"
    cohort.X.rename(columns={"G1": "=1+1"}).T.rename_axis("gene").to_csv(expression_path, sep="\t")
    cohort.y.rename_axis("sample").to_csv(metadata_path, sep="\t")

    def run_command(*arguments):
        return CliRunner().invoke(app, [str(argument) for argument in arguments]).exit_code

    def read_probabilities(file_name, index_column):
        return pd.read_csv(output_directory / file_name, sep="\t", index_col=index_column)["probability"]

    inputs = [expression_path, "--samples", metadata_path, "--outcome", "status", "--out", output_directory]
    short_run = ["--prior", "ibp", "--n-burnin", 20, "--n-draws", 30, "--n-chains", 1]
    assert run_command("cv", *inputs, *short_run, "--tree", "--folds", 2) == 0
    assert json.loads((output_directory / "metrics.json").read_text())["status"]["auc"] > 0.9
    model = load(output_directory)
    gene_selection = read_probabilities("gene_selection.tsv", "gene")
    np.testing.assert_allclose(gene_selection, model.gene_selection_, atol=1e-6)
    assert gene_selection.index[1] == "'=1+1"
    assert read_probabilities("n_factors.tsv", "n_factors").idxmax() == 4
    assert (output_directory / "tree.nwk").read_text() == model.to_newick() + "\n"
    for title in ("Number of factors over time", "Gene selection", "Tree of factors"):
        assert f'aria-label="{title}"' in (output_directory / "report.html").read_text()
    assert run_command("predict", output_directory, expression_path, "--out", tmp_path / "new.tsv") == 0
    assert "lower90(status:sick)" in pd.read_csv(tmp_path / "new.tsv", sep="\t")

    assert run_command("fit", *inputs, *short_run) == 0
    assert not (output_directory / "tree.nwk").exists()
    assert run_command("fit", *inputs, "--tree") == 2
    assert run_command("fit", *inputs, "--prior", "ibp", "--inference", "vb") == 2


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("likelihood_power", [0.1, 0.02])
def test_a_strongly_tempered_fit_with_covariates_is_finite(likelihood_power):
    X = make_factor_data(40, 60, 2, density=0.5).X
    model = FactorModel(**SHORT_RUN, likelihood_power=likelihood_power)
    model.fit(X, covariates={"batch": list("abcdefghij") * 4})
    assert np.isfinite(model.objective_).all()
