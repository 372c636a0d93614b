"""Gibbs sampling with the horseshoe prior, through the estimators and the command line."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from hostfactor import FactorClassifier, FactorModel, FactorRegressor, InputError, load
from hostfactor._inference import gibbs
from hostfactor._inference.gibbs.horseshoe_sampler import HorseshoeSampler
from hostfactor._model import tables
from hostfactor._simulation import compute_recovery, make_factor_data
from hostfactor.bundled import influenza
from hostfactor.cli.app import app
from tests.support.gibbs_recovery import compute_coverage, measure_factor_coverage

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
SHORT_RUN = {"inference": "gibbs", "n_burnin": 40, "n_draws": 60, "n_chains": 2, "n_jobs": 1}
ONE_CHAIN = SHORT_RUN | {"n_chains": 1}


@pytest.fixture(scope="module")
def gibbs_classifier(cohort):
    return FactorClassifier(**SHORT_RUN).fit(cohort.X, cohort.y)


@pytest.mark.slow
def test_intervals_cover_the_true_values():
    truth = make_factor_data(700, 500, 4, density=0.1)
    probabilities = expit(truth.scores @ [1.5, -1, 0.7, 0])
    model = FactorClassifier(inference="gibbs", n_burnin=100, n_draws=400, n_chains=1, direct_genes=False)
    # All predictions of one fit share its errors, so their coverage is averaged over fits.
    prediction_coverages = []
    for seed in range(6, 0, -1):
        y = (np.random.default_rng(seed).random(700) < probabilities).astype(int)
        table = model.fit(truth.X[:300], y[:300]).predict_table(truth.X[300:])
        prediction_coverages.append(compute_coverage(probabilities[300:], table["lower90(y:1)"], table["upper90(y:1)"]))
    assert 0.8 < np.mean(prediction_coverages) < 0.97

    metrics = measure_factor_coverage(model, truth, 300)
    assert metrics["support F1"] > 0.95
    assert 0.8 < metrics["loadings"] < 0.97
    assert 0.8 < metrics["scores"] < 0.97
    assert np.array_equal(model.support_, model.membership_ > 0.5)
    weights = model.weight_intervals()
    assert np.sum(weights["lower90"] * weights["upper90"] > 0) == 3


def test_a_saved_model_gives_the_same_intervals_for_one_sample_as_in_a_batch(cohort, gibbs_classifier, tmp_path):
    gibbs_classifier.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    table = gibbs_classifier.predict_table(cohort.new_X)
    pd.testing.assert_frame_equal(loaded.predict_table(cohort.new_X[280:281]), table[280:281])
    assert table["status:sick"].between(table["lower90(status:sick)"], table["upper90(status:sick)"]).all()
    assert roc_auc_score(cohort.new_y == "sick", table["status:sick"]) > 0.95
    assert loaded.to_arviz().posterior["trace"].sel(quantity="log likelihood").shape == (2, 60)


def test_only_the_likelihood_and_the_predictions_must_converge(gibbs_classifier):
    traces = gibbs_classifier.model_.traces
    expected = [name.startswith(("log likelihood", "prediction")) for name in traces.names]
    assert traces.must_converge.tolist() == expected
    assert 1 < sum(expected) < len(expected)


def test_absent_genes_widen_the_intervals(cohort, gibbs_classifier):
    def compute_mean_widths(X):
        score_bounds = gibbs_classifier.score_intervals(X).to_numpy()
        table = gibbs_classifier.predict_table(X)
        outcome_widths = table["upper90(status:sick)"] - table["lower90(status:sick)"]
        return np.array([np.mean(score_bounds[:, 1::2] - score_bounds[:, ::2]), outcome_widths.mean()])

    with pytest.warns(UserWarning, match="absent"):
        assert np.all(compute_mean_widths(cohort.new_X.iloc[:, :130]) > compute_mean_widths(cohort.new_X))


def test_only_sampled_models_have_uncertainty_tables(cohort, gibbs_classifier, classifier):
    def build_tables(estimator):
        return tables.build_uncertainty_tables(estimator.model_, estimator._predict_samples(cohort.X, None))

    uncertainty_tables = build_tables(gibbs_classifier)
    assert tuple(uncertainty_tables) == tables.UNCERTAINTY_FILES
    bounds = uncertainty_tables["loading_intervals.tsv"]
    loadings = tables.build_loading_table(gibbs_classifier.model_)
    assert loadings["factor_2"].between(bounds["lower90(factor_2)"], bounds["upper90(factor_2)"]).all()
    assert build_tables(classifier) == {}
    with pytest.raises(InputError, match="gibbs"):
        classifier.weight_intervals()


@pytest.mark.parametrize("head", ["logistic", "probit", "svm"])
def test_three_classes_with_missing_labels_and_a_covariate(cohort, head):
    y = np.digitize(cohort.level, [-1.5, 1.5]).astype(float)
    y[::7] = np.nan
    age = pd.Series(np.arange(120) / 7, cohort.X.index, name="age")
    model = FactorClassifier(head=head, direct_genes=False, **ONE_CHAIN).fit(cohort.X, y, covariates=age)
    with pytest.warns(UserWarning, match="age"):
        assert model.score(cohort.new_X, np.digitize(cohort.new_level, [-1.5, 1.5])) > 0.7


@pytest.mark.parametrize("options", [{}, {"direct_genes": False}, {"joint": False}])
def test_a_continuous_outcome_has_predictive_intervals(cohort, options):
    table = FactorRegressor(**ONE_CHAIN, **options).fit(cohort.X, cohort.level).predict_table(cohort.new_X)
    assert 0.8 < compute_coverage(cohort.new_level, table["lower90(level)"], table["upper90(level)"]) < 0.99


def test_pure_noise_has_no_factor():
    with pytest.warns(UserWarning, match="No factor"):
        assert FactorModel(**SHORT_RUN).fit(np.random.default_rng(0).standard_normal((60, 80))).n_factors_ == 0


@pytest.mark.slow
def test_a_run_is_extended_until_it_converges(cohort, monkeypatch):
    monkeypatch.setattr(gibbs, "INITIAL_DRAWS", 10)
    with warnings.catch_warnings(action="error"):
        model = FactorClassifier(**SHORT_RUN | {"n_burnin": 60, "n_draws": None}).fit(cohort.X, cohort.y)
    assert model.converged_
    assert 50 < model.model_.traces.n_draws < gibbs.MAX_DRAWS
    checked = model.diagnostics_.filter(regex="^(log likelihood|prediction)", axis=0)
    assert len(checked) > 1
    assert checked["r_hat"].max() < 1.05
    assert checked["ess"].min() > 100


def test_a_run_warns_if_it_has_not_converged_at_the_limit(cohort, monkeypatch):
    monkeypatch.setattr(gibbs, "INITIAL_DRAWS", 10)
    monkeypatch.setattr(gibbs, "MAX_DRAWS", 20)
    with pytest.warns(ConvergenceWarning, match="chains disagree.*limit of 20"):
        model = FactorClassifier(**SHORT_RUN | {"n_burnin": 4, "n_draws": None}).fit(cohort.X, cohort.y)
    assert not model.converged_
    assert model.model_.traces.n_draws == 20


def test_an_extended_run_resumes_to_the_same_result(cohort, tmp_path, monkeypatch, count_sweeps):
    monkeypatch.setattr(gibbs, "INITIAL_DRAWS", 10)
    monkeypatch.setattr(gibbs, "MAX_DRAWS", 30)
    options = SHORT_RUN | {"n_burnin": 4, "n_draws": None}
    uninterrupted = FactorClassifier(**options).fit(cohort.X, cohort.y)
    counter = count_sweeps(HorseshoeSampler)
    counter.interrupt_after(2 * 24 + 5)
    with pytest.raises(KeyboardInterrupt):
        FactorClassifier(**options, checkpoint=tmp_path).fit(cohort.X, cohort.y)
    counter.reset()
    resumed = FactorClassifier(**options, checkpoint=tmp_path).fit(cohort.X, cohort.y)
    np.testing.assert_array_equal(resumed.model_.traces.values, uninterrupted.model_.traces.values)


def test_correlated_networks_are_recovered_with_their_correlation():
    truth = make_factor_data(150, 600, 4, density=0.08, size=(0.6, 1.2), correlation=0.6)
    model = FactorModel(**SHORT_RUN | {"n_burnin": 100}).fit(truth.X)
    assert compute_recovery(truth.loadings, model.components_, model.support_).support_f1 > 0.95
    assert np.abs(model.factor_correlation_[np.triu_indices(4, 1)]) == pytest.approx(0.5, abs=0.15)
    assert not model.model_.traces.has_chain_disagreement.any()


def test_an_outlying_sample_gets_no_factor(cohort):
    X = cohort.X.copy()
    X.iloc[0] += 6 * np.random.default_rng(0).standard_normal(X.shape[1])
    model = FactorModel(**SHORT_RUN).fit(X)
    assert model.n_factors_ == 4
    assert "outlying_samples" in [diagnostic.code for diagnostic in model.model_.fit_record.diagnostics]


def test_predictions_are_the_mean_of_the_draws_and_use_a_direct_gene():
    truth = make_factor_data(400, 300, 3, density=0.1)
    gene = np.flatnonzero(~truth.loadings.any(axis=0))[0]
    y = truth.scores[:, 0] + truth.X[:, gene] + 0.5 * np.random.default_rng(1).standard_normal(400)
    model = FactorRegressor(**ONE_CHAIN).fit(truth.X[:100], y[:100])
    assert np.abs(model.model_.linear_predictor.feature_weights).argmax() == gene
    assert model.score(truth.X[100:], y[100:]) > 0.8

    standardized = (model.predict(truth.X[:100]) - y[:100].mean()) / y[:100].std()
    sample_ids = model.predict_table(truth.X[:100]).index.astype(str)
    traces = model.model_.traces
    prediction_columns = [column for column, name in enumerate(traces.names) if name.startswith("prediction")]
    assert len(prediction_columns) >= 2
    for column in prediction_columns:
        row = sample_ids.get_loc(traces.names[column].split()[-1])
        assert traces.values[:, :, column].mean() == pytest.approx(standardized[row], abs=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*far from the training data")
@pytest.mark.parametrize("label_noise_sd", [0.1, 0.0], ids=["label per sample", "label per subject"])
def test_repeated_subjects_do_not_narrow_the_intervals(label_noise_sd):
    """Twenty subjects with six samples each carry little more information than twenty samples."""
    subjects = np.append(np.repeat(np.arange(20), 6), np.arange(20, 320))

    def measure_coverage(groups, seed):
        truth = make_factor_data(320, 200, 3, density=0.15, seed=seed)
        rng = np.random.default_rng(seed + 1)
        X = truth.X[subjects] + 0.3 * rng.standard_normal((420, 200))
        y = rng.normal(truth.scores[:, 0])[subjects] + label_noise_sd * rng.standard_normal(420)
        table = FactorRegressor(**SHORT_RUN).fit(X[:120], y[:120], groups=groups).predict_table(X[120:])
        return compute_coverage(y[120:], table["lower90(y)"], table["upper90(y)"])

    assert np.mean([measure_coverage(np.arange(120), seed) for seed in range(3)]) < 0.65
    assert 0.8 < np.mean([measure_coverage(subjects[:120], seed) for seed in range(3)]) < 0.98


@pytest.mark.slow
def test_worker_count_and_interruption_do_not_change_the_result(cohort, tmp_path, count_sweeps):
    X = cohort.X.mask(np.random.default_rng(0).random(cohort.X.shape) < 0.05)
    options = SHORT_RUN | {"n_burnin": 110, "n_draws": 20, "checkpoint": tmp_path}
    parallel = FactorClassifier(**options | {"checkpoint": None, "n_jobs": 2}).fit(X, cohort.y)
    counter = count_sweeps(HorseshoeSampler)
    counter.interrupt_after(130 + 120)
    with pytest.raises(KeyboardInterrupt):
        FactorClassifier(**options).fit(X, cohort.y)
    counter.reset()
    resumed = FactorClassifier(**options).fit(X, cohort.y)
    assert counter.count == 10
    np.testing.assert_array_equal(resumed.model_.traces.values, parallel.model_.traces.values)
    pd.testing.assert_frame_equal(resumed.predict_table(X), parallel.predict_table(X), check_exact=True)


def test_a_checkpoint_applies_only_to_the_same_data_and_settings(cohort, tmp_path, count_sweeps):
    options = SHORT_RUN | {"n_burnin": 2, "n_draws": 3, "checkpoint": tmp_path}
    counter = count_sweeps(HorseshoeSampler)

    def count_fit_sweeps(X=cohort.X, y=cohort.y, **overrides):
        counter.reset()
        FactorClassifier(**options | overrides).fit(X, y)
        return counter.count

    def get_modification_times():
        return {path.name: path.stat().st_mtime_ns for path in tmp_path.iterdir()}

    assert count_fit_sweeps() == 10
    # Sweeps in worker processes are not counted, but they would write checkpoints.
    modification_times = get_modification_times()
    assert count_fit_sweeps(n_jobs=2) == 0
    assert get_modification_times() == modification_times
    next(tmp_path.iterdir()).write_bytes(b"corrupt")
    assert count_fit_sweeps() == 5
    assert count_fit_sweeps(X=cohort.X + np.eye(120, 400)) == 10
    assert count_fit_sweeps(y=cohort.y.values[::-1]) == 10
    assert count_fit_sweeps(random_state=1) == 10


@pytest.mark.slow
def test_repeating_an_interrupted_command_resumes_it(cohort, tmp_path, monkeypatch, count_sweeps):
    cohort.X.T.to_csv(tmp_path / "x.csv", index_label="gene")
    cohort.y.to_csv(tmp_path / "y.csv", index_label="sample")
    monkeypatch.chdir(tmp_path)

    def run_cross_validation(output_directory):
        command = "cv x.csv --samples y.csv --outcome status --folds 2 --jobs 1 --inference gibbs"
        options = f"--n-burnin 10 --n-draws 20 --n-chains 1 --out {output_directory}"
        return CliRunner().invoke(app, f"{command} {options}").exit_code

    assert run_cross_validation("uninterrupted") == 0
    counter = count_sweeps(HorseshoeSampler)
    counter.interrupt_after(75)
    assert run_cross_validation("resumed") != 0
    counter.reset()
    assert run_cross_validation("resumed") == 0
    assert counter.count == 15
    predictions = (tmp_path / "resumed/predictions.tsv").read_text()
    assert predictions == (tmp_path / "uninterrupted/predictions.tsv").read_text()
    assert "upper90(status:sick)" in predictions
    assert not list(tmp_path.rglob("chain-*"))


@pytest.mark.parametrize(
    ("options", "expected_name"),
    [
        ({"n_draws": 10}, "n_draws"),
        ({"checkpoint": "checkpoints"}, "checkpoint"),
        ({"n_jobs": 2}, "n_jobs"),
        ({"inference": "gibbs", "panel_size": 10}, "panel_size"),
    ],
)
def test_an_inapplicable_option_raises(cohort, options, expected_name):
    with pytest.raises(InputError, match=expected_name):
        FactorClassifier(**options).fit(cohort.X, cohort.y)


def test_a_sampled_fit_of_blood_does_not_report_the_atlas():
    expression, _ = influenza()
    model = FactorModel(inference="gibbs", n_burnin=0, n_draws=5, n_chains=1, max_genes=1500).fit(expression[::7])
    assert "atlas_used" not in [diagnostic.code for diagnostic in model.model_.fit_record.diagnostics]
